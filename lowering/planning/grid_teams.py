"""Plans for reductions on a GPU: how many threads and blocks share the terms of a result."""

from dataclasses import replace
from functools import reduce

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.formulas import Formula, conjunction, greatest, least, multiplied
from torchloom.dialects.plans import Grid, Plan
from torchloom.lowering.loops.grid import WARP
from torchloom.lowering.loops.grid_teams import Shared, row_axes
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.pointwise import loop_tiler
from torchloom.lowering.planning.costs import GpuCosts
from torchloom.lowering.planning.grid_accesses import (
    Access,
    result_accesses,
    result_lanes,
    stored,
    usual,
    widest_lanes,
)
from torchloom.lowering.planning.pointwise import merged_loops
from torchloom.shape_lib.indices import unravel
from torchloom.shape_lib.symbolic import Dim, index_below, product


def plan_teams(kernel: Kernel, reductions: list[Shared], costs: GpuCosts) -> list[Plan]:
    row = row_axes(kernel, reductions)
    loops = merged_loops(kernel, row)
    tiler = loop_tiler(kernel, loops, unrolled=row)
    results = multiplied(map(tiler.size, range(len(loops))))
    counts = (kernel.term_counts[kernel.reductions.index(x.op)] for x in reductions)
    terms: Formula = reduce(greatest, map(tiler.formula, counts))
    plan = Grid(loops=loops, row=row, threads=costs.block_threads)
    usual_terms = usual(kernel, terms.value, costs.usual_length)
    if not loops or any(x.is_along_memory for x in reductions):
        plan = replace(plan, lanes=_term_lanes(kernel, reductions, row, costs))
        plan = replace(plan, vectorize="terms" if plan.lanes > 1 else "results")
        terms, spacing = terms // plan.lanes, 1
        team = _team_along_memory(plan, usual(kernel, results.value), usual_terms, costs)
        team = team if isinstance(terms.value, int) else WARP
    else:
        plan = replace(plan, lanes=result_lanes(kernel, loops, costs, may_end_short=False))
        results = results // plan.lanes
        sources = (dtype_of(x.type).size for x in kernel.layouts)
        spacing = costs.least_run_bytes // (plan.lanes * min(sources, default=4))
        spacing = min(spacing, WARP, _power_of_two(usual(kernel, results.value)))
        wanted = _power_of_two(costs.enough_threads // 2 // max(usual(kernel, results.value), 1))
        team = min(wanted, _power_of_two(usual_terms // 8), costs.wide_team // spacing)
        team = team if usual_terms >= costs.fewest_shared_terms else 1

    def with_team(team: int) -> Grid:
        if team == 1:
            return plan
        threads = max(plan.threads, team * spacing)
        apart = threads // team if spacing > 1 else 1
        return replace(plan, team=team, threads=threads, spacing=apart)

    widest = costs.wide_team // spacing
    teams = costs.enough_threads * 2 // widest
    are_few = conjunction([results <= teams // 2, terms >= widest * costs.most_steps + 1])
    parts = least(least(teams // greatest(results, 1), terms // (widest * 4)), widest * 4)
    alternatives = [(are_few, replace(with_team(widest), parts=parts.written))]
    if spacing > 1 and team > 1:
        alternatives.append((results >= costs.enough_threads // 2, with_team(1)))
    plans: list[Plan] = []
    for condition, alternative in [*alternatives, (Formula.of(True), with_team(team))]:
        if condition.value is not False:
            plans.append(replace(alternative, when=condition.written))
        if condition.value is True:
            break
    return plans


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _team_along_memory(plan: Grid, results: int, terms: int, costs: GpuCosts) -> int:
    """Each member has a few loads. Beyond a warp they must wait for each other, so it has more."""
    loads, steps = terms // plan.lanes, 4 if plan.lanes > 1 else 8
    filling = _power_of_two(costs.enough_threads // max(results, 1))
    within_warp = max(_power_of_two(loads // steps), min(filling, _power_of_two(loads)), 2)
    beyond = max(_power_of_two(loads // (2 * steps)), min(filling, _power_of_two(loads // 4)))
    return min(beyond, costs.wide_team) if beyond > WARP else min(within_warp, WARP)


def _term_lanes(
    kernel: Kernel, reductions: list[Shared], row: tuple[int, ...], costs: GpuCosts
) -> int:
    indexing, ops = kernel.indexing, kernel.ops

    def accesses(lanes: int, lane: Dim) -> list[Access]:
        def anywhere(sizes: list[Dim]) -> tuple[Dim, ...]:
            return unravel(index_below(product(sizes) // lanes) * lanes + lane, sizes)

        reads = []
        for op, index, _, reduced, extents, _ in reductions:
            own = dict(zip(reduced, anywhere(list(extents))))
            at = tuple(own.get(*loop) for loop in enumerate(indexing.loops_at(op, index)))
            reads += [x for y, _ in indexing.reads_in(op, at) for x in indexing.sources(y, ops)]
        found = stored(kernel, reads)
        if row:
            along = dict(zip(row, anywhere([kernel.shape[axis] for axis in row])))
            index = tuple(along.get(*axis) for axis in enumerate(kernel.index))
            found += result_accesses(kernel, index)
        return found

    return widest_lanes(kernel, accesses, costs)
