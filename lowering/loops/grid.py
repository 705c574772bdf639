"""The schedule of every kernel on a GPU: neighbouring threads compute neighbouring results.

The code is scalar. A thread may compute several results, which share their taps. Or a team of
threads computes one result of a reduction along memory, so that its reads coalesce too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.dialects.linalg.ops import GenericOp

from torchloom.dialects.builtin_types import INDEX
from torchloom.dialects.formulas import round_up
from torchloom.dialects.loom import BLOCK, TEAM, AtomicOp, ScatterOp, SeparableOp, SpreadOp
from torchloom.dialects.plans import Grid
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import SharedFold
from torchloom.lowering.loops.grid_taps import NestedTaps
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.pointwise import loop_tiler
from torchloom.lowering.loops.reductions import Step, combined, combiners, neutral_state
from torchloom.lowering.loops.scatter import apply_update
from torchloom.lowering.loops.schedule import KernelBody, Schedule
from torchloom.shape_lib.indices import Shape, replaced, unravel
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, minimum, product, surely

WARP = 32


class GridSchedule(Schedule[Grid]):
    def __init__(self, kernel: Kernel, plan: Grid) -> None:
        super().__init__(kernel, plan, loop_tiler(kernel, plan.loops).sizes)
        self.require(not isinstance(kernel.anchor, SpreadOp), "a kernel without a loom.spread")
        self.require_among("threads", plan.threads, [WARP << n for n in range(6)])
        teams = (
            sorted({1, WARP, plan.threads}) if kernel.contiguous_runs and not kernel.anchor else [1]
        )
        self.require_among("team", plan.team, teams)
        may_spread = plan.team == 1 and plan.loops and not isinstance(kernel.anchor, ScatterOp)
        self.require_among("results", plan.results, range(1, 17) if may_spread else [1])
        self.require_among("along", plan.along, range(len(plan.loops) or 1))
        self.require_among("alignment", plan.alignment, range(1, 1025))

    def emit(self, body: KernelBody) -> None:
        b, kernel, plan = body.b, self.kernel, self.plan
        b.narrows_scalars = True
        if isinstance(kernel.anchor, ScatterOp):
            return self._scatter(body, kernel.anchor)
        taps = NestedTaps(body, kernel.anchor) if isinstance(kernel.anchor, SeparableOp) else None
        fold = SharedFold(partial(self._fold_in_team, b)) if plan.team > 1 else None

        def write(*counters: Shape) -> None:
            indices = [kernel.index_from(plan.loops, own) for own in counters]
            anchor = taps.stage_for(indices) if taps else None
            for index in indices:
                body.write(index, anchor=anchor, fold=fold)

        launch = self._launch if plan.results == 1 else self._launch_several
        launch(b, kernel.loop_sizes(plan.loops), write)

    def _launch(self, b: Builder, sizes: Sequence[Dim], run: Callable[[Shape], Any]) -> None:
        """Calls `run` for each index, in row-major order from team to team."""
        count, teams = product(sizes), self.plan.threads // self.plan.team
        for block in b.each_mapped(ceil_div(count, teams), BLOCK, self.plan.threads):
            here = teams if count % teams == 0 else minimum(teams, count - block * teams)
            for team in b.each_mapped(here, TEAM, self.plan.team):
                run(unravel(block * teams + team, sizes))

    def _launch_several(self, b: Builder, sizes: Sequence[Dim], run: Callable[..., None]) -> None:
        """Calls `run` with several indices at once. Past the loop's end it repeats the last."""
        loop, results = self.plan.along, self.plan.results
        size = sizes[loop]
        distance = round_up(ceil_div(size, results), self.plan.alignment)
        if isinstance(size, int):
            results = constant(ceil_div(size, distance))

        def counter(first: Dim, n: int) -> Dim:
            at = first + n * distance
            return at if surely((n + 1) * distance <= size) else minimum(at, size - 1)

        def each(index: Shape) -> None:
            run(*(replaced(index, loop, counter(index[loop], n)) for n in range(results)))

        self._launch(b, replaced(sizes, loop, distance), each)

    def _fold_in_team(
        self, b: Builder, op: GenericOp, count: Dim, initial: Sequence[Value], step: Step
    ) -> list[Value]:
        ops = combiners(op) or []
        neutral = neutral_state(b, ops, initial)

        def add_term(position: Dim, *state: Value) -> list[Value]:
            # The loop ends in its combiners, so that the emitter can apply them across the team.
            return [combined(b, *parts) for parts in zip(ops, state, step(position, neutral))]

        results = b.fold(count, neutral, add_term)
        loop: Any = results[0].ssa.owner
        loop.attributes[TEAM] = IntegerAttr(self.plan.team, i64)
        return [combined(b, *parts) for parts in zip(ops, initial, results)]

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
