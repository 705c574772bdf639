"""The CUDA driver, through NVIDIA's `cuda-bindings`. Every result is checked."""

from functools import cache
from importlib import import_module
from typing import Any

from torchloom.base.errors import DeviceError

# cuda.h of this release has the prototypes that the host code assumes: `cuCtxPushCurrent_v2`, ...
_PROTOTYPES_OF = 12000
_LEGACY_STREAM = 1  # The stream 0 is then the one that torch means by it, and not one per thread.


def call(name: str, *arguments: Any) -> Any:
    """Calls the driver's function `name`, and gives the last of its results."""
    results = _function(name)(*arguments)
    if status := results[0]:  # Success is zero.
        raise failure(name, status)
    return results[-1]


def failure(name: str, status: int) -> DeviceError:
    try:
        known = _function("CUresult")(status)
    except ValueError:  # The driver is newer than the bindings.
        return DeviceError(f"{name} failed with CUDA's error {status}")
    failed, text = _function("cuGetErrorString")(known)
    reason = "unknown error" if failed else text.decode()
    return DeviceError(f"{name} failed with {known.name}: {reason}")


def torch_failure(name: str, error: RuntimeError) -> DeviceError:
    from torchloom.base.torch_errors import DeviceMemoryError

    if isinstance(error, DeviceError):  # It names its call already.
        return error
    is_of_memory = isinstance(error, import_module("torch").OutOfMemoryError)
    return (DeviceMemoryError if is_of_memory else DeviceError)(f"{name} failed: {error}")


def address_of(name: str) -> int:
    """Of the driver's function `name`, for native code to call."""
    find = _function("cuGetProcAddress")
    status, address, _ = find(name.encode(), _PROTOTYPES_OF, _LEGACY_STREAM)
    if status:
        raise failure("cuGetProcAddress", status)
    if not address:
        raise DeviceError(f"cuGetProcAddress finds no {name} in the driver")
    return int(address)


@cache
def _function(name: str) -> Any:
    return getattr(import_module("cuda.bindings.driver"), name)


class Context:
    """A CUDA context, made current by `with`. The calling thread may have another, or none."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.handle)

    def __exit__(self, *error: object) -> None:
        call("cuCtxPopCurrent")


@cache
def primary_context(device: int) -> Context:
    """The context that torch uses. Like torch, we keep it until the process ends."""
    call("cuInit", 0)
    return Context(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device)))
