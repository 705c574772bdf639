"""The schedule for a convolution that has Winograd weights (`dialects/winograd.py`).

It is the direct schedule with another way to the sums: transform the tile's patches, multiply them
with each block of filters, and transform back. The transforms would spread a NaN or an infinity
over a whole patch, so a tile that meets one is done again the direct way. Integers are exact.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchloom.dialects.formulas import round_up
from torchloom.dialects.plans import Winograd
from torchloom.dialects.winograd import EXACT_SIDE, POINTS, transforms
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.convolution import MOST_PIXELS
from torchloom.lowering.loops.direct import DirectSchedule, Summing
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer, allocate_dense, load
from torchloom.lowering.loops.products import Panel, Rows, StoredSums, multiply
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.lowering.loops.tiling import Box, Span
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, minimum


class WinogradSchedule(DirectSchedule[Winograd]):
    """A patch is the inputs, as many as `sides` says, of a rectangle of `units` outputs."""

    def __init__(self, kernel: Kernel, plan: Winograd) -> None:
        super().__init__(kernel, plan)
        self.require(self.op.winograd is not None, "weights that loom-winograd has transformed")
        self.sides = tuple(map(constant, kernel.indexing.shape(self.op.winograd)[1:3]))
        pairs = list(zip(self.sides, self.op.windows, strict=True))
        self.require(
            all(side in POINTS and side >= axis.taps for side, axis in pairs),
            f"patches whose sides are among {list(POINTS)}, and hold a window",
        )
        self.transforms = [transforms(side, axis.taps) for side, axis in pairs]
        self.units = {axis.dim: side - axis.taps + 1 for side, axis in pairs}
        self.require(
            self.dtype.is_float or set(self.sides) <= {1, EXACT_SIDE},
            f"patches whose sides are 1 or {EXACT_SIDE} for integers",
        )
        self.channels = constant(self.weights[-2]) * self.op.depth
        self.input_lanes = plan.lanes * self.op.depth
        self.require_among("patches", plan.patches, range(1, MOST_PIXELS + 1))
        self.require(self.channels >= self.input_lanes, "at least as many channels as lanes")
        self.require(plan.stores_sums, "stores_sums, as the sums are transformed in a buffer")
        self.require_single(0, "as patches are of one image")
        are_numbers = all(isinstance(tiling.size, int) for tiling in self.tilings[2:])
        self.require(are_numbers, "numbers for a tile's height and width")

    def summing(self, body: KernelBody, x: Buffer, box: Box, group: Dim) -> Summing:
        b, sides, units, channels = body.b, self.sides, self.units, self.channels
        grid = [box[dim].size // unit for dim, unit in units.items()]
        count, positions = grid[0] * grid[1], math.prod(sides)
        most = constant(box[2].limit * box[3].limit) // math.prod(units.values())
        # The spare row keeps a patch's many stores from all falling into one set of the cache.
        capacity = round_up(most, self.plan.patches) + 1
        inputs = allocate_dense(b, (*sides, capacity, channels), (0, 1, 2, 3), self.staged)
        lanes = self.input_lanes

        def corner(patch: Dim) -> Shape:
            return tuple(box[d].start + at * units[d] for d, at in zip(units, unravel(patch, grid)))

        for patch in b.each(count):
            for n in b.each(ceil_div(channels, lanes)):
                channel = minimum(n * lanes, channels - lanes) + b.lane(lanes)
                batch, _, top, left = self.source_index((box[0].start, 0, *corner(patch)), (0, 0))
                self._transform(
                    b,
                    [transform.input for transform in self.transforms],
                    lambda i, j: x.load(b, (batch, channel, top + i, left + j)),
                    lambda i, j, value: inputs.store(b, (i, j, patch, channel), value),
                    lanes,
                    self.staged,
                )

        def multiply_block(products: Buffer, block: Dim, width: int) -> None:
            panels = (self.weights[2], *sides)
            for position in b.each(positions):
                at = unravel(position, sides)
                following = (block * positions + position + 1) % (panels[0] * positions)
                rows = Rows(
                    count,
                    most,
                    self.plan.patches,
                    inputs.storage,
                    lambda patch: inputs.address((*at, patch, 0)),
                    StoredSums(b, products.storage, lambda n: products.address((*at, n, 0))),
                )
                panel = Panel(self.op.winograd, (block, *at), unravel(following, panels))
                multiply(body, self.plan, rows, panel, width)

        def sum_blocks(sums: Buffer, blocks: Span) -> None:
            for n in b.each(blocks.size):
                block, shape = blocks.start + n, (*sides, capacity, self.block)
                products = allocate_dense(b, shape, (0, 1, 2, 3), self.dtype)
                self.with_width(b, block, lambda width: multiply_block(products, block, width))
                for patch in b.each(count):
                    top, left = corner(patch)
                    for vector in b.each(self._vectors_in(Span.of(1, block))):
                        own = vector * self.vector + b.lane(self.vector)
                        self._transform(
                            b,
                            [transform.output for transform in self.transforms],
                            lambda i, j: products.load(b, (i, j, patch, own)),
                            lambda i, j, v: sums.store(
                                b,
                                (box[0].start, n * self.block + own, top + i, left + j),
                                self._unscaled(v),
                            ),
                            self.vector,
                            self.dtype,
                        )
            b.branch(
                self.dtype.is_float and self._has_non_finite(b, sums, box, blocks),
                lambda: DirectSchedule.summing(self, body, x, box, group)(sums, blocks),
            )

        return sum_blocks

    def _unscaled(self, sums: Value) -> Value:
        """Integer weights were doubled along each axis that is transformed."""
        return sums if self.dtype.is_float else sums >> self.sides.count(EXACT_SIDE)

    def _vectors_in(self, blocks: Span) -> Dim:
        """How many vectors the filters of `blocks` fill."""
        whole = blocks.size * (self.block // self.vector)
        if ceil_div(self.filters, self.vector) * self.vector % self.block == 0:
            return whole
        return minimum(whole, ceil_div(self.filters - blocks.start * self.block, self.vector))

    def _transform(
        self,
        b: Builder,
        matrices: Sequence[NDArray[Any]],
        read: Callable[[Dim, Dim], Value],
        write: Callable[[Dim, Dim, Value], None],
        lanes: int,
        dtype: DType,
    ) -> None:
        """`down @ patch @ across.T` for a patch of vectors."""
        lane, (down, across) = b.lane(lanes), matrices
        height, width = len(down), across.shape[1]
        half = allocate_dense(b, (height, width, lanes), (0, 1, 2), dtype)
        for j in b.each(width):
            for i, value in enumerate(_applied(down, [read(k, j) for k in range(down.shape[1])])):
                half.store(b, (i, j, lane), value)
        for row in b.each(height):
            vectors = [half.load(b, (row, k, lane)) for k in range(width)]
            for j, value in enumerate(_applied(across, vectors)):
                write(row, j, value)

    def _has_non_finite(self, b: Builder, sums: Buffer, box: Box, blocks: Span) -> Value:
        """Whether the total of all sums is not finite. It may merely have overflowed."""
        lane, zeros = b.lane(self.vector), [self.zeros(b, self.vector)]

        def add_pixel(pixel: Dim, total: Value) -> list[Value]:
            def add_vector(n: Dim, part: Value) -> list[Value]:
                return [
                    part + load(b, sums.storage, pixel * sums.shape[1] + n * self.vector + lane)
                ]

            return [total + b.fold(self._vectors_in(blocks), zeros, add_vector)[0]]

        [total] = b.fold(box[2].size * box[3].size, zeros, add_pixel)
        return b.any_lane((total * 0).is_nan())


def _applied(matrix: NDArray[Any], vectors: Sequence[Value]) -> list[Value]:
    """`matrix @ vectors`. Opposite points give rows, or columns, that differ only in signs."""
    matrix, vectors = matrix.round(12), list(vectors)
    for k in _twins(matrix.T):
        first, second = matrix[:, k].copy(), matrix[:, k + 1].copy()
        matrix[:, k], matrix[:, k + 1] = (first + second) / 2, (first - second) / 2
        vectors[k : k + 2] = vectors[k] + vectors[k + 1], vectors[k] - vectors[k + 1]
    results: dict[int, Value] = {}
    for k in _twins(matrix):
        even = _combined((matrix[k] + matrix[k + 1]) / 2, vectors)
        odd = _combined((matrix[k] - matrix[k + 1]) / 2, vectors)
        results |= {k: even + odd, k + 1: even - odd}
    return [results[k] if k in results else _combined(row, vectors) for k, row in enumerate(matrix)]


def _twins(matrix: NDArray[Any]) -> list[int]:
    """The rows of odd number that have the magnitudes of the next row, and some of its signs."""
    pairs = ((k, *matrix[k : k + 2]) for k in range(1, len(matrix) - 1, 2))
    return [
        k for k, a, b in pairs if np.allclose(abs(a), abs(b)) and np.any(a + b) and np.any(a - b)
    ]


def _combined(factors: NDArray[Any], vectors: Sequence[Value]) -> Value:
    """Their dot product, without the products by 0 and by 1."""
    terms = [(factor, x) for factor, x in zip(factors.tolist(), vectors) if abs(factor) > 1e-9]
    (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, vector in others:
        total = vector.builder.multiply_add(vector, factor, total)
    return total
