"""How `loom.sort` orders keys of one bit: it lists those that are set, and then the others."""

from torchloom.dialects.loom import SortOp
from torchloom.dialects.plans import Sort
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import allocate, reload, store
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.shape_lib.dtypes import BOOL, INT32, INT64
from torchloom.shape_lib.symbolic import Dim, ceil_div, minimum


class Partitioner:
    def __init__(self, body: KernelBody, op: SortOp, plan: Sort) -> None:
        self.b, self.read, self.keys, self.lanes = body.b, body.elements.at, op.keys, plan.lanes
        [self.result], self.length = body.destinations, body.kernel.indexing.shape(op.keys)[1]
        self.wanted = minimum(body.kernel.shape[1], self.length)
        self.flags = allocate(self.b, [self.lanes], INT32)
        self.positions = allocate(self.b, [self.wanted + self.lanes], self.result.storage.dtype)

    def sort(self, row: Dim) -> list[Value]:
        b = self.b

        def list_all(turn: Dim, found: Value) -> list[Value]:
            def step(n: Dim, found: Value) -> list[Value]:
                return b.branch(
                    found < self.wanted,
                    lambda: self._list(row, n * self.lanes, b.value(turn > 0, BOOL), found),
                    lambda: [found],
                )

            return b.fold(ceil_div(self.length, self.lanes), [found], step)

        b.fold(2, [b.constant(0, INT64)], list_all)
        for n in b.each(self.wanted):
            self.result.store(b, (row, n), reload(b, self.positions, n))
        return []

    def _list(self, row: Dim, first: Dim, is_inverted: Value, found: Value) -> list[Value]:
        """Adds the vector from `first` to the `found` positions, and gives their new number."""
        b, lane = self.b, self.b.lane(self.lanes)
        keys = self.read(self.keys, (row, minimum(first + lane, self.length - 1)))
        is_chosen = (keys ^ is_inverted) & b.value(first + lane < self.length, BOOL)

        def note(n: Dim, found: Value) -> list[Value]:
            # A lane that is not chosen is overwritten by the next. A branch would cost more.
            position = b.value(first + n, self.positions.dtype)
            store(b, self.positions, b.index(found, 0, self.length), position)
            return [found + reload(b, self.flags, n).to(INT64)]

        def note_all() -> list[Value]:
            store(b, self.flags, lane, is_chosen.to(INT32))
            return b.fold(self.lanes, [found], note)

        return b.branch(b.any_lane(is_chosen), note_all, lambda: [found])
