"""A separable op's pass along the rows in memory, by transposing a band of rows at a time.

With one row in each lane, an output's taps are whole vectors at scalar positions, whatever the
filter.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace

from torchloom.dialects.builtin_types import INDEX
from torchloom.lowering.builder.taps import AxisReduction
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.memory import Buffer, allocate_dense
from torchloom.lowering.loops.rows import Rows
from torchloom.lowering.loops.tiling import Box, Span
from torchloom.lowering.loops.transpose import transpose
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Order, Shape, ravel, replaced, unravel
from torchloom.shape_lib.symbolic import Dim, ceil_div, choose, constant, minimum, product


def _matrix(x: Buffer, first_row: Dim = 0) -> Buffer:
    return Buffer(x.shape, (x.shape[1], 1), (0, 1), first_row * x.shape[1], x.storage)


def _following(index: Sequence[Dim], sizes: Sequence[Dim]) -> list[Dim]:
    """The next index in row-major order, without the divisions that `unravel` needs."""
    following: list[Dim] = []
    carry: Dim = 1
    for i, size in zip(index[::-1], sizes[::-1]):
        wraps = i + carry >= size
        following.insert(0, choose(wraps, 0, i + carry))
        carry = choose(wraps, 1, 0)
    return following


class Bands:
    """Reduces `box` to `outputs` along the rows. A band is `registers` vectors of rows."""

    def __init__(
        self,
        rows: Rows,
        reduction: AxisReduction,
        box: Box,
        order: Order,
        outputs: Span,
        registers: int,
    ) -> None:
        self.b, self.rows, self.reduction = rows.b, rows, reduction
        self.box, self.order, self.outputs = box, order, outputs
        self.band = registers * rows.lanes

    def run(self, stage: Stage, excluded: Sequence[int], results: Sequence[Buffer]) -> None:
        """Reduces `box` of `stage` into `results`, which have the same rows."""
        b, box, band, rows = self.b, self.box, self.band, self.rows
        outer = self.order[: self.order.index(rows.row)]
        lasts, limits = [box[axis].size - 1 for axis in outer], [box[axis].limit for axis in outer]
        count = ravel(lasts, limits) + 1

        def row_box(at: Sequence[Dim]) -> list[Span]:
            offsets = dict(zip(outer, map(minimum, at, lasts)))
            return [
                Span.of(1, span.start + offsets[a]) if a in outer else span
                for a, span in enumerate(box)
            ]

        for n in b.each(ceil_div(count, band)):
            inputs = rows.scratch(row_box([0] * len(outer)), self.order, band)

            def fill_row(row: Dim, *counters: Value) -> list[Value]:
                at = [0 if limit == 1 else b.index(x, 0) for x, limit in zip(counters, limits)]
                one = row_box(at)
                shift = inputs[0].address([span.start for span in one]) - row * inputs[0].shape[1]
                rows.fill(
                    [replace(x, offset=x.offset - shift) for x in inputs], stage, one, excluded
                )
                return [b.value(i, INDEX) for i in _following(at, limits)]

            first = [b.value(i, INDEX) for i in unravel(n * band, limits)]
            b.fold(minimum(count - n * band, band), first, fill_row)
            taps = self.transposed(inputs)
            reduced = [self.columns(x.shape[1], x.storage.dtype) for x in results]
            for output in b.each(self.outputs.size):
                indices = self._channels_at(self.outputs.start + output)
                for index, values in zip(indices, self.reduction.reduced(taps, indices, band)):
                    for x, value in zip(reduced, values):
                        x.store(b, (results[0].address(index), b.lane(band)), value)
            for x, result in zip(reduced, results):
                transpose(b, x, _matrix(result, n * band), x.shape[0], band, rows.lanes)

    def _channels_at(self, output: Dim) -> list[Shape]:
        """In the first row, the index of each of the channels that are interleaved at `output`."""
        first = replaced([span.start for span in self.box], self.rows.row, output)
        sizes = [span.size if n in self.rows.interleaved else 1 for n, span in enumerate(self.box)]
        offsets = (unravel(n, sizes) for n in range(constant(product(sizes))))
        return [tuple(map(operator.add, first, offset)) for offset in offsets]

    def columns(self, count: Dim, dtype: DType) -> Buffer:
        return allocate_dense(self.b, (count, self.band), (0, 1), dtype)

    def transposed(self, inputs: Sequence[Buffer]) -> Stage:
        """Transposes a band. For an index in its first row, the stage gives all of its rows."""
        b, columns = self.b, [self.columns(x.shape[1], x.storage.dtype) for x in inputs]
        for x, column in zip(inputs, columns):
            transpose(b, _matrix(x), column, self.band, x.shape[1], self.rows.lanes)

        def tap(index: Shape) -> list[Value]:
            return [x.load(b, (inputs[0].address(index), b.lane(self.band))) for x in columns]

        return tap
