"""Calls generated machine code. ctypes releases the GIL for the call."""

import copy
import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from torchloom.errors import InputError
from torchloom.runtime import abi
from torchloom.runtime.arrays import NUMPY, NumpyArrays, Result
from torchloom.runtime.jit import Library
from torchloom.runtime.memory import Recycler, aligned_bytes
from torchloom.runtime.signature import Signature, TensorSpec
from torchloom.runtime.threads import parallel_for_address

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Grow = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_Watch = ctypes.CFUNCTYPE(None, ctypes.c_int64)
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
        self._entry: Callable[[int], object] = _Entry(self._library.address)
        self._recyclers = [Recycler() for _ in signature.outputs]
        self._idle: list[_Workspace] = []

    def run(self, inputs: Sequence[tuple[Any, int]], arrays: NumpyArrays) -> list[Any]:
        """Takes dense tensors with their addresses, and gives new ones of the kind of `arrays`.

        This is most of a small program's time, so it calls as little Python as it can.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.layout, self.signature, self._recyclers, self.threads)
        frame, address = workspace.frame, workspace.address
        for slot, (_, data) in zip(self.layout.inputs, inputs):
            frame[slot] = data
        for n, shape in workspace.dynamic_shapes.items():
            if inputs[n][0].shape != shape:
                workspace.resize(inputs)
                break
        results: list[Any] = []
        for slot, expected in workspace.expected.items():
            x, frame[slot] = arrays.new(expected) if expected else (None, 0)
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

    def timed_runs(self, inputs: Sequence[tuple[Any, int]]) -> Iterator[list[float]]:
        """Runs on arrays again and again, and gives the seconds of each call that `main` made."""
        starts: defaultdict[int, float] = defaultdict(time.perf_counter)
        watch = _Watch(starts.__getitem__)  # No Python code, in which ctypes would swallow Ctrl-C.
        private = copy.copy(self)
        private._idle = [_Workspace(self.layout, self.signature, self._recyclers, self.threads)]
        private.run(inputs, NUMPY)  # The first run allocates.
        private._idle[0].frame[abi.WATCH] = ctypes.cast(watch, ctypes.c_void_p).value or 0
        private._entry = lambda frame: (self._entry(frame), watch(-1))  # This ends the last call.
        while True:
            starts.clear()
            private.run(inputs, NUMPY)
            yield [end - start for start, end in pairwise(starts.values())]


class _Workspace:
    """The frame and the intermediate memory of one call at a time.

    Calling back for a result is slow, so one is made beforehand at the shape that it had last,
    unless the inputs' shapes have changed. The code calls back if that is wrong after all.
    """

    def __init__(
        self,
        layout: abi.FrameLayout,
        signature: Signature,
        recyclers: Sequence[Recycler],
        threads: int,
    ) -> None:
        self.layout, self.signature, self.recyclers = layout, signature, recyclers
        self.dynamic_shapes: dict[int, Any] = {
            n: None for n, spec in enumerate(signature.inputs) if not spec.is_static
        }
        self.expected: dict[int, Result | None] = {}  # by slot
        self.memory: dict[int, Any] = {}
        self.failure: BaseException | None = None
        self.frame = frame = (ctypes.c_int64 * layout.words)()
        self.address = ctypes.addressof(frame)
        frame[abi.PARALLEL_FOR], frame[abi.THREADS] = parallel_for_address(), threads
        frame[abi.GROW] = ctypes.cast(_GROW, ctypes.c_void_p).value or 0
        for slot, data in layout.constants:
            frame[slot] = data.ctypes.data
        for slot, spec, recycler in zip(layout.outputs, signature.outputs, recyclers):
            self._expect(slot, Result(spec, spec.sizes, recycler) if spec.is_static else None)
            if spec.is_static:
                self._set_sizes(slot, spec, spec.sizes)

    def _expect(self, slot: int, result: Result | None) -> None:
        self.expected[slot] = result
        self.frame[slot + abi.CAPACITY] = _UNLIMITED if result else -1

    def _set_sizes(self, slot: int, spec: TensorSpec, shape: Sequence[Any]) -> None:
        start = slot + abi.SIZES
        self.frame[start : start + len(shape)] = [shape[axis] for axis in spec.order]

    def resize(self, inputs: Sequence[tuple[Any, int]]) -> None:
        for n in self.dynamic_shapes:
            self.dynamic_shapes[n] = shape = inputs[n][0].shape
            self._set_sizes(self.layout.inputs[n], self.signature.inputs[n], shape)
        for slot, spec in zip(self.layout.outputs, self.signature.outputs):
            if not spec.is_static:
                self._expect(slot, None)

    def grow(self, slot: int, size: int, arrays: NumpyArrays, results: list[Any]) -> None:
        frame = self.frame
        if slot in self.expected:
            spec = self.signature.outputs[n := self.layout.outputs.index(slot)]
            shape = [frame[slot + abi.SIZES + axis] for axis in spec.axes]
            self._expect(slot, result := Result(spec, shape, self.recyclers[n]))
            results[n], frame[slot] = arrays.new(result)
            return
        self.memory[slot] = None
        self.memory[slot] = memory = aligned_bytes(size)
        frame[slot], frame[slot + abi.CAPACITY] = memory.ctypes.data, size
