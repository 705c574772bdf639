"""The frame for a call of generated code, and the callback that serves the code's requests."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from torchloom.base.errors import InputError
from torchloom.runtime import abi
from torchloom.runtime.arrays import NUMPY, NumpyArrays, Recyclers, Result
from torchloom.runtime.memory import aligned_bytes
from torchloom.runtime.precedents import Matcher, address_getter, matcher, sizes_key
from torchloom.runtime.signature import Signature, TensorSpec, element_strides
from torchloom.runtime.storages import new_storage

Inputs = Sequence[tuple[Any, int]]  # laid-out tensors, with their addresses
Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)
UNLIMITED = 2**63 - 1
_MOST_PRECEDENTS = 256
_Maker = Callable[[], Any] | None


@dataclass(slots=True)
class _Precedent:
    """What a workspace needs to repeat a call, with other arguments of the same kind."""

    matches: Matcher
    arguments: list[tuple[int, int, Callable[[Any], int]]]  # position, slot, and its address
    arrays: NumpyArrays
    shapes: dict[int, Any]
    expected: dict[int, _Maker]
    words: list[tuple[slice, memoryview]]


class Workspace:
    """The frame and the memory for one call at a time.

    Calling back for a result is slow. So each result is allocated beforehand, with its shape from
    the last call with such inputs. The code calls back if there is none, or if that guess is wrong.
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
        self.expected: dict[int, _Maker] = {}  # for the slot of each result
        self.memory: dict[int, Any] = {}
        self.arrays = NUMPY
        self.torch_threads: int | None = 0  # torch's thread count when the frame's was last set
        self.precedents: dict[Hashable, _Precedent | None] = {}  # None for sizes seen only once
        self.current: _Precedent | None = None  # the one that the frame describes
        self.results: list[Any] = []
        self.failure: BaseException | None = None
        self.frame = (ctypes.c_int64 * layout.words)()
        self.address = ctypes.addressof(self.frame)
        self._words = memoryview(self.frame).cast("B").cast("q")
        # A reference cycle would delay freeing the memory.
        next(server := _serve(weakref.proxy(self)))
        self._callback = _Callback(server.send)
        for word, value in {abi.CALL_BACK: address_of(self._callback), **words}.items():
            self.frame[word] = value
        self._expect_static_results()

    def call(
        self, entry: Callable[[int], object], inputs: Inputs, arrays: NumpyArrays
    ) -> list[Any]:
        """Returns new tensors of the kind of `arrays`. After an error, discard the workspace."""
        frame, self.current = self.frame, None
        if arrays is not self.arrays:
            self.arrays = arrays
            self._expect_static_results()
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

    def remember(self, inputs: Inputs) -> None:
        """Lets `repeat` take arguments like those that `call` has just had.

        That takes half as long as a call, so new sizes must first come up a second time.
        """
        specs, precedents = self.signature.inputs, self.precedents
        given = [x.item() if spec.is_scalar else x for (x, _), spec in zip(inputs, specs)]
        if (key := sizes_key(given)) not in precedents and precedents:
            if len(precedents) >= _MOST_PRECEDENTS:
                precedents.clear()
            precedents[key] = None
            return
        # An argument that must be copied is checked each time, and its copy is known.
        if (known := precedents.get(key)) and known.matches(*given):
            return
        # Numbers alone do not tell the kind of the results.
        if not all(spec.is_scalar for spec in specs) and (matches := matcher(given)):
            arguments = list(zip(count(), self.layout.inputs, map(address_getter, given, specs)))
            words = [(at, memoryview(bytes(self._words[at])).cast("q")) for at in self._varying]
            state = self.arrays, self.dynamic_shapes.copy(), self.expected.copy(), words
            self.current = precedents[key] = _Precedent(matches, arguments, *state)

    @cached_property
    def _varying(self) -> list[slice]:
        """The words that depend on the arguments' sizes and strides."""
        layout, signature = self.layout, self.signature
        groups = (layout.inputs, signature.inputs), (layout.outputs, signature.outputs)
        return [
            slice(slots[0], slots[-1] + abi.SIZES + len(specs[-1].sizes) + specs[-1].free_strides)
            for slots, specs in groups
            if slots
        ]

    def repeat(self, entry: Callable[[int], object], arguments: Sequence[Any]) -> list[Any] | None:
        """As `call`, for unchecked arguments that have a precedent. For any others, gives None."""
        precedent = self.current
        if precedent is None or not precedent.matches(*arguments):
            precedent = self._recall(arguments)
            if precedent is None:
                return None
        frame = self.frame
        for n, slot, address_of in precedent.arguments:
            try:
                frame[slot] = address = address_of(arguments[n])
            except RuntimeError:
                return None
            if not address:  # It holds no data.
                return None
        return self.run(entry)

    def _recall(self, arguments: Sequence[Any]) -> _Precedent | None:
        precedent = self.precedents.get(sizes_key(arguments))
        if precedent is None or not precedent.matches(*arguments):
            return None
        self.current, self.arrays = precedent, precedent.arrays
        self.dynamic_shapes, self.expected = precedent.shapes.copy(), precedent.expected.copy()
        for at, saved in precedent.words:
            self._words[at] = saved
        return precedent

    def run(self, entry: Callable[[int], object]) -> list[Any]:
        """As `call`, for the inputs that the frame already describes."""
        frame, results, address_of = self.frame, self.results, self.arrays.address_of
        try:
            for slot, make in self.expected.items():
                if make:
                    results.append(x := make())
                    frame[slot] = address_of(x)
                else:
                    results.append(None)
            entry(self.address)
            if frame[abi.STATUS]:
                raise self._error()
        except BaseException:  # The traceback must not keep their memory.
            x = None
            results.clear()
            raise
        self.results = []
        return results

    def _error(self) -> BaseException:
        failure, self.failure = self.failure, None
        return failure or InputError(self.layout.messages[self.frame[abi.STATUS] - 1])

    def _expect(self, slot: int, result: Result | None) -> None:
        self.expected[slot] = self.arrays.maker(result) if result else None
        self.frame[slot + abi.CAPACITY] = UNLIMITED if result else -1

    def _expect_static_results(self) -> None:
        outputs = zip(self.layout.outputs, self.signature.outputs, self.recyclers)
        for slot, spec, recycler in outputs:
            self._expect(slot, Result(spec, spec.sizes, recycler) if spec.is_static else None)
            if spec.is_static:
                self._set_sizes(slot, spec, spec.sizes)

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
            self.results[n] = None
            self._expect(slot, Result(spec, shape, self.recyclers[n]))
            self.results[n] = x = self.expected[slot]()  # type: ignore[misc]
            frame[slot] = self.arrays.address_of(x)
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
