"""The frame for a call of generated code, and the callback that serves the code's requests."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from torchloom.base.errors import InputError
from torchloom.runtime import abi
from torchloom.runtime.arrays import NUMPY, NumpyArrays, Recyclers, Result
from torchloom.runtime.memory import aligned_bytes
from torchloom.runtime.signature import Signature, TensorSpec, element_strides
from torchloom.runtime.storages import new_storage

Inputs = Sequence[tuple[Any, int]]  # laid-out tensors, with their addresses
Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)
UNLIMITED = 2**63 - 1


class Workspace:
    """The frame and the memory for one call at a time.

    Calling back for a result is slow. So each result is allocated beforehand, with its shape from
    the last call, unless the inputs' shapes have changed. The code calls back if that guess is
    wrong.
    """

    def __init__(
        self,
        layout: abi.FrameLayout,
        signature: Signature,
        recyclers: Sequence[Recyclers],
        words: Mapping[int, int],
    ) -> None:
        """`words` are the frame's entries that never change: the header, and the constants."""
        self.layout, self.signature, self.recyclers = layout, signature, recyclers
        self.dynamic_shapes: dict[int, Any] = {
            n: None for n, spec in enumerate(signature.inputs) if not spec.is_static
        }
        self.strided = [
            (n, spec, slot + abi.SIZES + len(spec.sizes))
            for n, (slot, spec) in enumerate(zip(layout.inputs, signature.inputs))
            if spec.free_strides
        ]
        self.expected: dict[int, Result | None] = {}  # by slot
        self.memory: dict[int, Any] = {}
        self.arrays = NUMPY
        self.torch_threads: int | None = 0  # torch's thread count when the frame's was last set
        self.traits: list[Any] = []  # of the last call's inputs, if they were torch tensors
        self.results: list[Any] = []
        self.failure: BaseException | None = None
        self.frame = (ctypes.c_int64 * layout.words)()
        self.address = ctypes.addressof(self.frame)
        # A reference cycle would delay freeing the memory.
        next(server := _serve(weakref.proxy(self)))
        self._callback = _Callback(server.send)
        for word, value in {abi.CALL_BACK: address_of(self._callback), **words}.items():
            self.frame[word] = value
        for slot, spec, recycler in zip(layout.outputs, signature.outputs, recyclers):
            self._expect(slot, Result(spec, spec.sizes, recycler) if spec.is_static else None)
            if spec.is_static:
                self._set_sizes(slot, spec, spec.sizes)

    def call(
        self, entry: Callable[[int], object], inputs: Inputs, arrays: NumpyArrays
    ) -> list[Any]:
        """Returns new tensors of the kind of `arrays`. After an error, discard the workspace."""
        frame, self.arrays = self.frame, arrays
        for slot, (_, data) in zip(self.layout.inputs, inputs):
            frame[slot] = data
        for n, shape in self.dynamic_shapes.items():
            if inputs[n][0].shape != shape:
                self._resize(inputs)
                break
        for n, spec, start in self.strided:
            x = inputs[n][0]
            gaps = spec.gaps(x.shape, element_strides(x)) or ()
            frame[start : start + spec.free_strides] = [*gaps]
        return self.run(entry)

    def run(self, entry: Callable[[int], object]) -> list[Any]:
        """As `call`, for the inputs that the frame already describes."""
        frame, results = self.frame, self.results
        for slot, expected in self.expected.items():
            x, frame[slot] = self.arrays.new(expected) if expected else (None, 0)
            results.append(x)
        entry(self.address)
        self.results = []
        if status := frame[abi.STATUS]:
            raise self.failure or InputError(self.layout.messages[status - 1])
        return results

    def _expect(self, slot: int, result: Result | None) -> None:
        self.expected[slot] = result
        self.frame[slot + abi.CAPACITY] = UNLIMITED if result else -1

    def _set_sizes(self, slot: int, spec: TensorSpec, shape: Sequence[Any]) -> None:
        start = slot + abi.SIZES
        self.frame[start : start + len(shape)] = [shape[axis] for axis in spec.order]

    def _resize(self, inputs: Inputs) -> None:
        for n in self.dynamic_shapes:
            self.dynamic_shapes[n] = shape = inputs[n][0].shape
            self._set_sizes(self.layout.inputs[n], self.signature.inputs[n], shape)
        for slot, spec in zip(self.layout.outputs, self.signature.outputs):
            if not spec.is_static:
                self._expect(slot, None)

    def serve(self, kind: int, slot: int, size: int, *_: int) -> None:
        """Allocates a result or an intermediate (`GROW`). A `POLL` only lets Python see Ctrl-C."""
        if kind == abi.POLL:
            return
        frame = self.frame
        if slot in self.expected:
            spec = self.signature.outputs[n := self.layout.outputs.index(slot)]
            shape = [frame[slot + abi.SIZES + axis] for axis in spec.axes]
            self._expect(slot, result := Result(spec, shape, self.recyclers[n]))
            self.results[n], frame[slot] = self.arrays.new(result)
        elif slot in self.layout.outputs:  # The caller has given its memory.
            raise InputError("the result has other sizes")
        else:
            self.memory[slot] = None
            self.memory[slot], frame[slot] = self._intermediate(size)
            frame[slot + abi.CAPACITY] = size

    def _intermediate(self, size: int) -> tuple[Any, int]:
        memory = aligned_bytes(size)
        return memory, memory.ctypes.data


class BorrowingWorkspace(Workspace):
    """Each call takes its intermediates from torch's allocator, and gives them back."""

    def run(self, entry: Callable[[int], object]) -> list[Any]:
        try:
            return super().run(entry)
        finally:
            while self.memory:
                self.frame[self.memory.popitem()[0] + abi.CAPACITY] = 0

    def _intermediate(self, size: int) -> tuple[Any, int]:
        memory = new_storage(sys.modules["torch"], size)
        return memory, memory.data_ptr()


def _serve(workspace: Workspace) -> Generator[bool, object, None]:
    """The callback. It records any error, because ctypes would swallow it.

    It is a generator, called through `send`. With a plain function, a Ctrl-C that arrived during
    native code would be raised on entry, before any `try`.
    """
    try:
        while True:
            yield True
            workspace.serve(*workspace.frame[abi.REQUEST : abi.HEADER_WORDS])
    except GeneratorExit:
        raise
    except BaseException as error:
        workspace.failure = error
    yield False


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
