"""A tile's padded rows, stored so that each tap of a strided window is one plain load.

With a stride of 2, a row's even elements lie together, and so do its odd ones. Each element is then
shuffled once as it is stored, and not once for every tap that reads it.
"""

from collections.abc import Sequence

from torchloom.lowering.builder.taps import AxisReduction
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.memory import store
from torchloom.lowering.loops.rows import Rows
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import Box, Span
from torchloom.shape_lib.indices import Order, Shape, replaced
from torchloom.shape_lib.symbolic import Dim, ceil_div, maximum, minimum, substitute, symbols_of


class Phases:
    """`box` is the inputs that exist. `window` is the row's positions with their padding."""

    def __init__(
        self, rows: Rows, reduction: AxisReduction, box: Box, order: Order, window: Span
    ) -> None:
        self.b, self.rows, self.reduction = rows.b, rows, reduction
        self.box, self.order, self.start = box, order, window.start
        self.stride = reduction.axis.stride
        # The phases are one more axis, outside all others. The row may have inputs that no window
        # needs, up to a stride of them.
        length = Span.of(ceil_div(window.limit, self.stride) + 1)
        split = [*replaced(box, rows.row, length), Span.of(self.stride)]
        self.buffers = rows.scratch(split, (len(box), *order))

    def _split(self, index: Shape) -> Shape:
        position = index[self.rows.row] - self.start
        return *replaced(index, self.rows.row, position // self.stride), position % self.stride

    def read(self, index: Shape) -> list[Value]:
        return [x.load(self.b, self._split(index)) for x in self.buffers]

    def fill(self, stage: Stage, excluded: Sequence[int]) -> None:
        b, rows = self.b, self.rows
        if self.reduction.overhangs:
            self._pad()

        def write(index: Shape) -> None:
            values = [x.to(y.storage.dtype) for x, y in zip(stage(index), self.buffers)]
            lanes = b.lanes_in(*index)
            self._store(index, [b.broadcast(x, lanes) for x in values], range(lanes))

        sweep(b, self.box, self.order, write, rows.lanes, rows.registers, excluded)

    def _pad(self) -> None:
        """As `Rows.pad`. A phase's inputs end at one of two neighbouring places."""
        b, lanes, (count, pitch) = self.b, self.rows.lanes, self.buffers[0].shape
        end = maximum(self.box[self.rows.row].last + 1 - self.start, 0) // self.stride
        most = ceil_div(self.reduction.widest_padding, self.stride) + 1
        for row in b.each(count):
            for first in (0, end):
                for n in b.each(ceil_div(most, lanes)):
                    at = row * pitch + minimum(first + n * lanes, pitch) + b.lane(lanes)
                    for x, value in zip(self.buffers, self.reduction.identity()):
                        store(b, x.storage, at, value)

    def _store(self, index: Shape, values: Sequence[Value], lanes: range) -> None:
        """Stores those `lanes` of the values. Each half of a vector may be a run of its own."""
        b, row = self.b, self.rows.row

        def at(n: int) -> Shape:
            lane = b.lane(values[0].lanes)
            return tuple(substitute(i, dict.fromkeys(symbols_of(lane), n)) for i in index)

        first: Dim = at(lanes[0])[row]
        if any(at(n) != replaced(at(lanes[0]), row, first + k) for k, n in enumerate(lanes)):
            self._store(index, values, lanes[: len(lanes) // 2])
            return self._store(index, values, lanes[len(lanes) // 2 :])
        for phase in filter(None, (lanes[n :: self.stride] for n in range(self.stride))):
            start = self._split(at(phase[0]))
            run = replaced(start, row, start[row] + b.lane(len(phase)))
            for x, value in zip(self.buffers, values):
                x.store(b, run, b.part(value, phase))
