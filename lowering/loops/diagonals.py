"""A resize's pass along the rows in memory, where their length changes little.

The taps of neighbouring outputs are then nearly neighbours too: as a matrix, a vector's weights lie
on a few diagonals. Each diagonal is one plain load, so nothing is shuffled, and the results go
straight to the destination. A lane that has no tap on a diagonal takes no part in it.
"""

from collections.abc import Callable
from functools import reduce

from torchloom.lowering.builder.taps import AxisReduction
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer, allocate_dense
from torchloom.lowering.loops.tiling import Box, Span, each_index
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    clamp,
    minimum,
    within,
)


class Diagonals:
    """The constructor arranges the weights by diagonals, once for all rows.

    A weight of -0.0 means that a lane has no tap there. Several `rows` share each load of weights.
    """

    def __init__(self, reduction: AxisReduction, outputs: Span, lanes: int, rows: int) -> None:
        b, [dtype] = reduction.b, reduction.dtypes
        self.b, self.reduction, self.outputs = b, reduction, outputs
        self.lanes, self.rows = lanes, rows
        self.strips = ceil_div(outputs.size, lanes)
        self.reaches = allocate_dense(b, (self.strips, 2), (0, 1), INT32)

        def measure(strip: Dim, most: Value) -> list[Value]:
            firsts, ends = self._windows(strip)
            first = reduce(Value.minimum, (b.extract(firsts, n) for n in range(lanes)))
            count = reduce(Value.maximum, (b.extract(ends, n) for n in range(lanes))) - first
            self.reaches.store(b, (strip, 0), first)
            self.reaches.store(b, (strip, 1), count)
            return [most.maximum(count)]

        most = b.index(b.fold(self.strips, [b.constant(0, INT32)], measure)[0], 0)
        self.weights = allocate_dense(b, (self.strips, most, lanes), (0, 1, 2), dtype)
        for strip in b.each(self.strips):
            (first, count), output = self._reach(strip), self._start(strip) + b.lane(lanes)
            for n in b.each(count):
                k = first + n + b.lane(lanes) - reduction.first(output)
                weight = reduction.weight(output, clamp(k, 0, reduction.limit - 1))
                weight = b.select(weight.eq(0), 0.0, weight)
                marked = b.select(within(k, reduction.count(output)), weight, -0.0)
                self.weights.store(b, (strip, n, b.lane(lanes)), marked)

    def _start(self, strip: Dim) -> Dim:
        return self.outputs.start + minimum(strip * self.lanes, self.outputs.size - self.lanes)

    def _windows(self, strip: Dim) -> tuple[Value, Value]:
        """Where loads must start for each lane to get its first tap, and to be past its last."""
        lane = self.b.lane(self.lanes)
        output = self._start(strip) + lane
        first = self.reduction.first(output) - lane
        return self.b.value(first, INT32), self.b.value(first + self.reduction.count(output), INT32)

    def _reach(self, strip: Dim) -> tuple[Dim, Dim]:
        first, count = (self.reaches.load(self.b, (strip, n)) for n in (0, 1))
        return self.b.index(first), self.b.index(count, 0)

    def with_margins(self, inputs: Span) -> Span:
        """A row's inputs, and all that a load may take beside them."""
        margin = 2 * self.lanes
        return Span(inputs.start - margin, inputs.size + 2 * margin, inputs.limit + 2 * margin)

    def repeat_edges(self, x: Buffer, box: Box) -> None:
        """With a fixed number of taps, one that is past an edge reads that edge's pixel."""
        if not self.reduction.axis.taps:
            return
        b, dim, inputs = self.b, self.reduction.dim, box[self.reduction.dim]
        for index in each_index(b, replaced(box, dim, Span.of(1))):
            for edge, start in ((inputs.start, -self.lanes), (inputs.last, 1)):
                pixel = x.load(b, replaced(index, dim, edge))
                x.store(b, replaced(index, dim, edge + start + b.lane(self.lanes)), pixel)

    def sweep(
        self, x: Buffer, box: Box, across: int, write: Callable[[Shape, Value], None]
    ) -> None:
        """Writes the outputs in `box`, which is whole rows that are neighbours along `across`."""
        b, dim, lane = self.b, self.reduction.dim, self.b.lane(self.rows * self.lanes)
        rows = replaced(
            [span.start for span in box], across, box[across].start + lane // self.lanes
        )
        for strip in b.each(self.strips):
            first, count = self._reach(strip)

            def add_diagonal(n: Dim, total: Value) -> list[Value]:
                weight = self.weights.load(b, (strip, n, lane % self.lanes))
                pixels = x.load(b, replaced(rows, dim, first + n + lane % self.lanes))
                bits = INT32 if weight.dtype.bits == 32 else INT64
                taps = b.select(weight.bitcast(bits).eq(bits.lowest), 0.0, pixels)
                return [b.multiply_add(taps, weight, total)]

            zeros = b.broadcast(b.constant(-0.0, x.storage.dtype), self.rows * self.lanes)
            [total] = b.fold(count, [zeros], add_diagonal)
            write(replaced(rows, dim, self._start(strip) + lane % self.lanes), total)
