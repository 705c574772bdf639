"""The CUDA driver, through NVIDIA's `cuda-bindings`. Every result is checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from torchloom.errors import DeviceError


def call(name: str, *arguments: Any) -> Any:
    """Gives what the driver's function `name` gives besides its status, if anything."""
    driver = _bindings()
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        is_known, text = driver.cuGetErrorString(status)
        reason = text.decode() if is_known == driver.CUresult.CUDA_SUCCESS else "unknown error"
        raise DeviceError(f"{name} failed with {status.name}: {reason}")
    return results[0] if results else None


@cache
def _bindings() -> Any:
    return import_module("cuda.bindings.driver")


@cache
def _primary_context(device: int) -> Any:
    """The one that torch uses. It is kept for as long as the process lives, as torch keeps it."""
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """The calling thread may have another context, or none yet."""
    call("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")
