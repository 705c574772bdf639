"""How tensors pass through `scf.if`, `scf.for` and `scf.while`."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.dataflow import is_tensor
from torchloom.dialects.locations import op_diagnostic

Loop = scf.ForOp | scf.WhileOp
ControlFlow = scf.IfOp | Loop


class Slot(NamedTuple):
    """An operand of an op that takes whole tensors: a return, a concat, a yield or a loop."""

    op: Operation
    position: int


class Passage(NamedTuple):
    """One tensor's way through a branch or a loop. Any of `slots` may become any of `values`."""

    slots: list[Slot]
    values: list[SSAValue]  # the result, and then the arguments of regions


def passages(op: ControlFlow) -> Iterator[Passage]:
    blocks = [region.block for region in op.regions if region.blocks]
    givers = [block.last_op for block in blocks if isinstance(block.last_op, scf.YieldOp)]
    takers = [op.results, *(block.args for block in blocks if isinstance(op, Loop))]
    if isinstance(op, scf.WhileOp):
        _require_forwarding(op)
    for n, result in enumerate(op.results, -len(op.results)):
        if is_tensor(result):
            holders = [op, *givers] if isinstance(op, Loop) else givers
            slots = [Slot(holder, len(holder.operands) + n) for holder in holders]
            yield Passage(slots, [values[n] for values in takers])


def _require_forwarding(op: scf.WhileOp) -> None:
    """Each iteration then makes each tensor once, which is what two buffers in turn can hold."""
    before = op.before_region.block
    assert before.last_op is not None
    taken, given = (
        {n: x for n, x in enumerate(values, -len(values)) if is_tensor(x)}
        for values in (before.args, before.last_op.operands)
    )
    if taken != given:
        raise CompileError(op_diagnostic(op, "must pass its tensors unchanged to its body"))
