"""The private API of PyTorch that makes a call of a program cheap. Inductor's code uses the same.

A saved program may run with any release of PyTorch, so each use can do without.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

_guards: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """Tells whether its arguments are like these, and are all different objects.

    It compares classes, dtypes, devices, sizes, strides, `requires_grad` and dispatch keys. The
    keys differ for a tensor that is negated, sparse, nested or wrapped. It calls no override of a
    subclass.
    """
    if not hasattr(_guards, "TensorGuards"):
        return None
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def tensor_maker(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Makes uninitialized tensors, without the dispatcher."""
    public = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if (allocate := getattr(_guards, f"_empty_strided_{device.type}", None)) is None:
        return public
    make = partial(allocate, shape, strides, dtype)
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return make
    index, current = device.index, torch._C._cuda_getDevice  # It allocates on the current device.
    return lambda: make() if current() == index else public()


@cache
def hide_from_dynamo(function: Any) -> None:
    """As `torch.compiler.disable`, but with no wrapper to call and no import of Dynamo."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        function._torchdynamo_disable, skip = True, frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def raw_stream_getter() -> Any:
    """`torch.cuda.current_stream` takes longer than a launch. This is what Triton calls."""
    return torch._C._cuda_getCurrentRawStream
