"""Runs a segment in eager, where it has no program or is too small to need one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from PIL import Image

from torchloom.deferred.layouts import dense, device_of
from torchloom.deferred.nodes import FULL, LITERAL, PILLOW_RESIZE, Op, concrete, execute
from torchloom.deferred.segments import Segment
from torchloom.dialects.schemas import SCHEMAS


def replay(segment: Segment, gpu: int) -> torch.Tensor:
    """The result may share memory with the segment's inputs."""
    given = iter(segment.arguments)
    instructions, run = tuple(segment.instructions), partial(_run, given, gpu)
    result: torch.Tensor = execute(instructions, lambda _: next(given).tensor(), run)
    return result


def _run(numbers: Iterator[Any], gpu: int, op: Op, operands: list[Any]) -> Any:
    if op.target == LITERAL:
        return torch.tensor(op.arguments[0], dtype=op.dtype)
    if op.input_order:
        x = operands[0]
        strides = dense(tuple(x.shape), x.dtype, op.input_order).strides
        operands[0] = x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)
    first, *others = concrete(op.arguments, iter(operands), lambda kind: next(numbers))
    if op.target == FULL:
        return torch.full(first, others[0], dtype=op.dtype, device=device_of(gpu))
    if op.target == PILLOW_RESIZE:
        return _pillow_resize(first, *others)
    name, _, overload = op.target.partition(".")
    function = getattr(getattr(torch.ops.aten, name), overload or "default")
    names = (parameter.name for parameter in SCHEMAS[op.target].parameters[1:])
    return function(first, **dict(zip(names, others)))


def _pillow_resize(x: torch.Tensor, size: Any, name: str, box: Any) -> torch.Tensor:
    def resized(plane: torch.Tensor) -> torch.Tensor:
        image = Image.frombytes("L", (plane.shape[1], plane.shape[0]), plane.numpy().tobytes())
        core = image.im.resize(tuple(size[::-1]), Image.Resampling[name.upper()], tuple(box))
        return torch.frombuffer(bytearray(image._new(core).tobytes()), dtype=torch.uint8)

    return torch.stack(list(map(resized, x[0]))).view(1, -1, *size)
