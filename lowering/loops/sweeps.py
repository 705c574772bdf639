"""Covers a box of indices with vectors."""

from collections.abc import Callable, Collection, Iterator, Sequence

from torchloom.dialects.builtin_types import INDEX
from torchloom.dialects.formulas import round_up
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.loops.tiling import Box, common_factor, overlapping_start
from torchloom.shape_lib.indices import Shape, replaced, unravel
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, product

# Up to this many innermost elements, such as a pixel's channels, are all in every vector.
_MOST_INTERLEAVED = 4
_NARROWEST = 4  # lanes. A shorter row of a dynamic size goes one element at a time.

Strips = Callable[[], Iterator[tuple[Dim, Dim]]]
"""Loops over a row. Yields where each vector starts, and each lane's element from there."""


def vector_axes(
    sizes: Sequence[Dim],
    order: Sequence[int],
    excluded: Collection[int] = (),
    long: Collection[int] = (),
) -> tuple[int | None, list[int]]:
    """The axis that vectors run along, and the short axes that are interleaved with it.

    No axis in `long` is taken to be short, whatever its size.
    """
    axes = [axis for axis in order if (sizes[axis] != 1 or axis in long) and axis not in excluded]
    interleaved: list[int] = []
    while len(axes) > 1 and axes[-1] not in long:
        is_adjacent = not any(axis in excluded for axis in order[order.index(axes[-2]) :])
        depth = product(sizes[axis] for axis in (axes[-1], *interleaved))
        if not (is_adjacent and isinstance(depth, int) and depth <= _MOST_INTERLEAVED):
            break
        interleaved.insert(0, axes.pop())
    return (axes[-1] if axes else None), interleaved


def sweep(
    b: Builder,
    box: Box,
    order: Sequence[int],
    body: Callable[[Shape], None],
    lanes: int,
    registers: int = 1,
    excluded: Collection[int] = (),
    merges: bool = False,
) -> None:
    """Runs `body` on vectors of indices that cover `box`, some twice, and never leave it.

    A vector fills up to `registers` of `lanes` each. It runs along no axis that is `excluded`.
    It holds whole pixels of interleaved channels, unless it `merges` the two into one axis.
    """
    sizes = [span.size for span in box]
    run, interleaved = vector_axes(sizes, order, excluded)
    interleaved_sizes = [sizes[axis] for axis in interleaved]
    depth = constant(product(interleaved_sizes))

    def strip(index: Shape, start: Dim, element: Dim) -> None:
        assert run is not None
        start, element = (0, start + element) if merges else (start, element)
        positions = (start + element // depth, *unravel(element % depth, interleaved_sizes))
        for axis, at in zip((run, *interleaved), positions):
            index = replaced(index, axis, box[axis].start + at)
        body(index)

    def nest(index: Shape, axes: Sequence[int], row: Callable[[Shape], None]) -> None:
        if not axes:
            return row(index)
        for i in b.each(sizes[axes[0]]):
            nest(replaced(index, axes[0], box[axes[0]].start + i), axes[1:], row)

    def each_row(row: Callable[[Shape], None]) -> None:
        nest(
            tuple(span.start for span in box),
            [a for a in order if a not in (run, *interleaved)],
            row,
        )

    def cover(strips: Strips) -> None:
        def row(index: Shape) -> None:
            for start, element in strips():
                strip(index, start, element)

        each_row(row)

    if run is None:
        each_row(body)
    elif merges and 0 not in sizes:
        _choose_strips(b, sizes[run] * depth, 1, lanes, lanes * registers, cover)
    elif 0 not in sizes:
        _choose_strips(b, sizes[run], depth, lanes, lanes * max(registers // depth, 1), cover)


def _two_halves(b: Builder, half: int, count: Dim) -> Dim:
    """The indices below `count`, in `2 * half` lanes. `count` is from `half` to twice that.

    LLVM keeps only vectors of 2**n lanes in registers, so the two halves overlap.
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
            start = overlapping_start(first + n, width, size)
            if not isinstance(size, int) and common_factor(width, size) == 1:
                # The algebra cannot tell that the strip is inside, which settles tests of borders.
                start = b.index(b.value(start, INDEX), 0, size - width)
            yield start, vector(width)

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
            rest = constant(round_up(size % widest, lanes))
            if rest == 3 * lanes:  # As one vector this would take four registers.
                yield size // widest * widest, vector(2 * lanes)
                rest = lanes
            if rest := min(rest, size):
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
