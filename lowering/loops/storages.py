"""Allocates the memory that a tensor's placement says, when it is first needed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects import memref, tensor
from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import INDEX, dtype_of, memref_type
from torchloom.dialects.control import Passage, Slot
from torchloom.dialects.functions import returned
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.growth import allocate_with_room, extends, grown
from torchloom.lowering.loops.memory import Buffer, allocate, as_storage
from torchloom.lowering.loops.placement import Placement
from torchloom.shape_lib.symbolic import Dim, all_of, product


def flattened(b: Builder, memory: Value, count: Dim) -> Value:
    size = count if isinstance(count, int) else b.value(count, INDEX).ssa
    flat = memref_type([count], memory.dtype)
    cast = b.add(memref.ReinterpretCastOp.from_dynamic(memory.ssa, [0], [size], [1], flat))
    return as_storage(b, cast.results[0], memory.dtype)


class Result(NamedTuple):
    """Two views of the memory of a function's result."""

    shaped: Value
    flat: Value


class Storages:
    """`buffers` has the tensors that have been computed so far."""

    def __init__(self, b: Builder, placement: Placement, buffers: dict[SSAValue, Buffer]) -> None:
        self.b, self.placement, self.buffers = b, placement, buffers
        self.needs_copy: dict[SSAValue, Value] = {}  # for a piece that is mostly in place already
        self._shape = placement.indexing.shape
        self._results: dict[int, Result] = {}
        self._storages: dict[SSAValue, Value] = {}

    def buffer(self, x: SSAValue) -> Buffer:
        return Buffer.within(self._storage(x), self.placement.layouts[x])

    def reserve(self, x: SSAValue, sizes: Sequence[Dim]) -> Value:
        """Allocates `x` before the ops that fill it have checked their `sizes`."""
        self.b.check(all_of(*(size >= 0 for size in sizes)), "an input is too small")
        return self._storage(x)

    def result(self, position: int) -> Result:
        if position not in self._results:
            x = returned(self.placement.function)[position]
            shape = self._shape(x)
            sizes = [shape[axis] for axis in self.placement.result_order(position)]
            memory = allocate(self.b, sizes, dtype_of(x.type))
            self._results[position] = Result(memory, flattened(self.b, memory, product(shape)))
        return self._results[position]

    def _storage(self, x: SSAValue) -> Value:
        if x not in self._storages:
            match self.placement.slots.get(x):
                case None:
                    storage = allocate(self.b, [product(self._shape(x))], dtype_of(x.type))
                case Slot(op=tensor.ConcatOp() as concat):
                    storage = self.reserve(concat.result, self.placement.piece_sizes(concat))
                case Slot() as slot if slot in self.placement.passages:
                    storage = self._passing(x, self.placement.passages[slot])
                case Slot(position=position):
                    storage = self.result(position).flat
            self._storages[x] = storage
        return self._storages[x]

    def _passing(self, x: SSAValue, passage: Passage) -> Value:
        """For a tensor that enters a loop, or leaves a region."""
        b, count, dtype = self.b, product(self._shape(x)), dtype_of(x.type)
        if self.placement.is_written_by_sides(passage.values[0]):
            return self._storage(passage.values[0])
        if not self.placement.dynamic_sizes(x):
            return allocate(b, [count], dtype)
        size = b.value(count, INDEX)  # The memref's type must not tell it, even if it is known.
        if not self.placement.is_appended_to(passage):
            return allocate(b, [b.index(size)], dtype)
        old = self.buffers.get(passage.values[-1])
        if old is None or not extends(self.placement.layouts[x], old):
            return allocate_with_room(b, size, dtype)
        concat: Any = x.owner
        storage, self.needs_copy[concat.operands[0]] = grown(b, old, size)
        return storage
