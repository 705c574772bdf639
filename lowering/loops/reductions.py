"""Reductions along memory: each lane reduces its own share, and the lanes are combined last."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue

from torchloom.dialects.indexing import Indexing, reduced_loops
from torchloom.lowering.builder.arithmetic import LONGEST_FLOAT32_SUM, adds_float32_term
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Layout
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOAT64
from torchloom.shape_lib.symbolic import (
    Dim,
    choose,
    index_below,
    maximum,
    product,
    split_multiple,
    surely,
    symbols_of,
)

Step = Callable[[Dim, Sequence[Value]], list[Value]]

_FEWEST_ELEMENTS = 8  # A shorter run in memory does not count as one.

# What a lane starts from. None is the initial value, for ops where using it twice does no harm.
_NEUTRAL: dict[str, int | None] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), 0),
    **dict.fromkeys(("arith.mulf", "arith.muli"), 1),
    **dict.fromkeys(
        f"arith.{end}{kind}" for end in ("min", "max") for kind in ("imumf", "si", "ui")
    ),
    **dict.fromkeys(("arith.andi", "arith.ori")),
}


def combiners(op: GenericOp) -> list[Operation] | None:
    """The OP of each step `state = state OP term`. None unless all steps have that form."""
    block, found = op.body.block, []
    assert block.last_op is not None
    for state, result in zip(block.args[len(op.inputs) :], block.last_op.operands):
        user = state.get_user_of_unique_use()
        if (
            user is None
            or user.name not in _NEUTRAL
            or user is not result.owner
            or not result.has_one_use()
        ):
            return None
        found.append(user)
    return found


def contiguous_loops(
    op: GenericOp,
    indexing: Indexing,
    inlined: Sequence[Operation],
    layouts: Mapping[SSAValue, Layout],
) -> list[int]:
    """As `adjacent_loops`, if lanes can share them."""
    return [] if combiners(op) is None else adjacent_loops(op, indexing, inlined, layouts)


def adjacent_loops(
    op: GenericOp,
    indexing: Indexing,
    inlined: Sequence[Operation],
    layouts: Mapping[SSAValue, Layout],
) -> list[int]:
    """The reduced loops that together walk through adjacent elements, outermost first."""
    loops, extents = indexing.loop_index(op), indexing.extents(op)
    reduced = [loop for loop in reduced_loops(op) if loops[loop] != 0]
    if not reduced:
        return []
    own = indexing.reads(op, tuple(map(index_below, indexing.shape(op.results[0]))))
    reads = [source for read in own for source in indexing.sources(read, inlined)]
    addresses = [
        layouts[read.tensor].address(read.index) for read in reads if read.tensor in layouts
    ]
    address = max(addresses, key=lambda x: len(symbols_of(x)), default=0)
    run: list[int] = []
    while reduced:
        span = product(extents[loop] for loop in run)
        strides = {loop: split_multiple(address, loops[loop])[0] for loop in reduced}
        if (following := next((loop for loop in reduced if strides[loop] == span), None)) is None:
            break
        run.insert(0, reduced.pop(reduced.index(following)))
    return [] if surely(product(extents[loop] for loop in run) < _FEWEST_ELEMENTS) else run


def fold_few_terms(
    b: Builder, lanes: int, op: GenericOp, count: Dim, initial: Sequence[Value], step: Step
) -> list[Value]:
    """As `fold_in_lanes` with no branches, for a `count` from `lanes` to `LONGEST_FLOAT32_SUM`."""
    ops: Any = combiners(op)
    fold = partial(_fold_rest, b, ops, lanes, 0, count)
    if sums_float32(ops, initial):
        return add_in_float32(b, fold, initial, step)
    return fold(initial, step)


def fold_in_lanes(
    b: Builder,
    lanes: int,
    registers: int,
    op: GenericOp,
    count: Dim,
    initial: Sequence[Value],
    step: Step,
) -> list[Value]:
    """As `b.fold`, for steps that may be reordered."""
    ops: Any = combiners(op)
    if not sums_float32(ops, initial):
        return _fold_vectors(b, ops, lanes, registers, count, initial, step)

    def add_block(start: Dim, size: Dim, totals: Sequence[Value]) -> list[Value]:
        fold = partial(_fold_vectors, b, ops, lanes, registers, size)
        return add_in_float32(b, fold, totals, lambda at, state: step(start + at, state))

    block = LONGEST_FLOAT32_SUM
    whole = (count - 1) // block
    totals = b.fold(whole, initial, lambda n, *sums: add_block(n * block, block, sums))
    done = maximum(whole, 0) * block
    return add_block(done, count - done, totals)


def sums_float32(ops: Sequence[Operation], initial: Sequence[Value]) -> bool:
    return all(map(adds_float32_term, ops)) and all(x.dtype is FLOAT64 for x in initial)


def add_in_float32(
    b: Builder, fold: Callable[..., list[Value]], totals: Sequence[Value], step: Step
) -> list[Value]:
    def add_term(position: Dim, parts: Sequence[Value]) -> list[Value]:
        # Added to nothing and narrowed again, the term is left as it was loaded.
        terms = step(position, [b.broadcast(b.constant(-0.0, FLOAT64), x.lanes) for x in parts])
        return [part + term.to(FLOAT32) for part, term in zip(parts, terms)]

    parts = fold([b.constant(0, FLOAT32)] * len(totals), add_term)
    return [total + part.to(FLOAT64) for total, part in zip(totals, parts)]


def _fold_vectors(
    b: Builder,
    ops: Sequence[Any],
    lanes: int,
    registers: int,
    count: Dim,
    initial: Sequence[Value],
    step: Step,
) -> list[Value]:
    """Several vectors at a time while they fit, then one; or single elements if there are few."""

    def several_at_a_time() -> list[Value]:
        starts = [b.broadcast(x, wide) for x in neutral_state(b, ops, initial)]
        state = b.fold(count // wide, starts, lambda n, *s: step(n * wide + b.lane(wide), s))
        return [_across_lanes(b, combiner, x, lanes) for combiner, x in zip(ops, state)]

    def in_vectors() -> list[Value]:
        state = b.branch(
            is_long := count >= 2 * wide,
            several_at_a_time,
            lambda: [b.broadcast(x, lanes) for x in neutral_state(b, ops, initial)],
        )
        done = choose(is_long, count // wide * wide, 0)
        return _fold_rest(b, ops, lanes, done, count, initial, step, state)

    wide = registers * lanes
    return b.branch(
        count >= lanes, in_vectors, lambda: b.fold(count, initial, lambda n, *s: step(n, s))
    )


def _fold_rest(
    b: Builder,
    ops: Sequence[Any],
    lanes: int,
    done: Dim,
    count: Dim,
    initial: Sequence[Value],
    step: Step,
    state: Sequence[Value] = (),
) -> list[Value]:
    """One vector at a time from `done`, the last stepping back; and then across the lanes."""
    lane = b.lane(lanes)
    state = state or [b.broadcast(x, lanes) for x in neutral_state(b, ops, initial)]
    state = b.fold((count - done) // lanes, state, lambda n, *s: step(done + n * lanes + lane, s))
    if count % lanes != 0:
        is_new = b.value(lane >= lanes - count % lanes, BOOL)
        state = [b.select(is_new, *pair) for pair in zip(step(count - lanes + lane, state), state)]
    return [combined(b, op, x, _across_lanes(b, op, y, 1)) for op, x, y in zip(ops, initial, state)]


def neutral_state(b: Builder, ops: Sequence[Operation], initial: Sequence[Value]) -> list[Value]:
    return [
        x if (neutral := _NEUTRAL[op.name]) is None else b.constant(neutral, x.dtype)
        for op, x in zip(ops, initial)
    ]


def combined(b: Builder, combiner: Any, x: Value, y: Value) -> Value:
    return b.emit(combiner.name, [x, y], x.dtype, x.lanes, **combiner.properties)


def _across_lanes(b: Builder, combiner: Operation, x: Value, lanes: int) -> Value:
    while (half := x.lanes // 2) >= lanes:
        x = combined(b, combiner, b.part(x, range(half)), b.part(x, range(half, 2 * half)))
    return x
