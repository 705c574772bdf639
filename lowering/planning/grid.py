"""Plans for a GPU: how results are shared out among threads."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torchloom.base.errors import CompileError
from torchloom.dialects.loom import ScatterOp, SeparableOp
from torchloom.dialects.plans import Grid, Loops, Plan, Staged
from torchloom.lowering.builder.taps import filtered_axes
from torchloom.lowering.loops.grid import WARP
from torchloom.lowering.loops.grid_bytes import ByteRows
from torchloom.lowering.loops.grid_taps import slides
from torchloom.lowering.loops.grid_teams import shared_reductions
from torchloom.lowering.loops.grid_tiles import StagedSchedule
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.planning.costs import GpuCosts
from torchloom.lowering.planning.grid_accesses import is_broadcast, result_lanes, steps_of, usual
from torchloom.lowering.planning.grid_teams import plan_teams
from torchloom.lowering.planning.pointwise import merged_loops, separate_loops
from torchloom.shape_lib.symbolic import product, surely, symbols_of


def plan_grid(kernel: Kernel, costs: GpuCosts) -> list[Plan]:
    loops = separate_loops(kernel) if kernel.anchor else merged_loops(kernel)
    if not kernel.anchor and (reductions := shared_reductions(kernel)):
        return plan_teams(kernel, reductions, costs)
    is_small = surely(product(kernel.shape) < costs.enough_threads)
    if isinstance(kernel.anchor, ScatterOp) or kernel.reductions or is_small:
        return [Grid(loops=loops, threads=costs.block_threads)]
    return [
        _plan_byte_rows(kernel, loops, costs)
        or _plan_vectors(kernel, loops, costs)
        or _plan_staged(kernel, costs)
        or _plan_several(kernel, loops, costs)
    ]


def _plan_byte_rows(kernel: Kernel, loops: Loops, costs: GpuCosts) -> Grid | None:
    """A thread's rows share their weights, and interleaved channels share their words too."""
    if not isinstance(op := kernel.anchor, SeparableOp):
        return None
    *_, last = filtered_axes(op, kernel.indexing)
    if (rows := ByteRows.of(kernel, op, last)) is None:
        return None
    strides = {cut.follower: stride for cut, stride in zip(kernel.crop, rows.layout.strides)}
    axes = (loops[n][0] for n in _sharing_taps(kernel, loops))
    short = (x for x in axes if isinstance(size := kernel.shape[x], int) and size <= rows.pixel)
    row = tuple(axis for axis in short if strides.get(axis) == 1)[:1]
    loops = tuple(loop for loop in loops if loop != row)
    sizes = [usual(kernel, size, costs.usual_length) for size in kernel.loop_sizes(loops)]
    plan = Grid(loops=loops, threads=costs.block_threads, row=row)
    if not (sharing := _sharing_taps(kernel, loops)):
        return plan
    count = costs.results_per_thread * (1 if row else 2)
    return replace(plan, results=count, along=max(sharing, key=sizes.__getitem__))


def _plan_several(kernel: Kernel, loops: Loops, costs: GpuCosts) -> Grid:
    sizes, count = kernel.loop_sizes(loops), costs.results_per_thread
    if isinstance(op := kernel.anchor, SeparableOp) and slides(op):
        rows = (kernel.crop[next(iter(op.axes)).data.dim].follower,)
        if rows in loops[:-1] and surely(sizes[along := loops.index(rows)] >= 2 * count):
            threads = costs.block_threads
            return Grid(loops=loops, threads=threads, results=count, along=along, adjacent=True)
    sharing = _sharing_taps(kernel, loops)
    is_large = surely(product(kernel.shape) >= 4 * costs.enough_threads)
    if _looks_taps_up(kernel) and is_large and any(surely(sizes[n] >= 4 * count) for n in sharing):
        count *= 2
    preferred = (*sharing, *range(len(loops)))
    along = next((n for n in preferred if not surely(sizes[n] < count - 1)), 0)
    # Along a long row, each warp should start on a cache line.
    is_long_row = along == len(loops) - 1 and not surely(sizes[along] < 2 * WARP)
    return Grid(
        loops=loops,
        threads=costs.block_threads,
        results=count,
        along=along,
        alignment=WARP if is_long_row else 1,
    )


def _looks_taps_up(kernel: Kernel) -> bool:
    """Whether its one loop over taps has no constant length, and so loads a weight in each step."""
    axes = [axis.data for axis in op.axes] if isinstance(op := kernel.anchor, SeparableOp) else []
    return len(axes) == 1 and not axes[0].taps


def _sharing_taps(kernel: Kernel, loops: Loops) -> list[int]:
    """The loops along which all results have the same taps."""
    if not isinstance(kernel.anchor, SeparableOp):
        return []
    filtered = {kernel.crop[axis.data.dim].follower for axis in kernel.anchor.axes}
    return [n for n, axes in enumerate(loops) if filtered.isdisjoint(axes)]


def _plan_vectors(kernel: Kernel, loops: Loops, costs: GpuCosts) -> Grid | None:
    if kernel.shares_loops(()):
        return None
    if kernel.anchor:
        shared = _sharing_taps(kernel, loops)
        if len(loops) - 1 not in shared:
            return None
        if len(loops) - 2 in shared and result_lanes(kernel, loops, costs, False) == 1:
            loops = (*loops[:-2], loops[-2] + loops[-1])
    if (lanes := result_lanes(kernel, loops, costs, may_end_short=len(loops) == 1)) == 1:
        return None
    # What is computed for each channel, such as a norm's scale, is shared by several pixels.
    shapes = ((op, kernel.indexing.shape(op.results[0])) for op in kernel.ops)
    small = (op for op, shape in shapes if is_broadcast(kernel, shape, costs))
    is_costly = any(costs.is_costly(inner.name) for op in small for inner in op.walk())
    plan = Grid(loops=loops, threads=costs.block_threads, lanes=lanes)
    *sizes, size = kernel.loop_sizes(loops)
    if is_costly and len(loops) > 1 and not kernel.anchor:
        return replace(plan, results=costs.results_per_thread, along=len(loops) - 2)
    if (count := costs.results_per_thread // lanes) > 1 and size % lanes == 0:
        outer = (n for n, own in enumerate(sizes) if not surely(own < count))
        return replace(plan, results=count, along=next(outer, len(sizes)))
    return plan


def _plan_staged(kernel: Kernel, costs: GpuCosts) -> Staged | None:
    """If a warp of results would read a little from many sectors, and another order would not."""
    loops, reads = separate_loops(kernel), kernel.stored_reads(kernel.index)
    own = symbols_of(*kernel.index)
    others = symbols_of(*(at for read in reads for at in read.index)) - own
    if kernel.anchor or not all(map(kernel.indexing.is_size, others)):
        return None
    sizes = [usual(kernel, size, costs.usual_length) for size in kernel.loop_sizes(loops)]
    writing = list(reversed(range(len(loops))))
    large = {
        n: steps_of(kernel, read, loops)
        for n, read in enumerate(reads)
        if not is_broadcast(kernel, kernel.layouts[read.tensor].shape, costs)
    }
    scattered = [n for n, steps in large.items() if _is_scattered(steps, sizes, writing)]
    if not scattered:
        return None
    counts = [usual(kernel, product(kernel.layouts[read.tensor].shape)) for read in reads]
    steps = large[max(scattered, key=lambda n: counts[n])]
    reading = sorted(writing, key=lambda loop: steps[loop] or math.inf)
    if _is_scattered(steps, sizes, reading):
        return None
    sources = () if len(scattered) == len(large) else tuple(scattered)
    tile = _tile(sizes, (writing, reading), costs)
    plan = Staged(
        loops=loops,
        threads=2 * costs.block_threads,
        tile=tile,
        reading=tuple(reading[::-1]),
        sources=sources,
    )
    try:
        return StagedSchedule(kernel, plan).plan
    except CompileError:  # Its sources are read under a condition, or overflow shared memory.
        return None


def _is_scattered(steps: Sequence[int], sizes: Sequence[int], order: Sequence[int]) -> bool:
    """Whether most threads of a warp have a sector to themselves. `order` is from the fastest."""
    sectors = set()
    for thread in range(WARP):
        address = 0
        for loop in order:
            thread, counter = divmod(thread, max(sizes[loop], 1))
            address += counter * steps[loop]
        sectors.add(address // 8)
    return len(sectors) > 3 * WARP // 8


def _tile(
    sizes: Sequence[int], orders: Sequence[Sequence[int]], costs: GpuCosts
) -> tuple[int, ...]:
    """It has a warp's worth of elements in each of the `orders`, and enough for a block."""
    tile, run = [1] * len(sizes), WARP

    def grow(order: Sequence[int], wanted: int) -> None:
        for loop in order:
            is_whole = sizes[loop] < 2 * wanted
            tile[loop] = max(tile[loop], sizes[loop] if is_whole else wanted)
            if (wanted := 1 << (-(-wanted // tile[loop]) - 1).bit_length()) == 1:
                break

    for order in orders:
        grow(order, run)
    while math.prod(tile) < costs.staged_elements and tile != list(sizes):
        grow(orders[-1], run := 2 * run)
    return tuple(tile)
