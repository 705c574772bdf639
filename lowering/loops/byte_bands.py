"""A pass by pairs for any filter: it transposes a band of rows, so that each lane has one.

The band moves along the rows. Each block of pixels is transposed four bytes at a time, and is cut
into pairs. Only the pairs that the next outputs need are kept, so they stay in the L1 cache.
A band has two vectors of rows: the even ones and the odd ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torchloom.dialects.builtin_types import INDEX
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import allocate_dense
from torchloom.lowering.loops.paired_rows import PairedRows
from torchloom.lowering.loops.pairs import PairedWeights, finished_pair, weighted_sums
from torchloom.lowering.loops.tiling import Span
from torchloom.lowering.loops.transpose import transpose, transposed
from torchloom.shape_lib.dtypes import INT8, INT16, INT32
from torchloom.shape_lib.symbolic import Dim, ceil_div, maximum, minimum


def filter_bands(rows: PairedRows, weights: PairedWeights) -> None:
    for number in rows.b.each(ceil_div(rows.count, rows.lanes)):
        _Band(rows, weights, number).run()


class _Band:
    def __init__(self, rows: PairedRows, weights: PairedWeights, number: Dim) -> None:
        self.b, self.rows, self.weights, self.number = rows.b, rows, weights, number
        self.lanes, self.depth = rows.lanes, rows.depth
        self.band, self.block = 2 * self.lanes, 4 * self.lanes
        # A block that is moved spills only into pixels of the next row that are outside the box.
        self.bytes = rows.bytes_for(self.band, self.block * self.depth)
        capacity = 2 * weights.count + self.block // 2
        self.pairs = allocate_dense(self.b, (capacity, self.depth, self.band), (0, 1, 2), INT32)

    def run(self) -> None:
        groups = ceil_div(self.rows.outputs.size, self.lanes)
        self.b.fold(groups, [self.b.constant(0, INDEX)] * 2, self._compute_group)

    def _compute_group(self, group: Dim, *held: Value) -> list[Value]:
        """Computes `lanes` outputs of all rows. `held` says which pairs are at hand."""
        b, rows, lanes, depth = self.b, self.rows, self.lanes, self.depth
        columns, outputs = allocate_dense(b, (depth * lanes, lanes), (0, 1), INT32), rows.outputs

        def compute(n: Dim, *held: Value) -> list[Value]:
            done = group * lanes + n
            # The processor's own prefetcher does not follow so many rows at once.
            below = (self.number + 1) * self.band + done % self.band
            rows.prefetch(below, done // self.band, maximum(outputs.size // self.band, 1))
            first, end = self._fetch(outputs.start + done, *map(b.index, held))
            for channel, pair in enumerate(self._sums(outputs.start + done, b.index(first))):
                column = channel * lanes + n if rows.is_planar else n * depth + channel
                columns.store(b, (column, b.lane(lanes)), pair)
            return [first, end]

        still_held = b.fold(minimum(outputs.size - group * lanes, lanes), held, compute)
        for n in b.each(depth):
            square = replace(columns, offset=n * lanes * lanes)
            results = rows.results_from(self.number * lanes, group, n)
            transpose(b, square, results, lanes, lanes, lanes)
        return still_held

    def _fetch(self, output: Dim, first: Dim, end: Dim) -> list[Value]:
        """`self.pairs` has those from `first` up to `end`. Moves on, if `output` needs more."""
        b, start = self.b, self.weights.first(output)
        needed = start + self.weights.own_count(output)

        def move_on() -> list[Value]:
            def keep(n: Dim) -> list[Value]:
                for channel in range(self.depth):
                    kept = self.pairs.load(b, (start - first + n, channel, b.lane(self.band)))
                    self.pairs.store(b, (n, channel, b.lane(self.band)), kept)
                return []

            def add_block(n: Dim) -> list[Value]:
                pixels = Span.of(self.block, 2 * (new + n * step))
                self.rows.copy(Span.of(self.band, self.number * self.band), pixels, self.bytes)
                self._cut_into_pairs(new + n * step - start)
                return []

            new, step = maximum(start, end), self.block // 2
            b.fold(new - start, [], keep)
            b.fold(blocks := ceil_div(needed - new, step), [], add_block)
            return [b.value(x, INDEX) for x in (start, new + blocks * step)]

        return b.branch(needed > end, move_on, lambda: [b.value(x, INDEX) for x in (first, end)])

    def _cut_into_pairs(self, destination: Dim) -> None:
        b, lanes, depth = self.b, self.lanes, self.depth
        pixels = lanes if depth == 3 else 4 * lanes // depth  # of one vector
        for square in b.each(self.block // pixels):
            for odd in b.each(2):
                run = square * pixels * depth + b.lane(4 * lanes)
                rows = (self.bytes.load(b, (2 * n + odd, run)) for n in range(lanes))
                words = transposed(b, [b.reinterpreted(row, INT32) for row in rows])
                for pair in range(pixels // 2):
                    at = destination + square * (pixels // 2) + pair
                    for channel in range(depth):
                        low = 2 * pair * depth + channel
                        value = self._pair(words, low, low + depth)
                        self.pairs.store(b, (at, channel, odd * lanes + b.lane(lanes)), value)

    def _pair(self, words: Sequence[Value], low: int, high: int) -> Value:
        """The bytes `low` and `high` of each row, from the transposed `words`."""
        b, size = self.b, 4 * self.lanes
        if low % 2 == high % 2:  # Two channels then share the shuffle.
            first, second = (b.reinterpreted(words[byte // 4], INT16) for byte in (low, high))
            halves = low % 4 // 2, size // 2 + high % 4 // 2
            both = b.shuffle(first, second, [n // 2 * 2 + halves[n % 2] for n in range(size // 2)])
            return b.reinterpreted(both >> low % 2 * 8, INT32) & 0x00FF00FF
        first, second = (b.reinterpreted(words[byte // 4], INT8) for byte in (low, high))
        picks = [n // 4 * 4 + (low % 4 if n % 4 < 2 else size + high % 4) for n in range(size)]
        return b.reinterpreted(b.shuffle(first, second, picks), INT32) & 0x00FF00FF

    def _sums(self, output: Dim, first: Dim) -> list[Value]:
        """Each channel of `output`, as a vector of pairs of rows."""
        b, weights, lanes = self.b, self.weights, self.lanes
        start = weights.first(output) - first
        places = [(c, odd * lanes + b.lane(lanes)) for c in range(self.depth) for odd in (0, 1)]
        totals = weighted_sums(
            weights.reduction,
            weights.count,
            [lanes] * len(places),
            lambda n: (self.pairs.load(b, (start + n, *place)) for place in places),
            partial(weights.at, output),
        )
        return [finished_pair(weights.reduction, *two) for two in zip(totals[::2], totals[1::2])]
