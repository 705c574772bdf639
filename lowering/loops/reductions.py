"""Reductions along memory: each lane reduces its own share, and the lanes are combined last."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue

from torchloom.dialects.indexing import Indexing, reduced_loops
from torchloom.lowering.builder.arithmetic import LONGEST_FLOAT32_SUM, adds_float32_term
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer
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

_FEWEST_ELEMENTS = 8

# Where a lane starts from. None: from the initial value, which does no harm twice.
_NEUTRAL: dict[str, int | None] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), 0),
    **dict.fromkeys(("arith.mulf", "arith.muli"), 1),
    **dict.fromkeys(
        f"arith.{end}{kind}" for end in ("min", "max") for kind in ("imumf", "si", "ui")
    ),
    **dict.fromkeys(("arith.andi", "arith.ori")),
}


def combiners(op: GenericOp) -> list[Operation] | None:
    """The op of each `state = state OP term`, if all steps are such and so may be reordered."""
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
    buffers: Mapping[SSAValue, Buffer],
) -> list[int]:
    """The reduced loops that together walk through adjacent elements, outermost first."""
    loops, extents = indexing.loop_index(op), indexing.extents(op)
    reduced = [loop for loop in reduced_loops(op) if loops[loop] != 0]
    if not reduced or combiners(op) is None:
        return []
    own = indexing.reads(op, tuple(map(index_below, indexing.shape(op.results[0]))))
    reads = [source for read in own for source in indexing.sources(read, inlined)]
    addresses = [
        buffers[read.tensor].address(read.index) for read in reads if read.tensor in buffers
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


def fold_in_lanes(
    b: Builder,
    lanes: int,
    op: GenericOp,
    count: Dim,
    initial: Sequence[Value],
    step: Step,
) -> list[Value]:
    """As `b.fold`, for steps that may be reordered."""
    ops: Any = combiners(op)
    if len(ops) > 1 or not adds_float32_term(ops[0]) or initial[0].dtype is not FLOAT64:
        return _fold_vectors(b, ops, count, lanes, initial, step)

    def add_block(start: Dim, size: Dim, total: Value) -> list[Value]:
        def add_term(position: Dim, part: Sequence[Value]) -> list[Value]:
            # Added to nothing and narrowed again, the term is left as it was loaded.
            [term] = step(start + position, [b.broadcast(b.constant(-0.0, FLOAT64), part[0].lanes)])
            return [part[0] + term.to(FLOAT32)]

        [part] = _fold_vectors(b, ops, size, lanes, [b.constant(0, FLOAT32)], add_term)
        return [total + part.to(FLOAT64)]

    block = LONGEST_FLOAT32_SUM
    whole = (count - 1) // block
    [total] = b.fold(whole, initial, lambda n, total: add_block(n * block, block, total))
    done = maximum(whole, 0) * block
    return add_block(done, count - done, total)


def _fold_vectors(
    b: Builder, ops: Sequence[Any], count: Dim, lanes: int, initial: Sequence[Value], step: Step
) -> list[Value]:
    """Several vectors at a time while they fit, then one. The last steps back over the others."""

    def fold(start: Dim, turns: Dim, state: Sequence[Value]) -> list[Value]:
        width = state[0].lanes
        return b.fold(turns, state, lambda n, *s: step(start + n * width + b.lane(width), s))

    def narrowed(state: Sequence[Value], width: int) -> list[Value]:
        return [_across_lanes(b, combiner, x, width) for combiner, x in zip(ops, state)]

    def in_vectors() -> list[Value]:
        wide = 4 * lanes
        starts = neutral_state(b, ops, initial)
        state = b.branch(
            is_long := count >= 2 * wide,
            lambda: narrowed(fold(0, count // wide, [b.broadcast(x, wide) for x in starts]), lanes),
            lambda: [b.broadcast(x, lanes) for x in starts],
        )
        done = choose(is_long, count // wide * wide, 0)
        state = fold(done, (count - done) // lanes, state)
        if count % lanes != 0:
            is_new = b.value(b.lane(lanes) >= lanes - count % lanes, BOOL)
            last = step(count - lanes + b.lane(lanes), state)
            state = [b.select(is_new, *pair) for pair in zip(last, state)]
        return [combined(b, *parts) for parts in zip(ops, initial, narrowed(state, 1))]

    return b.branch(
        count >= lanes, in_vectors, lambda: b.fold(count, initial, lambda n, *s: step(n, s))
    )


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
