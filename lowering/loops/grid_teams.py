"""Reductions on a GPU. A team of threads shares out the terms of a result, in a fixed order.

The team then writes the results that need no other reduction, such as a row of a softmax. If teams
would be too few for the device, several take `parts` of the terms. Each reduction then has a launch
of its own, which leaves its parts in scratch memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.dialects.linalg.ops import GenericOp

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.indexing import reduced_loops
from torchloom.dialects.loom import BLOCK, THREAD
from torchloom.dialects.loom_vectors import ExchangeOp
from torchloom.dialects.plans import Grid
from torchloom.lowering.builder.arithmetic import LONGEST_FLOAT32_SUM
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Elements
from torchloom.lowering.loops.grid_merges import Combination, Merger, State, merger_of
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import load, store
from torchloom.lowering.loops.reductions import Step, add_in_float32, adjacent_loops, sums_float32
from torchloom.lowering.loops.schedule import KernelBody, Scratch
from torchloom.shape_lib.indices import Shape, ravel, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    equal,
    minimum,
    product,
    surely,
    symbols_of,
)


class Shared(NamedTuple):
    """A reduction that every result needs at one place, so that no team's members diverge."""

    op: GenericOp
    place: Shape  # for the results at `Kernel.index`
    merger: Merger
    loops: Sequence[int]  # the reduced ones, with those along memory last
    extents: Shape
    is_along_memory: bool


def shared_reductions(kernel: Kernel) -> list[Shared]:
    indexing, own, found = kernel.indexing, symbols_of(*kernel.index), []
    for op in kernel.reductions:
        reads = (x for x in kernel.all_reads if producer(x.tensor) is op and not x.is_conditional)
        places = dict.fromkeys(read.index for read in reads if not read.is_repeated)
        if (merger := merger_of(op, indexing)) is None:
            continue
        run = adjacent_loops(op, indexing, kernel.ops, kernel.layouts)
        loops = [*(n for n in reduced_loops(op) if n not in run), *run]
        extents = tuple(indexing.extents(op)[n] for n in loops)
        found += [
            Shared(op, index, merger, loops, extents, bool(run))
            for index in places
            if all(map(indexing.is_size, symbols_of(*index) - own))
        ]
    return found


def row_axes(kernel: Kernel, reductions: Sequence[Shared]) -> tuple[int, ...]:
    """The axes of the results along which all have the same reductions, in memory's order."""
    used = symbols_of(*(at for reduction in reductions for at in reduction.place))
    axes = (axis for axis in kernel.destinations[0].order if kernel.shape[axis] != 1)
    return tuple(axis for axis in axes if reductions and kernel.index[axis] not in used)


@dataclass(frozen=True)
class _Member:
    """One thread."""

    counters: Shape  # of the plan's loops
    number: Dim  # within its team
    part: Dim


class Teams:
    def __init__(self, kernel: Kernel, plan: Grid, parts: Dim) -> None:
        self.kernel, self.plan, self.parts = kernel, plan, parts
        self.reductions, self.sizes = shared_reductions(kernel), kernel.loop_sizes(plan.loops)
        along_terms = plan.vectorize == "terms"
        self.term_lanes, self.result_lanes = (plan.lanes, 1) if along_terms else (1, plan.lanes)

    @property
    def scratch(self) -> list[Scratch]:
        results = (x for reduction in self.reductions for x in reduction.op.results)
        size = product(self.sizes) * self.parts
        return [Scratch(size, dtype_of(x.type)) for x in results if self.parts != 1]

    def emit(self, body: KernelBody) -> None:
        b, memory = body.b, iter(body.scratch)
        scratch = [[next(memory) for _ in x.op.results if self.parts != 1] for x in self.reductions]
        for n, reduction in enumerate(self.reductions if self.parts != 1 else ()):
            for member in self._members(b, self.parts):
                elements = self._with_reductions(body, member, scratch[:n])
                state = self._reduced_terms(elements, member, reduction)

                def leave() -> None:
                    for storage, value in zip(scratch[n], state):
                        store(b, storage, self._address(member, member.part), value)

                b.branch(equal(member.number, 0), leave)
        for member in self._members(b, self.parts if self.plan.row else 1):
            elements = self._with_reductions(body, member, scratch)
            self._write(replace(body, elements=elements), member)

    def _members(self, b: Builder, parts: Dim) -> Iterator[_Member]:
        """One launch. All threads of a block must meet, so spare teams repeat the last."""
        plan, lanes, sizes = self.plan, self.result_lanes, self.sizes
        count, teams = product(sizes) // lanes, plan.threads // plan.team
        blocks = ceil_div(count, teams)
        for block in b.each_mapped(blocks * parts, BLOCK, plan.threads):
            part, block = unravel(block, (parts, blocks))
            for thread in b.each_mapped(plan.threads, THREAD):
                shape = teams // plan.spacing, plan.team, plan.spacing
                group, number, column = unravel(thread, shape)
                team = block * teams + group * plan.spacing + column
                team = team if count % teams == 0 else minimum(team, count - 1)
                yield _Member(unravel(team * lanes + b.lane(lanes), sizes), number, part)

    def _address(self, member: _Member, part: Dim) -> Dim:
        result = ravel(member.counters, self.sizes)
        if self.plan.spacing == self.result_lanes == 1:
            return result * self.parts + part
        return part * product(self.sizes) + result

    def _index_of(self, reduction: Shared, member: _Member) -> Shape:
        index = self.kernel.index_from(self.plan.loops, member.counters)
        return self.kernel.moved(reduction.place, index)

    def _with_reductions(
        self, body: KernelBody, member: _Member, scratch: Sequence[Sequence[Value]]
    ) -> Elements:
        """Elements that know the first reductions, one for each entry of `scratch`."""
        b, elements = body.b, body.elements
        for reduction, storages in zip(self.reductions, scratch):
            index, merger = self._index_of(reduction, member), reduction.merger
            initial = self._initial(elements, reduction, index)

            def add_part(part: Dim, state: State) -> list[Value]:
                address = self._address(member, part)
                return merger.merged(b, state, [load(b, x, address) for x in storages])

            if storages:
                neutral = merger.neutral(b, initial)
                neutral = [b.broadcast(x, self.result_lanes) for x in neutral]
                state = _fold_share(b, self.parts, member.number, self.plan.team, neutral, add_part)
                state = self._across_team(b, merger, state)
            else:
                state = self._reduced_terms(elements, member, reduction)
            values = zip(reduction.op.results, merger.merged(b, initial, state))
            given = dict(elements.given)
            given.update(((x, index), value) for x, value in values)
            elements = replace(elements, given=given)
        return elements

    def _initial(self, elements: Elements, reduction: Shared, index: Shape) -> list[Value]:
        values = (elements.at(x, index) for x in reduction.op.outputs)
        return [elements.b.broadcast(x, self.result_lanes) for x in values]

    def _reduced_terms(self, elements: Elements, member: _Member, reduction: Shared) -> list[Value]:
        """What the team makes of its part of the terms."""
        b, op, merger, lanes = elements.b, reduction.op, reduction.merger, self.term_lanes
        index, count = self._index_of(reduction, member), product(reduction.extents)
        neutral = merger.neutral(b, self._initial(elements, reduction, index))
        loops, shares = self.kernel.indexing.loops_at(op, index), self.parts * self.plan.team
        share = member.part * self.plan.team + member.number

        def step(n: Dim, state: State) -> list[Value]:
            own = dict(zip(reduction.loops, unravel(n, reduction.extents)))
            return elements.step(op, tuple(own.get(*loop) for loop in enumerate(loops)), state)

        def fold(start: State, step: Step) -> list[Value]:
            def add_vector(n: Dim, state: State) -> list[Value]:
                return merger.with_term(b, step, n * lanes + b.lane(lanes), state, neutral)

            def add_last(n: Dim, state: State) -> list[Value]:
                return merger.with_term(b, step, count // lanes * lanes + n, state, neutral)

            state = [b.broadcast(x, self.plan.lanes) for x in start]
            state = _fold_share(b, count // lanes, share, shares, state, add_vector)
            while (half := state[0].lanes // 2) >= self.result_lanes:
                halves = ([b.part(x, range(n, n + half)) for x in state] for n in (0, half))
                state = merger.merged(b, *halves)
            return _fold_share(b, count % lanes, share, shares, state, add_last)

        is_short = surely(count <= LONGEST_FLOAT32_SUM * shares)
        if is_short and isinstance(merger, Combination) and sums_float32(merger.ops, neutral):
            return self._across_team(b, merger, add_in_float32(b, fold, neutral, step))
        return self._across_team(b, merger, fold(neutral, step))

    def _across_team(self, b: Builder, merger: Merger, state: State) -> list[Value]:
        for power in range(self.plan.team.bit_length() - 1):
            apart = IntegerAttr(self.plan.spacing << power, i64)
            others = [
                b.emit(ExchangeOp.name, [x], x.dtype, x.lanes, depth=b.depth, distance=apart)
                for x in state
            ]
            state = merger.merged(b, state, others)
        return list(state)

    def _write(self, body: KernelBody, member: _Member) -> None:
        b, kernel, plan = body.b, self.kernel, self.plan
        sizes, lanes = [kernel.shape[axis] for axis in plan.row], self.term_lanes
        loops, count = (*plan.loops, *((axis,) for axis in plan.row)), product(sizes)

        def write(n: Dim) -> list[Value]:
            body.write(kernel.index_from(loops, (*member.counters, *unravel(n, sizes))))
            return []

        if not plan.row:
            b.branch(equal(member.number, 0), lambda: write(0))
            return
        share = member.part * plan.team + member.number, self.parts * plan.team
        _fold_share(b, count // lanes, *share, [], lambda n, _: write(n * lanes + b.lane(lanes)))
        _fold_share(b, count % lanes, *share, [], lambda n, _: write(count // lanes * lanes + n))


def _fold_share(
    b: Builder, count: Dim, share: Dim, shares: Dim, state: State, step: Step
) -> list[Value]:
    """Runs `step` for the numbers below `count` that are `share` modulo `shares`."""

    def take(n: Dim, *state: Value) -> list[Value]:
        return step(n * shares + share, state)

    if surely(count <= shares):
        whole: Dim = int(count == shares)
    elif isinstance(count, int) and isinstance(shares, int):  # A constant loop can be unrolled.
        whole = count // shares
    else:
        return b.fold(ceil_div(count - share, shares), state, take)
    done = b.fold(whole, state, take)
    return b.branch(whole * shares + share < count, lambda: take(whole, *done), lambda: done)
