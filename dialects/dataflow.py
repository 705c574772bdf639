"""Where values come from and go to, at any level."""

from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation, OpResult, SSAValue


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)


def producer(value: SSAValue) -> Operation | None:
    return value.op if isinstance(value, OpResult) else None


def definer(value: SSAValue) -> Operation | None:
    """The op that gives `value`, or whose region takes it as an argument."""
    return producer(value) or value.owner.parent_op()


def captured(op: Operation) -> list[SSAValue]:
    """The values from outside that `op` and its regions use."""
    inner: set[SSAValue] = set()
    used: dict[SSAValue, None] = {}
    for nested in op.walk():
        used.update((operand, None) for operand in nested.operands if operand not in inner)
        inner.update(nested.results, *(b.args for region in nested.regions for b in region.blocks))
    return list(used)


def yielded(op: Operation) -> Sequence[SSAValue]:
    """What the region of `op` ends by giving."""
    terminator = op.regions[0].block.last_op
    assert terminator is not None
    return tuple(terminator.operands)


def release_data(op: Operation) -> None:
    """Frees a removed constant's data now. Ops form cycles, and a compile pauses the collector."""
    op.properties.pop("value", None)
