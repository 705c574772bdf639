"""Runs a segment in eager, where it has no program or is too small to need one."""

from typing import Any

import torch
from PIL import Image

from torchloom.deferred.layouts import dense
from torchloom.deferred.nodes import LITERAL, Node, concrete
from torchloom.deferred.segments import PILLOW_RESIZE, Segment, is_view
from torchloom.dialects.schemas import SCHEMAS


def replay(segment: Segment, root: Node) -> torch.Tensor:
    """The result may share memory with the segment's inputs."""
    values = dict(segment.inputs)
    last_readers = {x: node for node, operands in segment.nodes.items() for x in operands}
    for node, operands in segment.nodes.items():
        values[node] = _run(node, [values[x] for x in operands])
        for x in {x for x in operands if last_readers[x] is node}:
            del values[x]
    return values[root]


def _run(node: Node, operands: list[torch.Tensor]) -> torch.Tensor:
    op = node.op
    if is_view(node):
        return node.step.of(operands[0])  # type: ignore[no-any-return]
    if op.target == LITERAL:
        return torch.tensor(op.arguments[0], dtype=op.dtype)
    if op.input_order:
        x = operands[0]
        strides = dense(tuple(x.shape), x.dtype, op.input_order).strides
        operands[0] = x.new_empty_strided(x.shape, strides).copy_(x)
    numbers = iter(node.numbers)
    arguments = concrete(op.arguments, iter(operands), lambda kind: next(numbers))
    if op.target == PILLOW_RESIZE:
        return _pillow_resize(*arguments)
    name, _, overload = op.target.partition(".")
    function = getattr(getattr(torch.ops.aten, name), overload or "default")
    _, *names = (parameter.name for parameter in SCHEMAS[op.target].parameters)
    return function(arguments[0], **dict(zip(names, arguments[1:])))  # type: ignore[no-any-return]


def _pillow_resize(x: torch.Tensor, size: Any, name: str, box: Any) -> torch.Tensor:
    def resized(plane: torch.Tensor) -> torch.Tensor:
        image = Image.frombytes("L", plane.shape[::-1], plane.contiguous().numpy().data)
        core = image.im.resize(tuple(size[::-1]), Image.Resampling[name.upper()], tuple(box))
        return torch.frombuffer(bytearray(image._new(core).tobytes()), dtype=torch.uint8)

    return torch.stack(list(map(resized, x[0]))).view(1, -1, *size)
