"""Runs a program on a GPU, in torch's memory and on its current stream.

The program's host code computes the sizes, and calls back for memory and for each launch.
"""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from torchloom.errors import CompileError, InputError
from torchloom.runtime import abi, driver
from torchloom.runtime.arrays import NumpyArrays, TorchTensors
from torchloom.runtime.jit import Library
from torchloom.runtime.memory import too_large
from torchloom.runtime.ptx import ADVICE
from torchloom.runtime.signature import Signature

_MOST_BLOCKS = 2**31 - 1
_OLDEST_DEVICE = (8, 0)


class CudaTensors(TorchTensors):
    PLACE = "is_cuda", "a CUDA device"

    def __init__(self) -> None:
        if not find_spec("torch") or not find_spec("cuda") or not find_spec("cuda.bindings"):
            raise CompileError(f"the cuda back end needs torch and cuda-bindings; {ADVICE}")
        if not (cuda := import_module("torch").cuda).is_available():
            raise CompileError("the cuda back end needs an NVIDIA GPU, and PyTorch finds none")
        if cuda.get_device_capability() < _OLDEST_DEVICE:
            raise CompileError(f"{cuda.get_device_name()} is older than compute capability 8.0")
        super().__init__()

    def device_of(self, tensors: Sequence[Any]) -> Any:
        return (
            tensors[0].device
            if tensors
            else self.torch.device("cuda", self.torch.cuda.current_device())
        )

    def current_stream(self, device: Any) -> int:
        return int(self.torch.cuda.current_stream(device).cuda_stream)


class _Loaded:
    """A program's kernels and constants on one device."""

    def __init__(self, ptx: str, layout: abi.FrameLayout, torch: Any, device: Any) -> None:
        self.frame = (ctypes.c_int64 * layout.words)()
        for word, callback in _CALLBACKS.items():
            self.frame[word] = ctypes.cast(callback, ctypes.c_void_p).value or 0
        for slot in layout.outputs:
            self.frame[slot + abi.CAPACITY] = -1
        constants = {slot: torch.from_numpy(data).to(device) for slot, data in layout.constants}
        for slot, data in constants.items():
            self.frame[slot] = data.data_ptr()
        _unload_dropped()
        module = driver.call("cuModuleLoadData", f"{ptx}\0".encode())
        weakref.finalize(self, _dropped.append, (device.index, module, constants))
        names = (abi.kernel_name(n).encode() for n in range(ptx.count(".visible .entry ")))
        self.kernels = [driver.call("cuModuleGetFunction", module, name) for name in names]


# Unloading waits for the device, which in a finalizer could spoil somebody's capture of a graph.
_dropped: list[tuple[int, Any, Any]] = []


def _unload_dropped() -> None:
    with suppress(IndexError):
        while True:
            device, module, _constants = _dropped.pop()
            with driver.on_device(device):
                driver.call("cuCtxSynchronize")  # Kernels on any stream may need the constants.
                driver.call("cuModuleUnload", module)


class CudaExecutable:
    def __init__(
        self,
        code: bytes,
        ptx: str,
        layout: abi.FrameLayout,
        signature: Signature,
        tensors: CudaTensors,
    ) -> None:
        self.ptx, self.layout, self.signature, self.tensors = ptx, layout, signature, tensors
        self._library = Library(code, abi.ENTRY)
        self._entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library.address)
        self._loaded: dict[Any, _Loaded] = {}
        device = tensors.device_of([])
        with driver.on_device(device.index):
            self._on(device)

    def _on(self, device: Any) -> _Loaded:
        if device not in self._loaded:
            self._loaded.setdefault(
                device, _Loaded(self.ptx, self.layout, self.tensors.torch, device)
            )
        return self._loaded[device]

    def run(self, inputs: Sequence[tuple[Any, int]], arrays: NumpyArrays) -> list[Any]:
        specs = self.signature.inputs
        tensors = [x for (x, _), spec in zip(inputs, specs) if not spec.is_scalar]
        if any(isinstance(x, np.ndarray) for x in tensors):
            raise InputError("expected tensors on a CUDA device, but got a NumPy array")
        if len({x.device for x in tensors}) > 1:
            found = ", ".join(str(x.device) for x in tensors)
            raise InputError(f"expected tensors on one device, but got them on {found}")
        device = self.tensors.device_of(tensors)
        with driver.on_device(device.index):
            call = _Call(self, self._on(device), device, inputs)
            _running[address := ctypes.addressof(call.frame)] = call
            try:
                self._entry(address)
            finally:
                del _running[address]
        if status := call.frame[abi.STATUS]:
            raise call.failure or InputError(self.layout.messages[status - 1])
        return [call.memory[slot] for slot in self.layout.outputs]


class _Call:
    """Its memory is from torch's allocator, which reuses it only in the order of the stream."""

    def __init__(
        self,
        program: CudaExecutable,
        loaded: _Loaded,
        device: Any,
        inputs: Sequence[tuple[Any, int]],
    ) -> None:
        self.program, self.kernels, self.device = program, loaded.kernels, device
        self.stream = program.tensors.current_stream(device)
        self.frame = frame = type(loaded.frame).from_buffer_copy(loaded.frame)
        self.memory: dict[int, Any] = {}
        self.numbers = [address for x, address in inputs if isinstance(x, np.ndarray)]
        self.failure: BaseException | None = None
        for slot, spec, (x, address) in zip(
            program.layout.inputs, program.signature.inputs, inputs
        ):
            frame[slot], start = address, slot + abi.SIZES
            frame[start : start + len(spec.order)] = [x.shape[axis] for axis in spec.order]

    def grow(self, slot: int, size: int) -> None:
        tensors, outputs = self.program.tensors, self.program.layout.outputs
        device = self.device
        if slot in outputs:
            spec = self.program.signature.outputs[outputs.index(slot)]
            shape = [self.frame[slot + abi.SIZES + axis] for axis in spec.axes]
            device = "cpu" if spec.is_scalar else device
            size, strides = math.prod(shape) * spec.dtype.size, spec.strides(shape)
            make = partial(
                tensors.torch.empty_strided, shape, strides, dtype=tensors.dtypes[spec.dtype]
            )
        else:
            make = partial(tensors.torch.empty, size, dtype=tensors.torch.uint8)
        if size >= 2**62:
            raise too_large(size)
        self.memory[slot] = make(device=device)
        self.frame[slot], self.frame[slot + abi.CAPACITY] = self.memory[slot].data_ptr(), size

    def launch(self, kernel: int, blocks: int, threads: int, arguments: int) -> None:
        if blocks > _MOST_BLOCKS:
            raise InputError(f"the call needs {blocks:,} blocks of threads, more than CUDA allows")
        shape = (blocks, 1, 1, threads, 1, 1)
        driver.call("cuLaunchKernel", self.kernels[kernel], *shape, 0, self.stream, arguments, 0)

    def read(self, copy: int, address: int, size: int) -> None:
        if address in self.numbers:  # A Python number, which never leaves the host.
            ctypes.memmove(copy, address, size)
        else:
            driver.call("cuMemcpyDtoHAsync", copy, address, size, self.stream)
            driver.call("cuStreamSynchronize", self.stream)


_running: dict[int, _Call] = {}


def _callback(method: Callable[..., None], arguments: int) -> Any:
    def guarded(frame: int, *words: int) -> bool:
        call = _running[frame]
        try:
            method(call, *words)
        except BaseException as error:  # ctypes would swallow it.
            call.failure = error
        return call.failure is None

    return ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_int64] * (1 + arguments))(guarded)


_CALLBACKS = {
    abi.GROW: _callback(_Call.grow, 2),
    abi.LAUNCH: _callback(_Call.launch, 4),
    abi.READ: _callback(_Call.read, 3),
}
