"""A pass by pairs for rows that shrink little or grow: it shuffles the taps out of the row.

Neighbouring results then have their first pairs within a short *window* of bytes. One load and a
shuffle give those, and the same shuffle of a later load gives each further pair.
"""

from collections.abc import Iterator

from torchloom.lowering.builder.taps import AxisReduction
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer, allocate_dense
from torchloom.lowering.loops.paired_rows import PairedRows
from torchloom.lowering.loops.pairs import (
    count_parts,
    finished_pair,
    paired,
    weight_pairs,
    weighted_sums,
)
from torchloom.lowering.loops.tiling import Span, Tiling
from torchloom.shape_lib.dtypes import BOOL, INT8, INT16, INT32, DType
from torchloom.shape_lib.symbolic import Dim, Truth, ceil_div, choose, maximum, minimum

_ROWS = 4  # that share each load of the tables
# Of the copied rows, in bytes. As a constant it needs no registers. It is no power of two, so that
# the rows fall into different sets of the cache.
_PITCH = 79 * 64
_NARROW = 16  # Bytes are shuffled within this many. A wider window first takes a shuffle of halves.
_ZERO_HIGH_BYTES = 0x80008000 - 2**32


class ShuffleTables:
    """For each vector of results along a row: where to load, how to shuffle, and the weights.

    A *group* is `lanes` pixels of one tile, and so `depth` vectors. Unless `fit` holds, some
    results are too far apart, or a tile's rows are too long, and the tables are of no use.
    """

    def __init__(
        self,
        reduction: AxisReduction,
        tiling: Tiling,
        depth: int,
        lanes: int,
        window: int,
        is_wanted: Truth,
    ) -> None:
        b = self.b = reduction.b
        self.reduction, self._tiling, self._groups = reduction, tiling, ceil_div(tiling.size, lanes)
        self.depth, self.lanes, self.window, self.loads = depth, lanes, window, 4 * lanes // window

        def longest(n: Dim, most: Value) -> list[Value]:
            return [most.maximum(reduction.count(tiling.whole.start + n))]

        most = b.fold(tiling.whole.size, [b.constant(1, INT32)], longest)[0]
        self.pairs = ceil_div(reduction.axis.taps or b.index(most, 1), 2)
        vectors = choose(is_wanted, tiling.count * self._groups * depth, 0)
        self.starts = allocate_dense(b, (vectors, self.loads), (0, 1), INT32)
        self._shuffles = allocate_dense(
            b, (vectors, 1 + (window > _NARROW), lanes), (0, 1, 2), INT32
        )
        shape = (vectors, self.pairs, count_parts(reduction), lanes)
        self.weights = allocate_dense(b, shape, (0, 1, 2, 3), INT32)
        [fit] = b.fold(vectors, [b.value(is_wanted, BOOL)], self._fill)
        self.fit = fit

    def first_vector(self, outputs: Span) -> Dim:
        tile = ceil_div(outputs.start - self._tiling.whole.start, self._tiling.size)
        return tile * self._groups * self.depth

    def _fill(self, vector: Dim, fit: Value) -> list[Value]:
        b, reduction, depth, lane = self.b, self.reduction, self.depth, self.b.lane(self.lanes)
        outputs = self._tiling.tile(vector // (self._groups * depth))
        element = b.index(b.value(vector % (self._groups * depth) * self.lanes + lane, INT32), 0)
        pixel = minimum(element // depth, outputs.size - 1)
        output = b.index(b.value(outputs.start + pixel, INT32), 0)
        first = b.broadcast(b.value(reduction.first(output), INT32), self.lanes)
        byte = first * depth + element % depth
        # When rows grow, a later result may have an earlier byte: the same pixel's first channel.
        start, results = byte, self.window // 4
        for step in (1 << n for n in range(results.bit_length() - 1)):
            start = start.minimum(b.shuffle(start, start, [n ^ step for n in range(self.lanes)]))
        for n in range(self.loads):
            self.starts.store(b, (vector, n), b.extract(start, n * results))
        picks = paired(byte - start, byte - start + depth)
        if self.window > _NARROW:
            self._shuffles.store(b, (vector, 1, lane), (picks >> 1) & 0x7FFF7FFF)
            picks = (picks & 0x10001) + (lane % 4 * 0x40004 + 0x20000)
        self._shuffles.store(b, (vector, 0, lane), picks | _ZERO_HIGH_BYTES)
        for pair in b.each(self.pairs):
            for part, words in enumerate(weight_pairs(reduction, output, 2 * pair)):
                self.weights.store(b, (vector, pair, part, lane), words)
        # Loads reach past the last pixel, for taps whose weight is zero.
        end = byte + (2 * self.pairs + 4 * self.lanes - reduction.first(outputs.start)) * depth
        return [
            fit & b.all_lanes((byte - start + depth < self.window) & (end + self.window < _PITCH))
        ]

    def shuffled(self, vector: Dim, windows: Value) -> Value:
        """The pairs of a vector's results, from the bytes that were loaded at its `starts`."""
        b = self.b

        def picks(step: int, dtype: DType) -> Value:
            return b.reinterpreted(
                self._shuffles.load(b, (vector, step, b.lane(self.lanes))), dtype
            )

        if self.window > _NARROW:
            halves = b.permuted(b.reinterpreted(windows, INT16), picks(1, INT16), self.window // 2)
            windows = b.reinterpreted(halves, INT8)
        return b.reinterpreted(b.permuted(windows, picks(0, INT8), _NARROW), INT32)


def shuffle_rows(rows: PairedRows, tables: ShuffleTables) -> None:
    b, lanes, depth, inputs = rows.b, rows.lanes, rows.depth, rows.inputs
    groups, first_vector = ceil_div(rows.outputs.size, lanes), tables.first_vector(rows.outputs)
    for step in b.each(ceil_div(2 * rows.count, _ROWS)):
        copied = rows.bytes_for(_ROWS, _PITCH)
        rows.copy(Span.of(_ROWS, step * _ROWS), inputs, copied)
        for group in b.each(groups):
            below = (step + 2) * _ROWS + group % _ROWS
            rows.prefetch(below, group // _ROWS, maximum(groups // _ROWS, 1))
            numbers = (first_vector + group * depth + n for n in range(depth))
            vectors = [_filtered(copied, inputs.start * depth, tables, n) for n in numbers]
            for pair, own in enumerate(zip(*vectors)):
                for n, value in enumerate(b.deinterleaved(own) if rows.is_planar else own):
                    results = rows.results_from(step * (_ROWS // 2), group, n)
                    results.store(b, (pair, b.lane(lanes)), value)


def _filtered(copied: Buffer, origin: Dim, tables: ShuffleTables, vector: Dim) -> list[Value]:
    """One vector of results for each pair of the `copied` rows, which start at byte `origin`."""
    b, lane, reduction = tables.b, tables.b.lane(tables.lanes), tables.reduction
    starts = [b.index(tables.starts.load(b, (vector, n)), 0) - origin for n in range(tables.loads)]

    def pairs(n: Dim) -> Iterator[Value]:
        run = 2 * n * tables.depth + b.lane(tables.window)
        rows = ([copied.load(b, (row, x + run)) for x in starts] for row in range(_ROWS))
        return (tables.shuffled(vector, b.concatenated(windows)) for windows in rows)

    def weights(n: Dim, part: int) -> Value:
        return tables.weights.load(b, (vector, n, part, lane))

    totals = weighted_sums(reduction, tables.pairs, [tables.lanes] * _ROWS, pairs, weights)
    return [finished_pair(reduction, *two) for two in zip(totals[::2], totals[1::2])]
