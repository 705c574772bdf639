"""The schedule for a convolution that has Winograd weights (`dialects/winograd.py`).

It is the direct schedule with another way to the sums: transform the tile's patches, multiply them
with each block of filters, and transform back. The transforms would spread a NaN or an infinity
over a whole patch, so a tile that meets one is done again the direct way.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from torchloom.dialects.formulas import round_up
from torchloom.dialects.plans import Winograd
from torchloom.dialects.winograd import transforms
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.convolution import MOST_PIXELS
from torchloom.lowering.loops.direct import DirectSchedule, Summing
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer, allocate_dense, load
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.lowering.loops.tiling import Box, Span
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, minimum


class WinogradSchedule(DirectSchedule[Winograd]):
    """A patch is the `side` x `side` inputs of a square of `unit` x `unit` outputs."""

    def __init__(self, kernel: Kernel, plan: Winograd) -> None:
        super().__init__(kernel, plan)
        self.require(self.op.winograd is not None, "weights that loom-winograd has transformed")
        self.side = constant(kernel.indexing.shape(self.op.winograd)[1])
        self.unit, self.channels = self.side - 2, constant(self.weights[-2])
        self.require_among("patches", plan.patches, range(1, MOST_PIXELS + 1))
        self.require(self.channels >= plan.lanes, "at least as many channels as lanes")
        self.require_single(0, "as patches are of one image")
        are_numbers = all(isinstance(tiling.size, int) for tiling in self.tilings[2:])
        self.require(are_numbers, "numbers for a tile's height and width")

    def summing(self, body: KernelBody, x: Buffer, box: Box, group: Dim) -> Summing:
        b, unit, side, channels = body.b, self.unit, self.side, self.channels
        grid = [span.size // unit for span in box[2:]]
        count, most = grid[0] * grid[1], constant(box[2].limit * box[3].limit) // unit**2
        at_once = self.plan.patches
        capacity = round_up(most, at_once)
        # The spare row keeps a patch's many stores from all falling into one set of the cache.
        inputs = allocate_dense(b, (side, side, capacity + 1, channels), (0, 1, 2, 3), self.dtype)

        def corner(patch: Dim) -> Shape:
            return tuple(span.start + at * unit for span, at in zip(box[2:], unravel(patch, grid)))

        for patch in b.each(count):
            for n in b.each(ceil_div(channels, self.lanes)):
                channel = minimum(n * self.lanes, channels - self.lanes) + b.lane(self.lanes)
                batch, _, top, left = self.source_index((box[0].start, 0, *corner(patch)), (0, 0))
                self._transform(
                    b,
                    transforms(unit).input,
                    lambda i, j: x.load(b, (batch, channel, top + i, left + j)),
                    lambda i, j, value: inputs.store(b, (i, j, patch, channel), value),
                    self.lanes,
                )

        def sum_blocks(sums: Buffer, blocks: Span) -> None:
            lane = b.lane(self.block)
            for n in b.each(blocks.size):
                products = allocate_dense(
                    b, (side, side, capacity + 1, self.block), (0, 1, 2, 3), self.dtype
                )
                for position in b.each(side * side):
                    i, j = unravel(position, (side, side))
                    for step in b.each(ceil_div(count, at_once)):
                        patches = [step * at_once + k for k in range(at_once)]
                        results = self.multiplied(
                            b,
                            lambda c: body.elements.at(
                                self.op.winograd, (blocks.start + n, i, j, c, lane)
                            ),
                            lambda c: [inputs.load(b, (i, j, patch, c)) for patch in patches],
                            [self.zeros(b, self.block)] * at_once,
                        )
                        for patch, value in zip(patches, results):
                            products.store(b, (i, j, patch, lane), value)
                for patch in b.each(count):
                    top, left = corner(patch)
                    self._transform(
                        b,
                        transforms(unit).output,
                        lambda i, j: products.load(b, (i, j, patch, lane)),
                        lambda i, j, v: sums.store(
                            b, (box[0].start, n * self.block + lane, top + i, left + j), v
                        ),
                        self.block,
                    )
            b.branch(
                self._has_non_finite(b, sums, box, blocks),
                lambda: DirectSchedule.summing(self, body, x, box, group)(sums, blocks),
            )

        return sum_blocks

    def _transform(
        self,
        b: Builder,
        matrix: NDArray[Any],
        read: Callable[[Dim, Dim], Value],
        write: Callable[[Dim, Dim, Value], None],
        lanes: int,
    ) -> None:
        """`matrix @ square @ matrix.T` for a square of vectors."""
        lane, (size, side) = b.lane(lanes), matrix.shape
        half = allocate_dense(b, (size, side, lanes), (0, 1, 2), self.dtype)
        for j in b.each(side):
            for i, value in enumerate(_applied(matrix, [read(k, j) for k in range(side)])):
                half.store(b, (i, j, lane), value)
        for row in b.each(size):
            for j, value in enumerate(
                _applied(matrix, [half.load(b, (row, k, lane)) for k in range(side)])
            ):
                write(row, j, value)

    def _has_non_finite(self, b: Builder, sums: Buffer, box: Box, blocks: Span) -> Value:
        """Whether the total of all sums is not finite. It may merely have overflowed."""
        lane = b.lane(self.block)

        def add_pixel(pixel: Dim, total: Value) -> list[Value]:
            def add_block(n: Dim, part: Value) -> list[Value]:
                return [part + load(b, sums.storage, pixel * sums.shape[1] + n * self.block + lane)]

            return [total + b.fold(blocks.size, [self.zeros(b, self.block)], add_block)[0]]

        [total] = b.fold(box[2].size * box[3].size, [self.zeros(b, self.block)], add_pixel)
        return b.any_lane((total * 0).is_nan())


def _applied(matrix: NDArray[Any], vectors: Sequence[Value]) -> list[Value]:
    """`matrix @ vectors`, without the products by 0 and by 1."""
    results = []
    for row in matrix.tolist():
        terms = [(factor, vector) for factor, vector in zip(row, vectors) if abs(factor) > 1e-9]
        (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = first if factor == 1 else first * factor
        for factor, vector in others:
            total = vector.builder.multiply_add(vector, factor, total)
        results.append(total)
    return results
