"""The usual schedule on a GPU: neighbouring threads compute neighbouring results.

A thread may compute a vector of adjacent results, and several that lie apart and share their taps.
Or a team of threads computes each result of a reduction (`grid_teams.py`).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchloom.dialects.builtin_types import INDEX
from torchloom.dialects.formulas import evaluate, round_up
from torchloom.dialects.loom import BLOCK, THREAD, AtomicOp, ScatterOp, SeparableOp, SpreadOp
from torchloom.dialects.plans import Grid
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.grid_taps import NestedTaps
from torchloom.lowering.loops.grid_teams import Teams, row_axes, shared_reductions
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.pointwise import loop_tiler
from torchloom.lowering.loops.scatter import apply_update
from torchloom.lowering.loops.schedule import KernelBody, Schedule
from torchloom.lowering.loops.tiling import overlapping_start
from torchloom.shape_lib.indices import Shape, replaced, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    choose,
    constant,
    maximum,
    minimum,
    product,
    surely,
)

WARP = 32
BLOCK_SIZES = tuple(WARP << n for n in range(6))
_LANES = (1, 2, 4, 8)
_LONGEST_FILTERED_ROW = 4
_MOST_EXCHANGED = 4096  # elements at once, of up to 8 bytes of shared memory each


class GridSchedule(Schedule[Grid]):
    def __init__(self, kernel: Kernel, plan: Grid) -> None:
        sizes = loop_tiler(kernel, plan.loops, unrolled=plan.row).sizes
        super().__init__(kernel, plan, sizes)
        self.require(not isinstance(kernel.anchor, SpreadOp), "a kernel without a loom.spread")
        self.require_among("threads", plan.threads, BLOCK_SIZES)
        self.require_among("along", plan.along, range(len(plan.loops) or 1))
        self.require_among("alignment", plan.alignment, range(1, 1025))
        self.teams: Teams | None = None
        has_teams = plan.team != 1 or plan.parts != 1 or bool(plan.row and not kernel.anchor)
        if plan.row and kernel.anchor:
            count = product(kernel.shape[axis] for axis in plan.row)
            is_short = isinstance(count, int) and count <= _LONGEST_FILTERED_ROW
            self.require(isinstance(kernel.anchor, SeparableOp), "a filter or a team, for 'row'")
            self.require(is_short, f"a row of at most {_LONGEST_FILTERED_ROW} results")
        may_spread = bool(plan.loops) and not isinstance(kernel.anchor, ScatterOp)
        counts = range(1, 17) if may_spread and not has_teams else [1]
        self.require_among("results", plan.results, counts)
        has_lanes = has_teams if plan.vectorize == "terms" else may_spread
        self.require_among("lanes", plan.lanes, _LANES if has_lanes else [1])
        if plan.lanes > 1 and isinstance(op := kernel.anchor, SeparableOp):
            filtered = {kernel.crop[axis.data.dim].follower for axis in op.axes}
            self.require(filtered.isdisjoint(plan.loops[-1]), "lanes along no filtered axis")
        if plan.adjacent:
            size = kernel.loop_sizes(plan.loops)[plan.along] if plan.loops else 1
            is_last = plan.along == len(plan.loops) - 1
            self.require(not is_last and size >= plan.results, "an outer loop of 'results' or more")
        if has_teams:
            self._check_teams()
            self.teams = Teams(kernel, plan, maximum(evaluate(plan.parts, sizes), 1))
            self.scratch = [
                x._replace(size=choose(self.condition, x.size, 0)) for x in self.teams.scratch
            ]

    def _check_teams(self) -> None:
        kernel, plan = self.kernel, self.plan
        reductions = [] if kernel.anchor else shared_reductions(kernel)
        self.require(bool(reductions), "a reduction to share, for 'team', 'parts' or 'row'")
        self.require_among("team", plan.team, _powers_of_two(plan.threads))
        self.require_among("spacing", plan.spacing, _powers_of_two(plan.threads // plan.team))
        free = row_axes(kernel, reductions)
        is_row = len(set(free).intersection(plan.row)) == len(plan.row)
        self.require(is_row, f"a row of axes among {list(free)}, which share their reductions")
        if plan.vectorize == "results" and plan.lanes > 1:
            is_whole = kernel.loop_sizes(plan.loops)[-1] % plan.lanes == 0
            self.require(is_whole, "a last loop of whole vectors")
            fits = plan.threads * plan.lanes <= _MOST_EXCHANGED
            self.require(fits, f"at most {_MOST_EXCHANGED} lanes in a block of teams")

    def emit(self, body: KernelBody) -> None:
        b, kernel, plan = body.b, self.kernel, self.plan
        b.is_for_gpu = True
        if isinstance(kernel.anchor, ScatterOp):
            return self._scatter(body, kernel.anchor)
        if self.teams:
            return self.teams.emit(body)
        taps = NestedTaps(body, kernel.anchor) if isinstance(kernel.anchor, SeparableOp) else None

        def write(*counters: Shape) -> None:
            loops, row = (*plan.loops, plan.row), range(constant(*kernel.loop_sizes((plan.row,))))
            indices = [kernel.index_from(loops, (*own, n)) for own in counters for n in row]
            anchor = taps.stage_for(indices) if taps else None
            for index in indices:
                body.write(index, anchor=anchor)

        sizes, launch = kernel.loop_sizes(plan.loops), self._launch_several
        if plan.lanes == 1:
            return (self._launch if plan.results == 1 else launch)(b, sizes, write)
        vectors = ceil_div(sizes[-1], plan.lanes)
        launch(b, (*sizes[:-1], vectors), partial(self._in_vectors, b, sizes[-1], write))

    def _in_vectors(
        self, b: Builder, size: Dim, write: Callable[..., None], *counters: Shape
    ) -> None:
        """The last loop has `size` results. Its last vector may be short, and goes one by one."""
        lanes = self.plan.lanes

        def write_lane(lane: Dim, *counters: Shape) -> list[Value]:
            write(*((*outer, last * lanes + lane) for *outer, last in counters))
            return []

        if size % lanes == 0:
            write_lane(b.lane(lanes), *counters)
            return
        for own in counters:
            b.branch(
                (left := size - own[-1] * lanes) >= lanes,
                lambda: write_lane(b.lane(lanes), own),
                lambda: b.fold(left, [], lambda lane: write_lane(lane, own)),
            )

    def _launch(self, b: Builder, sizes: Sequence[Dim], run: Callable[[Shape], Any]) -> None:
        """Calls `run` for each index, in row-major order from thread to thread."""
        count, threads = product(sizes), self.plan.threads
        for block in b.each_mapped(ceil_div(count, threads), BLOCK, threads):
            here = threads if count % threads == 0 else minimum(threads, count - block * threads)
            for thread in b.each_mapped(here, THREAD):
                run(unravel(block * threads + thread, sizes))

    def _launch_several(self, b: Builder, sizes: Sequence[Dim], run: Callable[..., None]) -> None:
        """Calls `run` with several indices at once. Past the loop's end it repeats the last."""
        loop, results = self.plan.along, self.plan.results
        size = sizes[loop]
        if self.plan.adjacent:

            def each_run(index: Shape) -> None:
                first = overlapping_start(index[loop], results, size)
                run(*(replaced(index, loop, first + n) for n in range(results)))

            return self._launch(b, replaced(sizes, loop, ceil_div(size, results)), each_run)
        distance = round_up(ceil_div(size, results), self.plan.alignment)
        if isinstance(size, int):
            results = constant(ceil_div(size, distance))

        def counter(first: Dim, n: int) -> Dim:
            at = first + n * distance
            return at if surely((n + 1) * distance <= size) else minimum(at, size - 1)

        def each(index: Shape) -> None:
            run(*(replaced(index, loop, counter(index[loop], n)) for n in range(results)))

        self._launch(b, replaced(sizes, loop, distance), each)

    def _scatter(self, body: KernelBody, op: ScatterOp) -> None:
        b, [destination], launch = body.b, body.destinations, partial(self._launch, body.b)
        rows, count = self.kernel.indexing.shape(op.updates)
        update = partial(apply_update, body, op)
        launch(
            self.kernel.shape, lambda at: destination.store(b, at, body.elements.at(op.output, at))
        )

        def atomically(at: Shape) -> None:
            position = b.index(body.elements.at(op.positions, at))
            address = b.value(destination.address((at[0], position)), INDEX)
            operands = [body.elements.at(op.updates, at), destination.storage, address]
            properties = {"combiner": op.combiner}
            b.add(AtomicOp.create(operands=[x.ssa for x in operands], properties=properties))

        if op.is_atomic:
            b.branch(count > 0, lambda: launch((rows, count), atomically))
        elif op.combiner.data == "replace":  # `loom-order-scatters` leaves only those of a sort.
            b.branch(count > 0, lambda: launch((rows, count), lambda at: update(*at)))
        else:
            launch([rows], lambda at: b.fold(count, [], lambda n: update(at[0], n)))


def _powers_of_two(most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length())]
