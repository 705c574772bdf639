"""The schedule for kernels without an anchor: vectors along the destination's rows."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from xdsl.dialects.linalg.ops import GenericOp

from torchloom.dialects.indexing import reduced_loops
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.lowering.loops.memory import allocate_dense
from torchloom.lowering.loops.reductions import fold_in_lanes, fold_short_run, is_short_run
from torchloom.lowering.loops.tiling import (
    TILE_ELEMENTS,
    Span,
    Tiling,
    round_up,
    split_run,
    sweep,
    tiles,
)
from torchloom.lowering.loops.transpose import transpose
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    all_of,
    index_below,
    maximum,
    product,
    split_multiple,
    surely,
    symbols_of,
    terms,
)

_TRANSPOSED_LINES = 64  # of a tile, along the axis that is computed in vectors
_WIDEST_SHUFFLED_STRIDE = 4


def schedule(s: Scheduling) -> None:
    reductions = [op for op in s.kernel.ops if isinstance(op, GenericOp) and reduced_loops(op)]
    # A reduction along memory fills the lanes itself; any other needs several vectors under way.
    is_scalar = any(map(s.elements.contiguous_loops, reductions))
    lanes, registers = 1 if is_scalar else s.target.lanes(4), 4 if reductions else 1
    groups = merged_axes(s)
    sizes = [product(s.kernel.shape[axis] for axis in group) for group in groups]
    order = range(len(groups))
    run, tail = split_run(sizes, order, order if is_scalar else ())
    if (
        run is not None
        and not tail
        and not reductions
        and (across := _better_axis(s, groups, run)) is not None
    ):
        return _schedule_transposed(s, groups, run, across)
    work: list[Dim] = [1, *(_reduced_size(s, op) for op in reductions)]
    budget = TILE_ELEMENTS // reduce(maximum, work)
    tilings: list[Tiling] = []
    for axis in reversed(order):
        multiple = lanes * registers if axis == run else 1
        wanted = sizes[axis] if axis in tail else maximum(budget, multiple)
        tilings.insert(0, Tiling.of(Span.of(sizes[axis]), wanted, multiple, overlap=axis == run))
        budget //= tilings[0].size

    def write(merged: Shape) -> None:
        s.write(split_index(s, groups, merged))

    def all_tiles(fold: Callable[..., Any]) -> None:
        s.elements.fold_shared = partial(fold, s.b, s.target.lanes(4))
        for box in tiles(s.b, tilings, order):
            sweep(s.b, box, order, write, lanes, registers, order if is_scalar else ())

    # Deciding anew for each result how to go through a short run would cost as much as the run.
    runs = [s.elements.run_length(op) for op in reductions if s.elements.contiguous_loops(op)]
    is_short = all_of(*(is_short_run(length, s.target.lanes(4)) for length in runs))
    s.b.branch(
        is_short is not True and is_short,
        partial(all_tiles, fold_short_run),
        partial(all_tiles, fold_in_lanes),
    )


def _gathers(s: Scheduling, groups: Sequence[Sequence[int]], axis: int) -> int:
    """How many reads would fetch one lane at a time if vectors ran along `axis`."""
    merged = [index_below(product(s.kernel.shape[a] for a in group)) for group in groups]
    count = 0
    for read in s.kernel.stored_reads(split_index(s, groups, merged), s.elements.buffers):
        address = s.elements.buffers[read.tensor].address(read.index)
        stride = split_multiple(address, merged[axis])[0]
        is_near = isinstance(stride, int) and abs(stride) <= _WIDEST_SHUFFLED_STRIDE
        is_looked_up = any(a in s.kernel.lookups_of(address) for a in groups[axis])
        count += is_looked_up or not is_near
    return count


def _better_axis(s: Scheduling, groups: Sequence[Sequence[int]], run: int) -> int | None:
    """An axis along which the sources are adjacent, if they are not along the destination's."""
    sizes = [product(s.kernel.shape[axis] for axis in group) for group in groups]
    long = [axis for axis in range(run) if not surely(sizes[axis] < s.target.lanes(4))]
    if not long or not _gathers(s, groups, run):
        return None
    return next((axis for axis in reversed(long) if not _gathers(s, groups, axis)), None)


def _schedule_transposed(
    s: Scheduling, groups: Sequence[Sequence[int]], run: int, across: int
) -> None:
    """Computes a tile along one axis, transposes it in the cache, and writes it along the other."""
    b, lanes, order = s.b, s.target.lanes(4), range(len(groups))
    wholes = [Span.of(product(s.kernel.shape[axis] for axis in group)) for group in groups]
    tilings = [Tiling.of(whole, 1) for whole in wholes]
    tilings[across] = Tiling.of(wholes[across], _TRANSPOSED_LINES, lanes, overlap=True)
    tilings[run] = Tiling.of(
        wholes[run], TILE_ELEMENTS // 4 // _TRANSPOSED_LINES, lanes, overlap=True
    )
    for box in tiles(b, tilings, order, together=4):
        rows, columns = (round_up(box[axis].size, lanes) for axis in (run, across))
        dtypes = [destination.storage.dtype for destination in s.destinations]
        computed = [allocate_dense(b, (rows, columns), (0, 1), dtype) for dtype in dtypes]
        turned = [allocate_dense(b, (columns, rows), (0, 1), dtype) for dtype in dtypes]

        def within_tile(merged: Shape) -> Shape:
            return merged[run] - box[run].start, merged[across] - box[across].start

        def compute(merged: Shape) -> None:
            for x, result in zip(computed, s.kernel.results):
                x.store(
                    b, within_tile(merged), s.elements.at(result, split_index(s, groups, merged))
                )

        def write(merged: Shape) -> None:
            for x, destination in zip(turned, s.destinations):
                destination.store(
                    b, split_index(s, groups, merged), x.load(b, within_tile(merged)[::-1])
                )

        sweep(b, box, (*(a for a in order if a != across), across), compute, lanes, 4, [run])
        for x, y in zip(computed, turned):
            transpose(b, x, y, rows, columns, lanes)
        sweep(b, box, order, write, lanes, barred=[across])


def _reduced_size(s: Scheduling, op: GenericOp) -> Dim:
    extents = s.kernel.indexing.extents(op)
    return product(extents[loop] for loop in reduced_loops(op))


def split_index(s: Scheduling, groups: Sequence[Sequence[int]], merged: Sequence[Dim]) -> Shape:
    index: dict[int, Dim] = {}
    for group, position in zip(groups, merged):
        index.update(zip(group, unravel(position, [s.kernel.shape[axis] for axis in group])))
    return tuple(index.get(axis, 0) for axis in range(len(s.kernel.shape)))


def merged_axes(s: Scheduling) -> list[list[int]]:
    """The destination's axes, outermost first; the innermost are one where all memory agrees."""
    groups = [[axis] for axis in s.destinations[0].order if s.kernel.shape[axis] != 1]
    while len(groups) > 1 and _is_linear(s, merged := [*groups[:-2], groups[-2] + groups[-1]]):
        groups = merged
    return groups


def _is_linear(s: Scheduling, groups: Sequence[Sequence[int]]) -> bool:
    merged = [index_below(product(s.kernel.shape[axis] for axis in group)) for group in groups]
    index, buffers = split_index(s, groups, merged), s.elements.buffers
    reads = s.kernel.stored_reads(index, buffers)
    addresses = [buffers[read.tensor].address(read.index) for read in reads]
    if not addresses or any(read.is_conditional for read in reads):
        return False
    addresses += [destination.address(index) for destination in s.destinations]
    factors = (
        factor for address in addresses for monomial in terms(address) for factor in monomial
    )
    return all(factor is merged[-1] or merged[-1] not in symbols_of(factor) for factor in factors)
