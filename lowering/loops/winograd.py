"""The schedule for a convolution that has Winograd weights (`dialects/winograd.py`).

It is the dense schedule with another way to the sums: transform the tile's patches, multiply them
with each block of filters, and transform back. The transforms would spread a NaN or an infinity
over a whole patch, so a tile that meets one is done again the plain way.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from torchloom.dialects.loom import ConvolutionOp
from torchloom.dialects.winograd import USUAL_SIZE, transforms
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.convolution import DenseConvolution, Summing, pixels_at_once
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.lowering.loops.memory import Buffer, allocate_dense, load
from torchloom.lowering.loops.tiling import Box, Span, Tiling, round_up
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, minimum

_TRANSFORMED_ELEMENTS = 1 << 16  # of a tile, so that they stay in the second-level cache
_FEWEST_PATCHES, _MOST_PATCHES = 30, 48
_FETCHING_THE_WEIGHTS = 4  # what each tile pays for that, in patches


class WinogradConvolution(DenseConvolution):
    def __init__(self, s: Scheduling, op: ConvolutionOp) -> None:
        super().__init__(s, op)
        assert op.winograd is not None
        self.transformed, self.side = op.winograd, constant(s.kernel.indexing.shape(op.winograd)[1])
        self.unit = self.side - 2
        self.channels = constant(self.weights[-2])

    def pixel_tilings(self, channels: Dim, fixed: Sequence[int] = ()) -> list[Tiling]:
        """The tiles, in whole patches, that waste least on idle registers and on their borders."""
        sizes = (s.size if isinstance(s.size, int) else USUAL_SIZE for s in self.wanted[2:])
        height, width = (math.ceil(size / self.unit) for size in sizes)
        most = _TRANSFORMED_ELEMENTS // (self.side**2 * self.channels)
        most = min(max(most, _FEWEST_PATCHES), _MOST_PATCHES)

        def cost(tile: tuple[int, int]) -> float:
            rows = pixels_at_once(math.prod(tile), self.most_rows)
            heights, widths = (
                [min(n, all_ - at) for at in range(0, all_, n)]
                for n, all_ in zip(tile, (height, width))
            )
            return sum(
                constant(round_up(h * w, rows)) + _FETCHING_THE_WEIGHTS + (h + w) / 16
                for h in heights
                for w in widths
            )

        shapes = [
            (h, w)
            for h in range(1, min(height, most) + 1)
            for w in range(1, min(width, most // h) + 1)
        ]
        tile = min(sorted(shapes, key=math.prod)[-64:], key=cost)
        batch, filters, *spatial = self.wanted
        tilings = []
        for span, size in zip(spatial, (n * self.unit for n in tile)):
            size = min(size, span.size) if isinstance(span.size, int) else size
            tilings.append(Tiling(span, size, ceil_div(span.size, size), overlap=False))
        return [Tiling.of(batch, 1), Tiling.of(filters, filters.size), *tilings]

    def summing(self, x: Buffer, box: Box, group: Dim) -> Summing:
        b, unit, side, channels = self.b, self.unit, self.side, self.channels
        grid = [span.size // unit for span in box[2:]]
        count, most = grid[0] * grid[1], constant(box[2].limit * box[3].limit) // unit**2
        rows = pixels_at_once(most, self.most_rows)
        room = round_up(most, rows)
        # The spare row keeps a patch's many stores from all falling into one set of the cache.
        inputs = allocate_dense(b, (side, side, room + 1, channels), (0, 1, 2, 3), self.dtype)

        def corner(patch: Dim) -> Shape:
            return tuple(span.start + at * unit for span, at in zip(box[2:], unravel(patch, grid)))

        for patch in b.each(count):
            for n in b.each(ceil_div(channels, self.lanes)):
                channel = minimum(n * self.lanes, channels - self.lanes) + b.lane(self.lanes)
                batch, _, top, left = self.source_index((box[0].start, 0, *corner(patch)), (0, 0))
                self._transform(
                    transforms(unit).input,
                    lambda i, j: x.load(b, (batch, channel, top + i, left + j)),
                    lambda i, j, value: inputs.store(b, (i, j, patch, channel), value),
                    self.lanes,
                )

        def sum_blocks(sums: Buffer, blocks: Span) -> None:
            lane = b.lane(self.block)
            for n in b.each(blocks.size):
                products = allocate_dense(
                    b, (side, side, room + 1, self.block), (0, 1, 2, 3), self.dtype
                )
                for position in b.each(side * side):
                    i, j = unravel(position, (side, side))
                    for tile in b.each(ceil_div(count, rows)):
                        patches = [tile * rows + row for row in range(rows)]
                        results = self.multiplied(
                            lambda c: self.s.elements.at(
                                self.transformed, (blocks.start + n, i, j, c, lane)
                            ),
                            lambda c: [inputs.load(b, (i, j, patch, c)) for patch in patches],
                            [self.zeros(self.block)] * rows,
                        )
                        for patch, value in zip(patches, results):
                            products.store(b, (i, j, patch, lane), value)
                for patch in b.each(count):
                    top, left = corner(patch)
                    self._transform(
                        transforms(unit).output,
                        lambda i, j: products.load(b, (i, j, patch, lane)),
                        lambda i, j, v: sums.store(
                            b, (box[0].start, n * self.block + lane, top + i, left + j), v
                        ),
                        self.block,
                    )
            b.branch(
                self._has_specials(sums, box, blocks),
                lambda: DenseConvolution.summing(self, x, box, group)(sums, blocks),
            )

        return sum_blocks

    def _transform(
        self,
        matrix: NDArray[Any],
        read: Callable[[Dim, Dim], Value],
        write: Callable[[Dim, Dim, Value], None],
        lanes: int,
    ) -> None:
        """`matrix @ square @ matrix.T` for a square of vectors."""
        b, lane, (size, side) = self.b, self.b.lane(lanes), matrix.shape
        half = allocate_dense(b, (size, side, lanes), (0, 1, 2), self.dtype)
        for j in b.each(side):
            for i, value in enumerate(self._applied(matrix, [read(k, j) for k in range(side)])):
                half.store(b, (i, j, lane), value)
        for row in b.each(size):
            for j, value in enumerate(
                self._applied(matrix, [half.load(b, (row, k, lane)) for k in range(side)])
            ):
                write(row, j, value)

    def _applied(self, matrix: NDArray[Any], vectors: Sequence[Value]) -> list[Value]:
        results = []
        for row in matrix.tolist():
            terms = [(factor, vector) for factor, vector in zip(row, vectors) if abs(factor) > 1e-9]
            (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
            total = first if factor == 1 else first * factor
            for factor, vector in others:
                total = self.b.multiply_add(vector, factor, total)
            results.append(total)
        return results

    def _has_specials(self, sums: Buffer, box: Box, blocks: Span) -> Value:
        """Whether a sum is not finite. Then their total is not either, or else it overflowed."""
        b, lane = self.b, self.b.lane(self.block)

        def add_pixel(pixel: Dim, total: Value) -> list[Value]:
            def add_block(n: Dim, part: Value) -> list[Value]:
                return [part + load(b, sums.storage, pixel * sums.shape[1] + n * self.block + lane)]

            return [total + b.fold(blocks.size, [self.zeros(self.block)], add_block)[0]]

        [total] = b.fold(box[2].size * box[3].size, [self.zeros(self.block)], add_pixel)
        return b.any_lane((total * 0).is_nan())
