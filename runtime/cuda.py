"""Runs a program on a GPU, in torch's memory and on its current stream.

The program's host code computes the sizes and launches the kernels. It calls back only if the
memory that it was given is short.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchloom.base.errors import CompileError, DeviceError, InputError
from torchloom.runtime import abi
from torchloom.runtime import cuda_driver as driver
from torchloom.runtime.arrays import NumpyArrays, Recyclers, Result, TorchTensors
from torchloom.runtime.builds import Build
from torchloom.runtime.calling import Calling
from torchloom.runtime.external import Calls
from torchloom.runtime.filling import Filler
from torchloom.runtime.jit import Library
from torchloom.runtime.memory import too_large
from torchloom.runtime.ptx import ADVICE
from torchloom.runtime.saved import MachineCode, Source
from torchloom.runtime.signature import Signature, TensorSpec
from torchloom.runtime.workspace import Entry, Inputs, Workspace

_MAX_BYTES = 2**62
_OLDEST_DEVICE = (8, 0)
_BYTES_PER_UPLOAD = 1 << 25

_Constants = Sequence[NDArray[np.uint8]]


class CudaTensors(TorchTensors):
    """Allocates results on one CUDA device: by default, torch's current one."""

    PLACE = "is_cuda", "a CUDA device"

    def __init__(self, device: Any = None) -> None:
        from torchloom.base.torch_calls import raw_stream_getter

        super().__init__()
        self.device = device or self.torch.device("cuda", self.torch.cuda.current_device())
        self.index: int = self.device.index
        self.current_stream: Callable[[int], int] = raw_stream_getter()

    def _copy(self, x: Any, spec: TensorSpec) -> Any:
        with _naming("Tensor.contiguous"):
            return super()._copy(x, spec)

    def maker(self, result: Result) -> Callable[[], Any]:
        if result.size >= _MAX_BYTES:
            raise too_large(result.size)
        device = self.cpu if result.spec.is_scalar else self.device
        dtype = self.dtypes[result.spec.dtype]
        return self.tensor_maker(result.shape, result.strides, dtype, device)

    def bytes_maker(self, size: int) -> Callable[[], Any]:
        if size >= _MAX_BYTES:
            raise too_large(size)
        return self.tensor_maker((size,), (1,), self.torch.uint8, self.device)


@contextmanager
def _naming(call: str) -> Iterator[None]:
    """Makes an error of torch's, such as a lack of memory, one of ours."""
    try:
        yield
    except RuntimeError as error:
        raise driver.torch_failure(call, error) from None


def require_device() -> None:
    if not find_spec("torch") or not find_spec("cuda") or not find_spec("cuda.bindings"):
        raise CompileError(f"the cuda back end needs torch and cuda-bindings; {ADVICE}")
    if not (cuda := import_module("torch").cuda).is_available():
        raise CompileError("the cuda back end needs an NVIDIA GPU, and PyTorch finds none")
    if cuda.get_device_capability() < _OLDEST_DEVICE:
        raise CompileError(f"{cuda.get_device_name()} is older than compute capability 8.0")


def cuda_build(
    code: MachineCode, calling: Calling, threads: int | None, source: Source | None
) -> Build:
    return Build(CudaExecutable(code), calling, source, None, "cuda", threads)


class CudaExecutable:
    def __init__(self, code: MachineCode) -> None:
        require_device()
        self.ptx, self.signature, self.tensors = code.ptx, code.signature, CudaTensors()
        self.layout = replace(code.layout, constants=())  # The device has the only copy.
        self._library = Library(code.objects, abi.DEVICE_ENTRY)
        self._entry = Entry(self._library.address)
        self._positions = [n for n, spec in enumerate(code.signature.inputs) if not spec.is_scalar]
        constants = [data for _, data in code.layout.constants]
        self._starts = dict(zip((slot for slot, _ in code.layout.constants), _starts(constants)))
        self._latest = _Loaded(self.ptx, constants, self._starts, self.tensors)
        self._loaded = {self.tensors.device: self._latest}

    def run(self, inputs: Inputs, arrays: NumpyArrays) -> list[Any]:
        positions = self._positions
        device = inputs[positions[0]][0].device if positions else CudaTensors().device
        for n in positions[1:]:
            if inputs[n][0].device != device:
                found = ", ".join(str(inputs[n][0].device) for n in positions)
                raise InputError(f"expected tensors on one CUDA device, but got them on {found}")
        self._latest = loaded = self._loaded.get(device) or self._load(device)
        try:
            workspace = loaded.idle.pop()
        except IndexError:
            workspace = _DeviceWorkspace(self.layout, self.signature, loaded)
        results = workspace.call(self._entry, inputs, loaded.tensors)
        workspace.remember(inputs)
        loaded.idle.append(workspace)
        return results

    def filler(self) -> Filler:
        """For the device that was current as it was made."""

        def new_workspace() -> Workspace:
            return _DeviceWorkspace(self.layout, self.signature, self._loaded[self.tensors.device])

        return Filler(self._entry, new_workspace)

    def repeat(self, arguments: Sequence[Any]) -> list[Any] | None:
        """Runs on arguments that are just like an earlier call's. For any others, gives None."""
        idle = self._latest.idle
        try:
            workspace = idle.pop()
        except IndexError:
            return None
        results = workspace.repeat(self._entry, arguments)
        idle.append(workspace)
        return results

    def _load(self, device: Any) -> "_Loaded":
        if isinstance(device, str):  # A tensor on the CPU has been refused already.
            raise InputError("expected tensors on a CUDA device, but got a NumPy array")
        with _naming("Tensor.cpu"):
            constants = self._latest.constants.cpu().numpy()
        loaded = _Loaded(self.ptx, [constants], self._starts, CudaTensors(device))
        return self._loaded.setdefault(device, loaded)


class _Loaded:
    """A program's kernels and constants on one device. `starts` has each slot's offset in those."""

    def __init__(
        self, ptx: str, constants: _Constants, starts: dict[int, int], tensors: CudaTensors
    ) -> None:
        self.tensors, context = tensors, driver.primary_context(tensors.index)
        self.idle: list[_DeviceWorkspace] = []
        _unload_dropped()
        with context:
            module, kept = driver.call("cuModuleLoadData", f"{ptx}\0".encode()), list[Any]()
            weakref.finalize(self, _dropped.append, (context, module, kept))
            names = (abi.kernel_name(n).encode() for n in range(ptx.count(".visible .entry ")))
            kernels = [int(driver.call("cuModuleGetFunction", module, name)) for name in names]
        self._kernels = (ctypes.c_void_p * len(kernels))(*kernels)
        self.words = dict(enumerate(map(driver.address_of, abi.DRIVER_FUNCTIONS), abi.DRIVER))
        self.words[abi.KERNELS] = ctypes.addressof(self._kernels)
        self.words[abi.CONTEXT] = int(context.handle)
        self.constants = _uploaded(constants, tensors)
        self.words |= {slot: self.constants.data_ptr() + start for slot, start in starts.items()}
        kept.append(self.constants)


def _starts(constants: _Constants) -> list[int]:
    """Where each lies in one block of memory, and then where that ends."""
    return list(accumulate((len(x) + -len(x) % abi.DEVICE_ALIGNMENT for x in constants), initial=0))


def _uploaded(constants: _Constants, tensors: CudaTensors) -> Any:
    """One tensor with them all. Each copy waits for the device, so any stream may then read it."""
    starts = _starts(constants)
    with _naming("torch.empty_strided"):
        block = tensors.bytes_maker(starts[-1])()
    for _, group in groupby(range(len(constants)), lambda n: starts[n] // _BYTES_PER_UPLOAD):
        numbers = list(group)
        first, end = starts[numbers[0]], starts[numbers[-1] + 1]
        staged = np.zeros(end - first, np.uint8)
        for n in numbers:
            staged[starts[n] - first :][: len(constants[n])] = constants[n]
        with _naming("Tensor.copy_"):
            block[first:end].copy_(tensors.from_numpy(staged))
    return block


# Modules to unload later. Unloading synchronizes the device, which in a finalizer could break a
# CUDA graph capture.
_dropped: list[tuple[driver.Context, Any, Any]] = []


def _unload_dropped() -> None:
    with suppress(IndexError):
        while True:
            context, module, _constants = dropped = _dropped.pop()
            try:
                with context:
                    driver.call("cuCtxSynchronize")  # Kernels on any stream may need the constants.
            except DeviceError:
                _dropped.append(dropped)
                raise
            with context:
                driver.call("cuModuleUnload", module)


class _DeviceWorkspace(Workspace):
    """Each call borrows one arena, of the size that the last call needed.

    An intermediate that outgrows its part gets memory of its own, in `memory`, for that call.
    torch's allocator is stream-ordered, so all of it may go back before the kernels have run.
    """

    def __init__(self, layout: abi.FrameLayout, signature: Signature, loaded: _Loaded) -> None:
        super().__init__(layout, signature, [Recyclers()] * len(layout.outputs), loaded.words)
        self.tensors, self._arena_bytes = loaded.tensors, 0
        self._call_library = Calls(self.tensors.device).make

    @cached_property
    def _varying(self) -> list[slice]:
        return [slice(None)]  # The capacities vary too.

    def run(self, entry: Callable[[int], object]) -> list[Any]:
        frame, tensors = self.frame, self.tensors
        frame[abi.STREAM] = tensors.current_stream(tensors.index)
        try:
            if size := frame[abi.ARENA_BYTES]:
                self._borrow_arena(size)
            return Workspace.run(self, entry)
        except RuntimeError as error:  # `_naming` is too slow for each call.
            raise driver.torch_failure("torch.empty_strided", error) from None
        finally:
            self.memory.clear()

    def _borrow_arena(self, size: int) -> None:
        if size != self._arena_bytes:
            self._arena_bytes, self._make_arena = size, self.tensors.bytes_maker(size)
        try:
            self.memory[abi.ARENA] = arena = self._make_arena()
            self.frame[abi.ARENA] = arena.data_ptr()
        except RuntimeError:  # This call may need less than the last.
            for slot in self.layout.buffers:
                self.frame[slot + abi.CAPACITY] = 0

    def _intermediate(self, size: int) -> tuple[Any, int]:
        memory = self.tensors.bytes_maker(size)()
        return memory, memory.data_ptr()

    def serve(self, kind: int, first: int, second: int, *others: int) -> None:
        if kind == abi.FAIL:
            raise driver.failure(abi.DRIVER_FUNCTIONS[first], second)
        if kind != abi.CALL:
            return super().serve(kind, first, second)
        self.memory[first] = None  # The library may have that memory again.
        self.memory[first] = result = self._call_library(second, others[0])
        self.frame[first] = result.data_ptr()
