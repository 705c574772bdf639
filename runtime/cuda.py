"""Runs a program on a GPU, in torch's memory and on its current stream.

The program's host code computes the sizes and launches the kernels. It calls back only if the
memory that it was given is short.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from torchloom.base.errors import CompileError, DeviceError, InputError
from torchloom.runtime import abi
from torchloom.runtime import cuda_driver as driver
from torchloom.runtime.arrays import NumpyArrays, Recyclers, Result, TorchTensors
from torchloom.runtime.external import Calls
from torchloom.runtime.filling import Filler
from torchloom.runtime.jit import Library
from torchloom.runtime.memory import too_large
from torchloom.runtime.ptx import ADVICE
from torchloom.runtime.signature import Signature
from torchloom.runtime.workspace import Entry, Inputs, Workspace
from torchloom.shape_lib.dtypes import UINT8

_MAX_BYTES = 2**62
_OLDEST_DEVICE = (8, 0)
_BYTES_PER_UPLOAD = 1 << 25


class CudaTensors(TorchTensors):
    """Allocates results on one CUDA device: by default, torch's current one."""

    PLACE = "is_cuda", "a CUDA device"

    def __init__(self, device: Any = None) -> None:
        from torchloom.base.torch_internals import raw_stream_getter

        super().__init__()
        self.device = device or self.torch.device("cuda", self.torch.cuda.current_device())
        self.index: int = self.device.index
        self.current_stream: Callable[[int], int] = raw_stream_getter()

    @cached_property
    def empty_on_device(self) -> dict[Any, Any]:
        return self.empty_tensors(self.device)

    def new(self, result: Result) -> tuple[Any, int]:
        if result.size >= _MAX_BYTES:
            raise too_large(result.size)
        empty = self.empty if result.spec.is_scalar else self.empty_on_device
        return _allocated(empty[result.spec.dtype], result.shape, result.strides)

    def new_bytes(self, size: int) -> tuple[Any, int]:
        if size >= _MAX_BYTES:
            raise too_large(size)
        return _allocated(self.empty_on_device[UINT8], (size,), (1,))


def _allocated(like: Any, shape: Any, strides: Any) -> tuple[Any, int]:
    try:
        x = like.new_empty_strided(shape, strides)
    except RuntimeError as error:
        raise DeviceError(f"torch.empty_strided failed: {error}") from None
    return x, x.data_ptr()


def require_device() -> None:
    if not find_spec("torch") or not find_spec("cuda") or not find_spec("cuda.bindings"):
        raise CompileError(f"the cuda back end needs torch and cuda-bindings; {ADVICE}")
    if not (cuda := import_module("torch").cuda).is_available():
        raise CompileError("the cuda back end needs an NVIDIA GPU, and PyTorch finds none")
    if cuda.get_device_capability() < _OLDEST_DEVICE:
        raise CompileError(f"{cuda.get_device_name()} is older than compute capability 8.0")


class CudaExecutable:
    def __init__(
        self, objects: Sequence[bytes], ptx: str, layout: abi.FrameLayout, signature: Signature
    ) -> None:
        require_device()
        self.ptx, self.layout, self.signature, self.tensors = ptx, layout, signature, CudaTensors()
        self._library = Library(objects, abi.DEVICE_ENTRY)
        self._entry = Entry(self._library.address)
        self._positions = [n for n, spec in enumerate(signature.inputs) if not spec.is_scalar]
        self._loaded = {self.tensors.device: _Loaded(ptx, layout, self.tensors)}

    def run(self, inputs: Inputs, arrays: NumpyArrays) -> list[Any]:
        positions = self._positions
        device = inputs[positions[0]][0].device if positions else CudaTensors().device
        for n in positions[1:]:
            if inputs[n][0].device != device:
                found = ", ".join(str(inputs[n][0].device) for n in positions)
                raise InputError(f"expected tensors on one CUDA device, but got them on {found}")
        loaded = self._loaded.get(device) or self._load(device)
        try:
            workspace = loaded.idle.pop()
        except IndexError:
            workspace = _DeviceWorkspace(self.layout, self.signature, loaded)
        results = workspace.call(self._entry, inputs, loaded.tensors)
        loaded.idle.append(workspace)
        return results

    def filler(self) -> Filler:
        """For the device that was current as it was made."""

        def new_workspace() -> Workspace:
            return _DeviceWorkspace(self.layout, self.signature, self._loaded[self.tensors.device])

        return Filler(self._entry, new_workspace)

    def _load(self, device: Any) -> "_Loaded":
        if isinstance(device, str):  # A tensor on the CPU has been refused already.
            raise InputError("expected tensors on a CUDA device, but got a NumPy array")
        return self._loaded.setdefault(device, _Loaded(self.ptx, self.layout, CudaTensors(device)))


class _Loaded:
    """A program's kernels and constants on one device."""

    def __init__(self, ptx: str, layout: abi.FrameLayout, tensors: CudaTensors) -> None:
        self.tensors, self.context = tensors, driver.primary_context(tensors.index)
        self.idle: list[_DeviceWorkspace] = []
        _unload_dropped()
        self.constants, self.words = _uploaded(layout.constants, tensors)
        with self.context:
            module = driver.call("cuModuleLoadData", f"{ptx}\0".encode())
            weakref.finalize(self, _dropped.append, (self.context, module, self.constants))
            names = (abi.kernel_name(n).encode() for n in range(ptx.count(".visible .entry ")))
            kernels = [int(driver.call("cuModuleGetFunction", module, name)) for name in names]
        self._kernels = (ctypes.c_void_p * len(kernels))(*kernels)
        self.words |= dict(enumerate(map(driver.address_of, abi.DRIVER_FUNCTIONS), abi.DRIVER))
        self.words[abi.KERNELS] = ctypes.addressof(self._kernels)
        self.words[abi.CONTEXT] = int(self.context.handle)


def _uploaded(
    constants: Sequence[abi.Constant], tensors: CudaTensors
) -> tuple[Any, dict[int, int]]:
    """One tensor with all the constants, and the address for each slot.

    Each copy waits for the device, so any stream may then read them.
    """
    sizes = (len(data) + -len(data) % abi.DEVICE_ALIGNMENT for _, data in constants)
    starts = list(accumulate(sizes, initial=0))
    block, address = tensors.new_bytes(starts[-1])
    for _, group in groupby(range(len(constants)), lambda n: starts[n] // _BYTES_PER_UPLOAD):
        numbers = list(group)
        first, end = starts[numbers[0]], starts[numbers[-1] + 1]
        staged = np.zeros(end - first, np.uint8)
        for n in numbers:
            staged[starts[n] - first :][: len(constants[n].data)] = constants[n].data
        try:
            block[first:end].copy_(tensors.from_numpy(staged))
        except RuntimeError as error:
            raise DeviceError(f"Tensor.copy_ of the constants failed: {error}") from None
    return block, {slot: address + start for (slot, _), start in zip(constants, starts)}


# Modules to unload later. Unloading synchronizes the device, which in a finalizer could break a
# CUDA graph capture.
_dropped: list[tuple[driver.Context, Any, Any]] = []


def _unload_dropped() -> None:
    with suppress(IndexError):
        while True:
            context, module, _constants = _dropped.pop()
            with context:
                driver.call("cuCtxSynchronize")  # Kernels on any stream may need the constants.
                driver.call("cuModuleUnload", module)


class _DeviceWorkspace(Workspace):
    """Each call borrows one arena, of the size that the last call needed.

    An intermediate that outgrows its part gets memory of its own, in `memory`, for that call.
    torch's allocator is stream-ordered, so all of it may go back before the kernels have run.
    """

    def __init__(self, layout: abi.FrameLayout, signature: Signature, loaded: _Loaded) -> None:
        super().__init__(layout, signature, [Recyclers()] * len(layout.outputs), loaded.words)
        self.tensors, self.constants = loaded.tensors, loaded.constants
        self._call_library = Calls(self.tensors.device).make

    def run(self, entry: Callable[[int], object]) -> list[Any]:
        frame, tensors = self.frame, self.tensors
        frame[abi.STREAM] = tensors.current_stream(tensors.index)
        try:
            if size := frame[abi.ARENA_BYTES]:
                self._borrow_arena(size)
            return super().run(entry)
        finally:
            self.memory.clear()

    def _borrow_arena(self, size: int) -> None:
        try:
            self.memory[abi.ARENA], self.frame[abi.ARENA] = self.tensors.new_bytes(size)
        except DeviceError:  # This call may need less than the last.
            for slot in self.layout.buffers:
                self.frame[slot + abi.CAPACITY] = 0

    def _intermediate(self, size: int) -> tuple[Any, int]:
        return self.tensors.new_bytes(size)

    def serve(self, kind: int, first: int, second: int, *others: int) -> None:
        if kind == abi.FAIL:
            raise driver.failure(abi.DRIVER_FUNCTIONS[first], second)
        if kind != abi.CALL:
            return super().serve(kind, first, second)
        self.memory[first] = None  # The library may have that memory again.
        self.memory[first] = result = self._call_library(second, others[0])
        self.frame[first] = result.data_ptr()
