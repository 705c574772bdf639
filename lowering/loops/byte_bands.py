"""A fixed-point filter's pass along rows of bytes, by transposing a band of rows at a time.

The band moves along the rows. Each block of pixels is transposed four bytes at a time, and is cut
into pairs. Only the pairs that the next outputs need are kept, so they stay in the L1 cache.
A band has two vectors of rows, the even ones and the odd ones. So the results are pairs again,
across the rows, as the next pass takes them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchloom.dialects.builtin_types import INDEX
from torchloom.dialects.formulas import round_up
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.memory import Buffer, allocate_dense
from torchloom.lowering.loops.pairs import PairedWeights, paired
from torchloom.lowering.loops.rows import Rows
from torchloom.lowering.loops.tiling import Box, Span
from torchloom.lowering.loops.transpose import transpose, transposed
from torchloom.shape_lib.dtypes import INT8, INT32, INT64
from torchloom.shape_lib.indices import Shape, replaced, strides_of, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    clamp,
    constant,
    maximum,
    minimum,
    product,
    total,
)

_CACHE_LINE = 64
_SHORT_VECTOR = 16  # bytes, for rows that are shorter than a block


class Source(NamedTuple):
    values: Stage
    prefetch: Callable[[Shape], None]
    row_at: Callable[[Dim], Dim]  # from a position along the paired axis to the source's own


class ByteBands:
    """Reduces `box` of `stage` along the rows. Rows are paired along the last of the `outer` axes."""

    def __init__(
        self, rows: Rows, weights: PairedWeights, source: Source, box: Box, outer: Sequence[int]
    ) -> None:
        b = self.b = rows.b
        self.rows, self.weights, self.source, self.box, self.outer = (
            rows,
            weights,
            source,
            box,
            outer,
        )
        self.lanes, self.band, self.block = rows.lanes, 2 * rows.lanes, 4 * rows.lanes
        self.channel_sizes = [box[axis].size for axis in rows.interleaved]
        self.depth = constant(product(self.channel_sizes))
        across = box[outer[-1]]
        pairs = Span(
            across.start // 2, across.last // 2 - across.start // 2 + 1, across.limit // 2 + 1
        )
        self.row_pairs = [*(box[axis] for axis in outer[:-1]), pairs]
        self.places = allocate_dense(b, (2 * self.band, len(outer)), (0, 1), INT64)
        """The index of each row of the band, and of those below them, along the outer axes."""
        # A block that is moved to fit into the rows spills into the spare row at either end.
        spacious = allocate_dense(b, (self.band + 2, self.block * self.depth), (0, 1), INT8)
        self.bytes = replace(spacious, offset=spacious.strides[0])
        capacity = 2 * weights.count + self.block // 2
        self.pairs = allocate_dense(b, (capacity, self.depth, self.band), (0, 1, 2), INT32)

    def run(self, outputs: Span, is_planar: bool) -> Buffer:
        """Gives the results as pairs of rows, with the channels interleaved or else in planes."""
        b, lanes, depth = self.b, self.lanes, self.depth
        width = round_up(outputs.limit, lanes)
        results, pitch = self._results(outputs, width, is_planar), width * depth
        for band in b.each(ceil_div(product(span.size for span in self.row_pairs), lanes)):
            self._place_rows(band)

            def compute_group(group: Dim, *held: Value) -> list[Value]:
                columns = allocate_dense(b, (depth * lanes, lanes), (0, 1), INT32)

                def compute(n: Dim, *held: Value) -> list[Value]:
                    output = outputs.start + group * lanes + n
                    self._prefetch(output - outputs.start, outputs.size)
                    first, end = self._fetch(output, *map(b.index, held))
                    for channel, value in enumerate(self._sums(output, b.index(first))):
                        column = channel * lanes + n if is_planar else n * depth + channel
                        columns.store(b, (column, b.lane(lanes)), value)
                    return [first, end]

                still_held = b.fold(minimum(outputs.size - group * lanes, lanes), held, compute)
                for n in b.each(depth):
                    start = n * width + group * lanes if is_planar else (group * depth + n) * lanes
                    source = replace(columns, offset=n * lanes * lanes)
                    start += band * lanes * pitch
                    matrix = Buffer((lanes, lanes), (pitch, 1), (0, 1), start, results.storage)
                    transpose(b, source, matrix, lanes, lanes, lanes)
                return still_held

            b.fold(ceil_div(outputs.size, lanes), [b.constant(0, INDEX)] * 2, compute_group)
        return results

    def _results(self, outputs: Span, width: Dim, is_planar: bool) -> Buffer:
        rows, spans = self.rows, dict(zip(self.outer, self.row_pairs))
        box = [spans.get(n, span) for n, span in enumerate(replaced(self.box, rows.row, outputs))]
        inner = (*rows.interleaved, rows.row) if is_planar else (rows.row, *rows.interleaved)
        order = (*self.outer, *inner)
        strides = strides_of(replaced([span.size for span in box], rows.row, width), order)
        offset = -total(span.start * stride for span, stride in zip(box, strides))
        count = round_up(product(span.limit for span in self.row_pairs), self.lanes)
        matrix = allocate_dense(self.b, (count, width * self.depth), (0, 1), INT32)
        return Buffer(matrix.shape, strides, order, offset, matrix.storage)

    def _place_rows(self, band: Dim) -> None:
        b, sizes, across = self.b, [span.size for span in self.row_pairs], self.box[self.outer[-1]]
        for n in b.each(self.lanes):
            offsets = unravel(minimum(band * self.lanes + n, product(sizes) - 1), sizes)
            *others, pair = (span.start + at for span, at in zip(self.row_pairs, offsets))
            for odd in b.each(2):
                row = clamp(2 * pair + odd, across.start, across.last)
                for ahead in (0, self.band):
                    for axis, at in enumerate((*others, self.source.row_at(row + ahead))):
                        place = (ahead + odd * self.lanes + n, axis)
                        self.places.store(b, place, b.value(at, INT64))

    def _prefetch(self, n: Dim, count: Dim) -> None:
        """The n-th of `count` shares of the next band. A processor does not follow so many rows."""
        b, inputs, step = self.b, self.box[self.rows.row], _CACHE_LINE // self.depth
        lines = ceil_div(inputs.size, step * maximum(count // self.band, 1))
        first = n // self.band * lines
        for line in b.each(minimum(lines, ceil_div(inputs.size, step) - first)):
            start = inputs.start + (first + line) * step
            self.source.prefetch(self._index(self.band + n % self.band, start, 0))

    def _fetch(self, output: Dim, first: Dim, end: Dim) -> list[Value]:
        """`self.pairs` holds the pairs from `first` up to `end`. Moves it on, if `output` needs more."""
        b, start = self.b, self.weights.first(output)
        needed = start + self.weights.own_count(output)

        def move_on() -> list[Value]:
            def keep(n: Dim) -> list[Value]:
                for channel in range(self.depth):
                    kept = self.pairs.load(b, (start - first + n, channel, b.lane(self.band)))
                    self.pairs.store(b, (n, channel, b.lane(self.band)), kept)
                return []

            def add_block(n: Dim) -> list[Value]:
                self._copy_block(2 * (new + n * step))
                self._cut_into_pairs(new + n * step - start)
                return []

            new, step = maximum(start, end), self.block // 2
            b.fold(new - start, [], keep)
            b.fold(blocks := ceil_div(needed - new, step), [], add_block)
            return [b.value(x, INDEX) for x in (start, new + blocks * step)]

        return b.branch(needed > end, move_on, lambda: [b.value(x, INDEX) for x in (first, end)])

    def _copy_block(self, start: Dim) -> None:
        """Copies the band's pixels from `start` on. A vector that would leave the box is moved."""
        b, inputs = self.b, self.box[self.rows.row]

        def copy(width: int) -> None:
            count = (
                1
                if width == self.block
                else ceil_div(minimum(inputs.last + 1 - start, self.block), width)
            )
            for n in b.each(count):
                at = clamp(start + n * width, inputs.start, inputs.last + 1 - width)
                for row in b.each(self.band):
                    for part in range(self.depth):
                        element = part * width + b.lane(width)
                        [value] = self.source.values(self._index(row, at, element))
                        column = (at - start) * self.depth + element
                        self.bytes.store(b, (row, column), value.to(INT8))

        def choose_width(width: int, *narrower: int) -> None:
            fits = not narrower or inputs.size >= width
            b.branch(fits, lambda: copy(width), lambda: choose_width(*narrower))

        choose_width(*dict.fromkeys((self.block, _SHORT_VECTOR, 1)))

    def _index(self, row: Dim, start: Dim, element: Dim) -> Shape:
        b, rows = self.b, self.rows
        index = {rows.row: start + element // self.depth}
        index |= zip(rows.interleaved, unravel(element % self.depth, self.channel_sizes))
        for n, axis in enumerate(self.outer):
            span = self.box[axis]
            index[axis] = (
                span.start
                if span.limit == 1 and axis != self.outer[-1]
                else b.index(self.places.load(b, (row, n)), 0)
            )
        return tuple(index.get(axis, span.start) for axis, span in enumerate(self.box))

    def _cut_into_pairs(self, destination: Dim) -> None:
        b, lanes, depth = self.b, self.lanes, self.depth
        pixels = 4 * (lanes // depth) if depth != 3 else lanes  # of one vector
        for square in b.each(self.block // pixels):
            for odd in b.each(2):
                run = square * pixels * depth + b.lane(4 * lanes)
                rows = (self.bytes.load(b, (odd * lanes + n, run)) for n in range(lanes))
                words = transposed(b, [b.reinterpreted(row, INT32) for row in rows])
                for pair in range(pixels // 2):
                    for channel in range(depth):
                        low = 2 * pair * depth + channel
                        at = destination + square * (pixels // 2) + pair
                        value = self._pair(words, low, low + depth)
                        self.pairs.store(b, (at, channel, odd * lanes + b.lane(lanes)), value)

    def _pair(self, words: Sequence[Value], low: int, high: int) -> Value:
        """The bytes `low` and `high` of each row, from the transposed `words`."""
        b, size = self.b, 4 * self.lanes
        sources = (b.reinterpreted(words[byte // 4], INT8) for byte in (low, high))
        picks = [n // 4 * 4 + (low % 4 if n % 4 < 2 else size + high % 4) for n in range(size)]
        return b.reinterpreted(b.shuffle(*sources, picks), INT32) & 0x00FF00FF

    def _sums(self, output: Dim, first: Dim) -> list[Value]:
        """Each channel of `output`, as a vector of pairs of rows."""
        b, weights, lanes = self.b, self.weights, self.lanes
        start = weights.first(output) - first

        def add_pair(n: Dim, *totals: Value) -> list[Value]:
            places = (
                (start + n, k // 2, k % 2 * lanes + b.lane(lanes)) for k in range(len(totals))
            )
            pairs = (self.pairs.load(b, place) for place in places)
            return [x + weights.times(pair, output, n) for x, pair in zip(totals, pairs)]

        initial = b.broadcast(weights.reduction.identity()[0], lanes)
        totals = b.fold(weights.count, [initial] * 2 * self.depth, add_pair)
        results = [weights.reduction.finish([x])[0] for x in totals]
        return list(map(paired, results[::2], results[1::2]))
