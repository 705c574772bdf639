"""Calls generated machine code. ctypes releases the GIL for the call."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchloom.errors import InputError
from torchloom.runtime import abi
from torchloom.runtime.arrays import NumpyArrays
from torchloom.runtime.jit import Library
from torchloom.runtime.memory import Recycler, aligned_bytes
from torchloom.runtime.signature import Signature, TensorSpec
from torchloom.runtime.threads import parallel_for_address

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Grow = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_UNLIMITED = 2**63 - 1

_running: dict[int, tuple["_Workspace", NumpyArrays, list[Any]]] = {}


def _grow(frame: int, slot: int, size: int) -> bool:
    workspace, arrays, results = _running[frame]
    try:
        workspace.grow(slot, size, arrays, results)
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
        self._inputs = list(zip(layout.inputs, signature.inputs))
        self._outputs = [
            _Output(*pair, Recycler()) for pair in zip(layout.outputs, signature.outputs)
        ]
        self._idle: list[_Workspace] = []

    def run(self, inputs: Sequence[tuple[Any, int]], arrays: NumpyArrays) -> list[Any]:
        """Takes dense tensors with their addresses, and gives new ones of the kind of `arrays`.

        This is most of a small program's time, so it calls as little Python as it can.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.layout, self._outputs, self.threads)
        frame, address = workspace.frame, workspace.address
        for (slot, spec), (x, data) in zip(self._inputs, inputs):
            frame[slot] = data
            if not spec.is_static:
                sizes, shape = slot + abi.SIZES, x.shape
                frame[sizes : sizes + len(shape)] = [shape[axis] for axis in spec.order]
        results: list[Any] = []
        for slot, spec, recycler in self._outputs:
            x, frame[slot] = arrays.new(spec, spec.sizes, recycler) if spec.is_static else (None, 0)
            results.append(x)
        _running[address] = workspace, arrays, results
        try:
            self._entry(address)
        finally:
            del _running[address]
        if status := frame[abi.STATUS]:  # The workspace is dropped, and its status with it.
            raise workspace.failure or InputError(self.layout.messages[status - 1])
        self._idle.append(workspace)
        return results


class _Output(NamedTuple):
    slot: int
    spec: TensorSpec
    recycler: Recycler


class _Workspace:
    """The frame and the intermediate memory of one call at a time."""

    def __init__(self, layout: abi.FrameLayout, outputs: Sequence[_Output], threads: int) -> None:
        self.outputs = {output.slot: (n, output) for n, output in enumerate(outputs)}
        self.memory: dict[int, Any] = {}
        self.failure: BaseException | None = None
        self.frame = frame = (ctypes.c_int64 * layout.words)()
        self.address = ctypes.addressof(frame)
        frame[abi.PARALLEL_FOR], frame[abi.THREADS] = parallel_for_address(), threads
        frame[abi.GROW] = ctypes.cast(_GROW, ctypes.c_void_p).value or 0
        for slot, data in layout.constants:
            frame[slot] = data.ctypes.data
        for slot, spec, _ in outputs:
            # A static result is made before the call; the code asks for any other, even if empty.
            frame[slot + abi.CAPACITY] = _UNLIMITED if spec.is_static else -1

    def grow(self, slot: int, size: int, arrays: NumpyArrays, results: list[Any]) -> None:
        frame = self.frame
        if slot in self.outputs:
            n, (_, spec, recycler) = self.outputs[slot]
            shape = [frame[slot + abi.SIZES + axis] for axis in spec.axes]
            results[n], frame[slot] = arrays.new(spec, shape, recycler)
            return
        self.memory[slot] = None
        self.memory[slot] = memory = aligned_bytes(size)
        frame[slot], frame[slot + abi.CAPACITY] = memory.ctypes.data, size
