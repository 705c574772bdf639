"""Runs a program on a GPU, in torch's memory and on its current stream.

The program's host code computes the sizes, and calls back for memory and for each launch.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torchloom.base.errors import CompileError, InputError
from torchloom.runtime import abi
from torchloom.runtime import cuda_driver as driver
from torchloom.runtime.arrays import NumpyArrays, Recyclers, Result, TorchTensors
from torchloom.runtime.jit import Library
from torchloom.runtime.memory import too_large
from torchloom.runtime.ptx import ADVICE
from torchloom.runtime.signature import Signature
from torchloom.runtime.workspace import BorrowingWorkspace, Entry, Inputs

_MAX_BLOCKS = 2**31 - 1
_MAX_BYTES = 2**62
_OLDEST_DEVICE = (8, 0)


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
        x = empty[result.spec.dtype].new_empty_strided(result.shape, result.strides)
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
        self._library = Library(objects, abi.ENTRY)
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
        if loaded.context.is_current():
            results = workspace.call(self._entry, inputs, loaded.tensors)
        else:
            with loaded.context:
                results = workspace.call(self._entry, inputs, loaded.tensors)
        loaded.idle.append(workspace)
        return results

    def _load(self, device: Any) -> "_Loaded":
        if isinstance(device, str):  # A tensor on the CPU has been refused already.
            raise InputError("expected tensors on a CUDA device, but got a NumPy array")
        return self._loaded.setdefault(device, _Loaded(self.ptx, self.layout, CudaTensors(device)))


class _Loaded:
    """A program's kernels and constants on one device."""

    def __init__(self, ptx: str, layout: abi.FrameLayout, tensors: CudaTensors) -> None:
        self.tensors, self.context = tensors, driver.primary_context(tensors.index)
        self.idle: list[_DeviceWorkspace] = []
        constants = {
            slot: tensors.from_numpy(data.copy()).to(tensors.device)
            for slot, data in layout.constants
        }
        self.words = {slot: data.data_ptr() for slot, data in constants.items()}
        _unload_dropped()
        with self.context:
            module = driver.call("cuModuleLoadData", f"{ptx}\0".encode())
            weakref.finalize(self, _dropped.append, (self.context, module, constants))
            names = (abi.kernel_name(n).encode() for n in range(ptx.count(".visible .entry ")))
            self.kernels = [driver.call("cuModuleGetFunction", module, name) for name in names]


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


class _DeviceWorkspace(BorrowingWorkspace):
    """torch's allocator is stream-ordered, so memory may go back before the kernels have run."""

    def __init__(self, layout: abi.FrameLayout, signature: Signature, loaded: _Loaded) -> None:
        super().__init__(layout, signature, [Recyclers()] * len(layout.outputs), loaded.words)
        self.kernels, self.tensors, self.stream = loaded.kernels, loaded.tensors, 0
        self.numbers = [s for s, spec in zip(layout.inputs, signature.inputs) if spec.is_scalar]
        self._bytes = self.tensors.torch.empty(
            0, dtype=self.tensors.torch.uint8, device=self.tensors.device
        )

    def call(
        self, entry: Callable[[int], object], inputs: Inputs, arrays: NumpyArrays
    ) -> list[Any]:
        self.stream = self.tensors.current_stream(self.tensors.index)
        return super().call(entry, inputs, arrays)

    def _intermediate(self, size: int) -> tuple[Any, int]:
        if size >= _MAX_BYTES:
            raise too_large(size)
        memory = self._bytes.new_empty(size)
        return memory, memory.data_ptr()

    def serve(self, kind: int, first: int, second: int, *others: int) -> None:
        if kind == abi.LAUNCH:
            self._launch(first, second, *others)
        elif kind == abi.READ:
            self._read(first, second, others[0])
        else:
            super().serve(kind, first, second)

    def _launch(self, kernel: int, blocks: int, threads: int, arguments: int) -> None:
        if blocks > _MAX_BLOCKS:
            raise InputError(f"the call needs {blocks:,} blocks of threads, more than CUDA allows")
        shape = (blocks, 1, 1, threads, 1, 1)
        driver.call("cuLaunchKernel", self.kernels[kernel], *shape, 0, self.stream, arguments, 0)

    def _read(self, copy: int, address: int, size: int) -> None:
        if any(self.frame[slot] == address for slot in self.numbers):  # Scalars stay on the host.
            ctypes.memmove(copy, address, size)
        else:
            driver.call("cuMemcpyDtoHAsync", copy, address, size, self.stream)
            driver.call("cuStreamSynchronize", self.stream)
