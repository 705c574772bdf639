"""Plans for a GPU: how results and the terms of reductions are shared out among threads."""

from functools import reduce

from torchloom.dialects.loom import ScatterOp, SeparableOp
from torchloom.dialects.plans import Grid, Loops, Plan
from torchloom.lowering.loops.grid import WARP
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.planning.costs import GpuCosts
from torchloom.lowering.planning.pointwise import merged_loops, separate_loops
from torchloom.shape_lib.symbolic import maximum, product, surely


def plan_grid(kernel: Kernel, costs: GpuCosts) -> list[Plan]:
    loops = separate_loops(kernel) if kernel.anchor else merged_loops(kernel)
    if isinstance(kernel.anchor, ScatterOp):
        return [Grid(loops=loops, threads=costs.block_threads)]
    is_small = surely(product(kernel.shape) < costs.enough_warps * WARP)
    if kernel.reductions or is_small:
        team = _team(kernel, costs)
        return [Grid(loops=loops, threads=team if team > WARP else costs.block_threads, team=team)]
    sizes = kernel.loop_sizes(loops)
    preferred = (*_sharing_taps(kernel, loops), *range(len(loops)))
    along = next((n for n in preferred if not surely(sizes[n] < costs.results_per_thread - 1)), 0)
    # Along a long row, each warp should start on a cache line.
    is_long_row = along == len(loops) - 1 and not surely(sizes[along] < 2 * WARP)
    return [
        Grid(
            loops=loops,
            threads=costs.block_threads,
            results=costs.results_per_thread,
            along=along,
            alignment=WARP if is_long_row else 1,
        )
    ]


def _sharing_taps(kernel: Kernel, loops: Loops) -> list[int]:
    """The loops along which all results have the same taps."""
    if not isinstance(kernel.anchor, SeparableOp):
        return []
    filtered = {kernel.crop[axis.data.dim].follower for axis in kernel.anchor.axes}
    return [n for n, axes in enumerate(loops) if filtered.isdisjoint(axes)]


def _team(kernel: Kernel, costs: GpuCosts) -> int:
    if not kernel.contiguous_runs or kernel.anchor:
        return 1
    longest = reduce(maximum, kernel.contiguous_runs)
    fills_device = surely(product(kernel.shape) >= costs.enough_warps)
    if fills_device or surely(longest <= costs.most_terms_for_a_warp):
        return WARP
    return costs.wide_team if isinstance(longest, int) else 2 * WARP
