"""Calls generated machine code. ctypes releases the GIL for the call."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torchloom.errors import InputError
from torchloom.runtime import abi
from torchloom.runtime.arrays import NumpyArrays
from torchloom.runtime.jit import Library
from torchloom.runtime.memory import Recycler, aligned_bytes
from torchloom.runtime.signature import Signature
from torchloom.runtime.threads import parallel_for_address

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Grow = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_UNLIMITED = 2**63 - 1

_running: dict[int, "_Workspace"] = {}


def _grow(frame: int, slot: int, size: int) -> bool:
    workspace = _running[frame]
    try:
        workspace.grow(slot, size)
    except BaseException as error:  # ctypes would swallow it.
        workspace.failure = error
    return workspace.failure is None


_GROW = _Grow(_grow)


class NativeExecutable:
    def __init__(
        self, code: bytes, layout: abi.FrameLayout, signature: Signature, threads: int
    ) -> None:
        self.layout, self.signature, self.threads = layout, signature, threads
        self._library = Library(code, abi.ENTRY)
        self._entry = _Entry(self._library.address)
        self._recyclers = [Recycler() for _ in signature.outputs]
        self._idle: list[_Workspace] = []

    def run(self, inputs: Sequence[tuple[Any, int]], arrays: NumpyArrays) -> list[Any]:
        """Takes dense tensors with their addresses, and gives new ones of the kind of `arrays`."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.layout, self.signature, self.threads, self._recyclers)
        try:
            return workspace.run(self._entry, inputs, arrays)
        finally:
            self._idle.append(workspace)


class _Workspace:
    """The frame and the intermediate memory of one call at a time."""

    def __init__(
        self, layout: abi.FrameLayout, signature: Signature, threads: int, recyclers: list[Recycler]
    ) -> None:
        self.messages = layout.messages
        self.inputs = list(zip(layout.inputs, signature.inputs))
        self.outputs = dict(zip(layout.outputs, zip(signature.outputs, recyclers)))
        self.static = [slot for slot, (spec, _) in self.outputs.items() if spec.is_static]
        self.memory: dict[int, Any] = {}
        self.results: dict[int, Any] = {}
        self.failure: BaseException | None = None
        self.frame = frame = (ctypes.c_int64 * layout.words)()
        self.address = ctypes.addressof(frame)
        frame[abi.PARALLEL_FOR], frame[abi.THREADS] = parallel_for_address(), threads
        frame[abi.GROW] = ctypes.cast(_GROW, ctypes.c_void_p).value or 0
        for slot, data in layout.constants:
            frame[slot] = data.ctypes.data
        for slot in self.outputs:
            # A static result is made before the call; the code asks for any other, even if empty.
            frame[slot + abi.CAPACITY] = _UNLIMITED if slot in self.static else -1

    def run(self, entry: Any, inputs: Sequence[tuple[Any, int]], arrays: NumpyArrays) -> list[Any]:
        frame, self.arrays = self.frame, arrays
        for (slot, spec), (x, address) in zip(self.inputs, inputs):
            frame[slot] = address
            if not spec.is_static:
                sizes, shape = slot + abi.SIZES, x.shape
                frame[sizes : sizes + len(shape)] = [shape[axis] for axis in spec.order]
        _running[self.address] = self
        try:
            for slot in self.static:
                self._make_result(slot, self.outputs[slot][0].sizes)
            entry(self.address)
            if status := frame[abi.STATUS]:
                raise self.failure or InputError(self.messages[status - 1])
            return [self.results[slot] for slot in self.outputs]
        finally:
            del _running[self.address]
            frame[abi.STATUS], self.failure, self.results = 0, None, {}

    def _make_result(self, slot: int, shape: Any) -> None:
        spec, recycler = self.outputs[slot]
        self.results[slot], self.frame[slot] = self.arrays.new(spec, shape, recycler)

    def grow(self, slot: int, size: int) -> None:
        frame = self.frame
        if slot in self.outputs:
            self._make_result(
                slot, [frame[slot + abi.SIZES + n] for n in self.outputs[slot][0].axes]
            )
            return
        frame[slot + abi.CAPACITY], self.memory[slot] = 0, None
        self.memory[slot] = memory = aligned_bytes(size)
        frame[slot], frame[slot + abi.CAPACITY] = memory.ctypes.data, size
