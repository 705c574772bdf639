"""Reductions along memory: each lane reduces its own share, and the lanes are combined last."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue

from torchloom.dialects.indexing import Indexing, reduced_loops
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.memory import Buffer
from torchloom.shape_lib.symbolic import (
    Dim,
    index_below,
    product,
    split_multiple,
    surely,
    symbols_of,
)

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
    op: GenericOp,
    count: Dim,
    lanes: int,
    initial: Sequence[Value],
    step: Callable[[Dim, Sequence[Value]], list[Value]],
) -> list[Value]:
    """As `b.fold`, with several vectors at a time for as long as they fit, then one, then none."""
    state = list(initial)
    ops: Any = combiners(op)
    done: Dim = 0
    for width in (4 * lanes, lanes):
        turns = (count - done) // width
        if turns != 0:
            starts = [
                v if _NEUTRAL[c.name] is None else b.constant(_NEUTRAL[c.name] or 0, v.dtype)
                for c, v in zip(ops, state)
            ]
            vectors = [b.broadcast(value, width) for value in starts]
            vectors = b.fold(
                turns, vectors, lambda n, *s: step(done + n * width + b.lane(width), s)
            )
            state = [
                _combined(b, c, v, _across_lanes(b, c, vector))
                for c, v, vector in zip(ops, state, vectors)
            ]
            done += turns * width
    return b.fold(count - done, state, lambda n, *s: step(done + n, s))


def _combined(b: Builder, combiner: Any, x: Value, y: Value) -> Value:
    return b.emit(combiner.name, [x, y], x.dtype, x.lanes, **combiner.properties)


def _across_lanes(b: Builder, combiner: Operation, x: Value) -> Value:
    while (half := x.lanes // 2) > 0:
        x = _combined(b, combiner, b.part(x, range(half)), b.part(x, range(half, 2 * half)))
    return x
