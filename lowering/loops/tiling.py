"""Cuts a box of indices into tiles, which threads share out."""

import math
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchloom.base.errors import CompileError
from torchloom.dialects.formulas import Formula, Operand, evaluate, round_up
from torchloom.dialects.plans import Even, TileSize
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer, allocate, store
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Order, Shape, strides_of, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    clamp,
    minimum,
    product,
    surely,
    terms,
    total,
)


class Span(NamedTuple):
    """`size` indices from `start`. No tile's size exceeds `limit`, which all tiles share."""

    start: Dim
    size: Dim
    limit: Dim

    @classmethod
    def of(cls, size: Dim, start: Dim = 0) -> "Span":
        return cls(start, size, size)

    @property
    def last(self) -> Dim:
        return self.start + self.size - 1

    def rounded_up(self, multiple: int) -> "Span":
        return Span(self.start, round_up(self.size, multiple), round_up(self.limit, multiple))


Box = Sequence[Span]


def common_factor(*values: Dim) -> int:
    return math.gcd(*(c for value in values for c in terms(value).values())) or 1


def overlapping_start(n: Dim, size: Dim, extent: Dim) -> Dim:
    """Where piece `n` starts, if the last one steps back to fit."""
    # With the common factor outside, later divisions by it cancel.
    unit = common_factor(size, extent)
    return unit * minimum(n * (size // unit), (extent - size) // unit)


@dataclass(frozen=True)
class Tiling:
    """One axis, cut into `count` tiles. With `overlap` all are full; else the last is short."""

    whole: Span
    size: Dim
    count: Dim
    overlap: bool

    @classmethod
    def exact(cls, whole: Span, size: int, overlap: bool = False) -> "Tiling":
        if surely(whole.size <= size):
            return cls(whole, whole.size, 1, overlap)
        fitting = minimum(size, whole.size) if overlap and size > 1 else size
        return cls(whole, fitting, ceil_div(whole.size, fitting), overlap)

    @classmethod
    def even(cls, whole: Span, wanted: Dim, multiple: int, overlap: bool) -> "Tiling":
        if surely(whole.size <= wanted):
            return cls(whole, whole.size, 1, overlap)
        if surely(wanted <= 1) and multiple == 1:
            return cls.exact(whole, 1, overlap)
        unit = common_factor(multiple, whole.size)
        even = ceil_div(whole.size, ceil_div(whole.size, clamp(wanted, 1, whole.size)))
        size = unit * minimum(round_up(even, multiple) // unit, whole.size // unit)
        return cls(whole, size, ceil_div(whole.size, size), overlap)

    def tile(self, n: Dim) -> Span:
        if self.overlap or self.count == 1:
            return Span.of(
                self.size, self.whole.start + overlapping_start(n, self.size, self.whole.size)
            )
        size = minimum(self.size, self.whole.size - n * self.size)
        return Span(self.whole.start + n * self.size, size, self.size)


class Tiler:
    """Cuts a box into tiles: as a plan says, or while a plan is being made.

    In formulas, `size2` is the box's size along axis 2, and `tile2` is a tile's. The last tile
    along an `overlapping` axis steps back over the one before it, so that its vectors are full.
    """

    def __init__(self, spans: Box, overlapping: Container[int | None] = (), **sizes: Dim) -> None:
        self.spans, self._overlapping = spans, overlapping
        self.sizes = {f"size{axis}": span.size for axis, span in enumerate(spans)} | sizes
        self._chosen: dict[int, TileSize] = {}

    def follow(self, tile: Sequence[TileSize]) -> list[Tiling]:
        tilings: dict[int, Tiling] = {}
        while pending := [axis for axis in range(len(tile)) if axis not in tilings]:
            # A formula may use the tile sizes of other axes, so those come first.
            axis = next((n for n in pending if _names_in(tile[n]) <= self.sizes.keys()), pending[0])
            tilings[axis] = self._cut(axis, tile[axis])
        return [tilings[axis] for axis in range(len(tile))]

    def _cut(self, axis: int, size: TileSize) -> Tiling:
        span, overlap = self.spans[axis], axis in self._overlapping
        even = size if isinstance(size, Even) else Even(size)
        if size == 0 or even.multiple == 0:
            raise CompileError(f"the plan needs a tile size and a multiple above 0 for axis {axis}")
        if isinstance(size, int):
            tiling = Tiling.exact(span, size, overlap)
        else:
            tiling = Tiling.even(span, evaluate(even.size, self.sizes), even.multiple, overlap)
        self.sizes[f"tile{axis}"] = tiling.size
        return tiling

    def formula(self, size: Dim) -> Formula:
        """For one of the named sizes."""
        name = next((name for name, value in self.sizes.items() if value is size), "")
        assert name or isinstance(size, int)
        return Formula.named(name, size)

    def size(self, axis: int) -> Formula:
        return Formula.named(f"size{axis}", self.spans[axis].size)

    def choose(self, axis: int, wanted: Operand, multiple: int = 1) -> Formula:
        """Cuts `axis` into even tiles of about the `wanted` size, and gives the size of those."""
        text, whole = Formula.of(wanted).written, self.size(axis)
        size = self._cut(axis, Even(text, multiple)).size
        if isinstance(size, int) or size is whole.value:
            self._chosen[axis] = size if isinstance(size, int) else whole.written
        else:
            is_plain = multiple == 1 and isinstance(text, str)
            self._chosen[axis] = text if is_plain else Even(text, multiple)
        return Formula.named(f"tile{axis}", size)

    def choose_exactly(self, axis: int, size: int) -> Formula:
        cut = self._cut(axis, size).size
        self._chosen[axis] = cut if isinstance(cut, int) else size
        return Formula.named(f"tile{axis}", cut)

    @property
    def tile(self) -> tuple[TileSize, ...]:
        """The choices, for a plan. An axis without one is not cut."""
        return tuple(self._chosen.get(n, self.size(n).written) for n in range(len(self.spans)))


def _names_in(size: TileSize) -> set[str]:
    return set(re.findall(r"tile\d+", str(size)))


def tiles(
    b: Builder, tilings: Sequence[Tiling], order: Sequence[int], per_task: Dim
) -> Iterator[list[Span]]:
    """The threaded loop over all tiles, with the axes in `order` from slowest to fastest.

    A thread takes `per_task` tiles at a time, so that little work stays on one thread.
    """
    counts = [tilings[axis].count for axis in order]
    for task in b.each(ceil_div(product(counts), per_task), threaded=True):
        for n in b.each(minimum(per_task, product(counts) - task * per_task)):
            numbers = dict(zip(order, unravel(task * per_task + n, counts)))
            yield [tiling.tile(numbers.get(axis, 0)) for axis, tiling in enumerate(tilings)]


def each_index(b: Builder, box: Box) -> Iterator[Shape]:
    sizes = [span.size for span in box]
    for n in b.each(product(sizes)):
        yield tuple(span.start + i for span, i in zip(box, unravel(n, sizes)))


def scratch(b: Builder, box: Box, order: Order, dtype: DType, lanes: int) -> Buffer:
    """A buffer that is large enough for any tile's `box`, and is indexed as this one is."""
    limits = tuple(span.limit for span in box)
    strides, size = strides_of(limits, order), round_up(product(limits), lanes)
    offset = -total(span.start * stride for span, stride in zip(box, strides))
    return Buffer((size,), strides, order, offset, allocate(b, [size], dtype))


def clear(b: Builder, buffer: Buffer, value: Value, lanes: int) -> None:
    for n in b.each(product(buffer.shape) // lanes):
        store(b, buffer.storage, n * lanes + b.lane(lanes), value)
