"""The CUDA driver, through NVIDIA's `cuda-bindings`. Every result is checked."""

from functools import cache
from importlib import import_module
from typing import Any

from torchloom.base.errors import DeviceError


def call(name: str, *arguments: Any) -> Any:
    """Calls the driver's function `name`, and gives the last of its results."""
    results = _function(name)(*arguments)
    if status := results[0]:  # Success is zero.
        failed, text = _function("cuGetErrorString")(status)
        reason = "unknown error" if failed else text.decode()
        raise DeviceError(f"{name} failed with {status.name}: {reason}")
    return results[-1]


@cache
def _function(name: str) -> Any:
    return getattr(import_module("cuda.bindings.driver"), name)


class Context:
    """A CUDA context, made current by `with`. The calling thread may have another, or none."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def is_current(self) -> bool:
        return int(call("cuCtxGetCurrent")) == int(self._handle)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self._handle)

    def __exit__(self, *error: object) -> None:
        call("cuCtxPopCurrent")


@cache
def primary_context(device: int) -> Context:
    """The context that torch uses. Like torch, we keep it until the process ends."""
    call("cuInit", 0)
    return Context(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device)))
