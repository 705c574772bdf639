"""The schedule of every kernel on a GPU: neighbouring threads compute neighbouring results.

The code is scalar. A thread computes a few results that share their taps, a plane apart; a result
that reduces along memory gets a team of threads instead, so that its reads coalesce too.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.dialects.linalg.ops import GenericOp

from torchloom.dialects.indexing import reduced_loops
from torchloom.dialects.loom import BLOCK, TEAM, ScatterOp, SeparableOp
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.grid_taps import NestedTaps
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.lowering.loops.pointwise import merged_axes, split_index
from torchloom.lowering.loops.reductions import Step, combined, combiners, neutral_state
from torchloom.lowering.loops.scatter import apply_update
from torchloom.shape_lib.indices import Shape, replaced, unravel
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, maximum, minimum, product, surely

WARP = 32
_BLOCK_THREADS = 128
_WIDE_TEAM = 512
_LONGEST_FOR_A_WARP = 2048  # terms of a reduction
_ENOUGH_WARPS = 4096  # to fill a large device
_RESULTS_PER_THREAD = 4  # Memory is busy only if each thread has several loads under way.


def schedule(s: Scheduling) -> None:
    s.b.narrows_scalars = True
    if isinstance(anchor := s.kernel.anchor, ScatterOp):
        return _scatter(s, anchor)
    taps = NestedTaps(s, anchor) if isinstance(anchor, SeparableOp) else None
    if taps:
        groups = [[axis] for axis in s.destinations[0].order if s.kernel.shape[axis] != 1]
    else:
        groups = merged_axes(s)
    sizes = [product(s.kernel.shape[axis] for axis in group) for group in groups]
    reductions = [op for op in s.kernel.ops if isinstance(op, GenericOp) and reduced_loops(op)]

    def write(*merged: Shape) -> None:
        indices = [split_index(s, groups, index) for index in merged]
        if taps:
            s.elements.given = {taps.op: taps.stage_for(indices)}
        for index in indices:
            s.write(index)

    if not reductions and sizes and not surely(product(sizes) < _ENOUGH_WARPS * WARP):
        sharing = [n for n, group in enumerate(groups) if taps and taps.are_shared_along(group[0])]
        axes = (n for n in (*sharing, *range(len(sizes))) if not surely(sizes[n] < 3))
        return _launch_several(s.b, sizes, next(axes, 0), write)
    if (team := _team(s, reductions)) > 1:
        s.elements.fold_shared = partial(_fold_in_team, s, team)
    _launch(s.b, sizes, write, team)


def _launch(b: Builder, sizes: Sequence[Dim], body: Callable[[Shape], Any], team: int = 1) -> None:
    """Runs `body` for each index, in row-major order from thread to thread."""
    count, threads = product(sizes), team if team > WARP else _BLOCK_THREADS
    teams = threads // team
    for block in b.each_mapped(ceil_div(count, teams), BLOCK, threads):
        here = teams if count % teams == 0 else minimum(teams, count - block * teams)
        for member in b.each_mapped(here, TEAM, team):
            body(unravel(block * teams + member, sizes))


def _launch_several(b: Builder, sizes: Sequence[Dim], axis: int, body: Callable[..., None]) -> None:
    """A thread takes several indices of `axis` at once. Where they run out it repeats the last."""
    size, several = sizes[axis], _RESULTS_PER_THREAD
    apart = ceil_div(size, several)
    if axis == len(sizes) - 1 and not surely(size < 2 * WARP):
        apart = ceil_div(apart, WARP) * WARP  # Each warp then starts on a cache line.
    if isinstance(size, int):
        several = constant(ceil_div(size, apart))

    def place(first: Dim, n: int) -> Dim:
        at = first + n * apart
        return at if surely((n + 1) * apart <= size) else minimum(at, size - 1)

    def each(index: Shape) -> None:
        body(*(replaced(index, axis, place(index[axis], n)) for n in range(several)))

    _launch(b, replaced(sizes, axis, apart), each)


def _team(s: Scheduling, reductions: Sequence[GenericOp]) -> int:
    lengths = [s.elements.run_length(op) for op in reductions if s.elements.contiguous_loops(op)]
    if not lengths:
        return 1
    longest = reduce(maximum, lengths)
    if surely(longest <= _LONGEST_FOR_A_WARP) or surely(product(s.kernel.shape) >= _ENOUGH_WARPS):
        return WARP
    return _WIDE_TEAM if isinstance(longest, int) else 2 * WARP


def _fold_in_team(
    s: Scheduling, team: int, op: GenericOp, count: Dim, initial: Sequence[Value], step: Step
) -> list[Value]:
    b, ops = s.b, combiners(op) or []
    neutral = neutral_state(b, ops, initial)

    def add_term(position: Dim, *state: Value) -> list[Value]:
        # The loop ends in its combiners, so that the emitter can apply them across the team.
        return [combined(b, *parts) for parts in zip(ops, state, step(position, neutral))]

    # The members are at different terms here, and cannot share a reduction within one.
    own, s.elements.fold_shared = s.elements.fold_shared, None
    results = b.fold(count, neutral, add_term)
    s.elements.fold_shared = own
    loop: Any = results[0].ssa.owner
    loop.attributes[TEAM] = IntegerAttr(team, i64)
    return [combined(b, *parts) for parts in zip(ops, initial, results)]


def _scatter(s: Scheduling, op: ScatterOp) -> None:
    b, [destination], (rows, count) = s.b, s.destinations, s.kernel.indexing.shape(op.updates)
    _launch(b, s.kernel.shape, lambda at: destination.store(b, at, s.elements.at(op.output, at)))
    if op.combiner.data == "replace":
        b.branch(count > 0, lambda: _launch(b, (rows, count), lambda at: apply_update(s, op, *at)))
    else:
        _launch(b, [rows], lambda at: b.fold(count, [], lambda n: apply_update(s, op, at[0], n)))
