"""Each contender turns a module and its inputs into a call. The peers are imported only if used."""

import contextlib
import io
import logging
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import torchloom

Inputs = tuple[Tensor, ...]
Call = Callable[[], Any]

THREADS = len(os.sched_getaffinity(0))


def loom(module: nn.Module, inputs: Inputs, is_dynamic: bool = False) -> Call:
    sizes = list(map(image_sizes, inputs)) if is_dynamic else None
    return partial(torchloom.compile(module, inputs, dynamic_shapes=sizes), *inputs)


def image_sizes(x: Tensor) -> dict[int, Any]:
    """The axes of an image's height and width, or of a signal's length, as dynamic ones."""
    is_photo = x.dim() == 3 and x.shape[-1] == 3
    axes = range(2) if is_photo else range(2, x.dim())
    return {axis: torch.export.Dim.AUTO for axis in axes if x.shape[axis] > 3}


def eager(module: nn.Module, inputs: Inputs) -> Call:
    return partial(module, *inputs)


def memory_floor(inputs: Inputs, results: Any) -> Call:
    """Reads each input and fills each result, in memory that exists already."""

    def as_floats(x: Tensor) -> Tensor:
        return torch.ones(x.nbytes // 4)

    read, written = list(map(as_floats, inputs)), list(map(as_floats, tree_leaves(results)))
    return lambda: [*map(torch.sum, read), *map(Tensor.zero_, written)]


def inductor(module: nn.Module, inputs: Inputs) -> Call:
    torch.compiler.reset()
    torch._inductor.config.freezing = True
    return partial(torch.compile(module, dynamic=False), *inputs)


@cache
def onnx_bytes(module: nn.Module, inputs: Inputs) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.CRITICAL)
    with contextlib.redirect_stdout(io.StringIO()):
        return torch.onnx.export(
            module.eval(), inputs, verbose=False
        ).model_proto.SerializeToString()


def _arrays(inputs: Inputs) -> list[Any]:
    """Row-major, which ONNX assumes; the copy is made here, and not in the timed call."""
    return [x.contiguous().numpy() for x in inputs]


def onnxruntime(module: nn.Module, inputs: Inputs) -> Call:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    session = ort.InferenceSession(onnx_bytes(module, inputs), options, ["CPUExecutionProvider"])
    return partial(
        session.run, None, {x.name: a for x, a in zip(session.get_inputs(), _arrays(inputs))}
    )


def openvino(module: nn.Module, inputs: Inputs) -> Call:
    import openvino as ov

    core = ov.Core()
    settings = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(onnx_bytes(module, inputs)), "CPU", settings)
    arrays = _arrays(inputs)
    return lambda: list(compiled(arrays).values())


PEERS = {"inductor": inductor, "onnxruntime": onnxruntime, "openvino": openvino}
