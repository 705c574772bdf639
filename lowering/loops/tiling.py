"""Loop nests over boxes: tiles for the threads, and vectors within a tile."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer, allocate, store
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Order, Shape, replaced, strides_of, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    clamp,
    constant,
    minimum,
    product,
    surely,
    terms,
    total,
)

# A tile of this many elements stays in the cache, and takes longer than waking a thread does.
TILE_ELEMENTS = 16384
# Up to this many trailing elements, such as a pixel's channels, ride along in every vector.
LONGEST_TAIL = 4
_NARROWEST = 4  # Shorter rows of a dynamic size go one element at a time.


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


Box = Sequence[Span]
Strips = Callable[[], Iterator[tuple[Dim, Dim]]]
"""Loops over a row. Yields where each vector starts, and each lane's element from there."""


def round_up(x: Dim, multiple: int) -> Dim:
    return ceil_div(x, multiple) * multiple


def _common_factor(*values: Dim) -> int:
    return math.gcd(*(c for value in values for c in terms(value).values())) or 1


def _overlapping(n: Dim, size: Dim, extent: Dim) -> Dim:
    """Where piece `n` starts if the last one steps back to fit. What divides both stays visible."""
    unit = _common_factor(size, extent)
    return unit * minimum(n * (size // unit), (extent - size) // unit)


@dataclass(frozen=True)
class Tiling:
    """One axis, cut into `count` tiles. With `overlap` all are full; else the last is short."""

    whole: Span
    size: Dim
    count: Dim
    overlap: bool

    @classmethod
    def of(cls, whole: Span, wanted: Dim, multiple: int = 1, overlap: bool = False) -> "Tiling":
        if surely(whole.size <= wanted):
            return cls(whole, whole.size, 1, overlap)
        unit = _common_factor(multiple, whole.size)
        even = ceil_div(whole.size, ceil_div(whole.size, clamp(wanted, 1, whole.size)))
        size = unit * minimum(round_up(even, multiple) // unit, whole.size // unit)
        return cls(whole, size, ceil_div(whole.size, size), overlap)

    def tile(self, n: Dim) -> Span:
        if self.overlap or self.count == 1:
            return Span.of(
                self.size, self.whole.start + _overlapping(n, self.size, self.whole.size)
            )
        size = minimum(self.size, self.whole.size - n * self.size)
        return Span(self.whole.start + n * self.size, size, self.size)


def tiles(
    b: Builder, tilings: Sequence[Tiling], order: Sequence[int], together: Dim = 1
) -> Iterator[list[Span]]:
    """The threaded loop over all tiles, with the axes in `order` from slowest to fastest.

    Small tiles go to a thread several `together`, so that little work stays on one thread.
    """
    counts = [tilings[axis].count for axis in order]
    for task in b.each(ceil_div(product(counts), together), threaded=True):
        for n in b.each(minimum(together, product(counts) - task * together)):
            numbers = dict(zip(order, unravel(task * together + n, counts)))
            yield [tiling.tile(numbers.get(axis, 0)) for axis, tiling in enumerate(tilings)]


def each_index(b: Builder, box: Box) -> Iterator[Shape]:
    sizes = [span.size for span in box]
    for n in b.each(product(sizes)):
        yield tuple(span.start + i for span, i in zip(box, unravel(n, sizes)))


def scratch(b: Builder, box: Box, order: Order, dtype: DType, lanes: int) -> Buffer:
    """Room for any tile's `box`, in whole vectors. It takes the indices that lie in this one."""
    limits = tuple(span.limit for span in box)
    strides, size = strides_of(limits, order), round_up(product(limits), lanes)
    offset = -total(span.start * stride for span, stride in zip(box, strides))
    return Buffer(allocate(b, [size], dtype), (size,), strides, order, offset)


def clear(b: Builder, buffer: Buffer, value: Value, lanes: int) -> None:
    for n in b.each(product(buffer.shape) // lanes):
        store(b, buffer.storage, n * lanes + b.lane(lanes), value)


def split_run(
    sizes: Sequence[Dim],
    order: Sequence[int],
    barred: Collection[int] = (),
    long: Collection[int] = (),
) -> tuple[int | None, list[int]]:
    """The axis that vectors run along, and the short ones within it; none of `long` is short."""
    axes = [axis for axis in order if (sizes[axis] != 1 or axis in long) and axis not in barred]
    tail: list[int] = []
    while len(axes) > 1 and axes[-1] not in long:
        is_adjacent = not any(axis in barred for axis in order[order.index(axes[-2]) :])
        depth = product(sizes[axis] for axis in (axes[-1], *tail))
        if not (is_adjacent and isinstance(depth, int) and depth <= LONGEST_TAIL):
            break
        tail.insert(0, axes.pop())
    return (axes[-1] if axes else None), tail


def sweep(
    b: Builder,
    box: Box,
    order: Sequence[int],
    body: Callable[[Shape], None],
    lanes: int,
    registers: int = 1,
    barred: Collection[int] = (),
) -> None:
    """Runs `body` on vectors of indices that cover `box`, some twice, and never leave it.

    A vector fills up to `registers` of `lanes` each. It runs along no axis that is `barred`.
    """
    sizes = [span.size for span in box]
    run, tail = split_run(sizes, order, barred)
    tail_sizes = [sizes[axis] for axis in tail]
    depth = constant(product(tail_sizes))

    def strip(index: Shape, start: Dim, element: Dim) -> None:
        assert run is not None
        positions = (start + element // depth, *unravel(element % depth, tail_sizes))
        for axis, at in zip((run, *tail), positions):
            index = replaced(index, axis, box[axis].start + at)
        body(index)

    def nest(index: Shape, axes: Sequence[int], row: Callable[[Shape], None]) -> None:
        if not axes:
            return row(index)
        for i in b.each(sizes[axes[0]]):
            nest(replaced(index, axes[0], box[axes[0]].start + i), axes[1:], row)

    def each_row(row: Callable[[Shape], None]) -> None:
        nest(tuple(span.start for span in box), [a for a in order if a not in (run, *tail)], row)

    def cover(strips: Strips) -> None:
        def row(index: Shape) -> None:
            for start, element in strips():
                strip(index, start, element)

        each_row(row)

    if run is None:
        each_row(body)
    elif 0 not in sizes:
        _choose_strips(b, sizes[run], depth, lanes, lanes * max(registers // depth, 1), cover)


def _two_halves(b: Builder, half: int, count: Dim) -> Dim:
    """Lanes that take every value below `count`, which is from `half` to twice that.

    LLVM keeps only vectors of 2**n lanes in registers, so the halves overlap instead.
    """
    lane = b.lane(2 * half)
    return lane % half + lane // half * (count - half)


def _choose_strips(
    b: Builder, size: Dim, depth: int, lanes: int, widest: int, cover: Callable[[Strips], None]
) -> None:
    """Covers rows of `size`. The last strip steps back over the others, and needs no mask."""

    def vector(length: int) -> Dim:
        half = 1 << (length * depth).bit_length() - 1
        return b.lane(half) if half == length * depth else _two_halves(b, half, length * depth)

    def strips(width: int, count: Dim, first: Dim = 0) -> Iterator[tuple[Dim, Dim]]:
        for n in b.each(count):
            yield _overlapping(first + n, width, size), vector(width)

    def narrow(width: int, done: Dim = 0) -> Iterator[tuple[Dim, Dim]]:
        return strips(width, ceil_div(size - done, width), done // width)

    def long() -> Iterator[tuple[Dim, Dim]]:
        if widest == lanes and not (isinstance(size, int) and size <= lanes):
            yield from narrow(lanes)
        elif not isinstance(size, int):
            # One more wide strip costs less than narrow ones for over half of it.
            count = (size + widest // 2 - 1) // widest
            yield from strips(widest, count)
            yield from narrow(lanes, count * widest)
        else:
            for n in b.each(size // widest):
                yield n * widest, vector(widest)
            if rest := min(constant(round_up(size % widest, lanes)), size):
                yield size - rest, vector(rest)

    def short(half: int) -> None:
        """Rows of less than twice `half`."""
        if half < _NARROWEST:
            return cover(lambda: narrow(1))

        def whole() -> Iterator[tuple[Dim, Dim]]:
            yield from [(0, _two_halves(b, half, size))] if depth == 1 else narrow(half)

        b.branch(size >= half, lambda: cover(whole), lambda: short(half // 2))

    b.branch(
        isinstance(size, int) or size >= widest, lambda: cover(long), lambda: short(widest // 2)
    )
