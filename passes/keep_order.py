"""Where a float ends up as an integer, its last bit can decide a pixel, so it must be eager's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from torchloom.dialects.dataflow import captured, is_tensor
from torchloom.dialects.functions import (
    functions,
    nested_ops,
    own_blocks,
    result_attributes,
    returned,
)
from torchloom.dialects.loom import ROUNDED, SeparableOp
from torchloom.dialects.loom_axes import AxisKind
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.torch_types import ListType, ValueTensorType
from torchloom.dialects.upstream import ROUNDINGS
from torchloom.passes.quantized.rewriter import QUANTIZE, derived_from_integers, torch_name_of
from torchloom.shape_lib.rules import OPS


@dataclass(frozen=True)
class MarkOpsBeforeRounding(ModulePass):
    """Marks torch ops whose results are rounded to integers, so that they keep eager's order."""

    name = "torch-keep-order"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        derived = set[SSAValue]().union(*map(derived_from_integers, functions(module)))

        def rounds(op: Operation) -> bool:
            """A requantization does not count, as it may be a step off."""
            is_requantization = torch_name_of(op) == QUANTIZE and op.operands[0] in derived
            return _is_torch_rounding(op) and not is_requantization

        for op in _before_rounding(module, rounds):
            if "float" in map(_kind, op.results):
                op.attributes[ROUNDED] = UnitAttr()


@dataclass(frozen=True)
class KeepOrderBeforeRounding(ModulePass):
    """Marks resizes whose results are rounded to integers, so that they sum as PyTorch does."""

    name = "loom-keep-order"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for op in ops_before_rounding(module):
            if isinstance(op, SeparableOp) and _has_float_weights(op):
                op.ordered = UnitAttr()


def ops_before_rounding(module: ModuleOp) -> Iterator[Operation]:
    """The linalg and loom ops whose results go into a float that is rounded to an integer."""
    return _before_rounding(module, lambda op: any(x.name in ROUNDINGS for x in op.walk()))


def _before_rounding(module: ModuleOp, rounds: Callable[[Operation], bool]) -> Iterator[Operation]:
    """The ops whose tensors reach one that `rounds`."""
    for function in functions(module):
        results = zip(returned(function), result_attributes(function))
        yield from _search(function.body.block, {x for x, own in results if ROUNDED in own}, rounds)


def _search(
    block: Block, rounded: set[SSAValue], rounds: Callable[[Operation], bool]
) -> Iterator[Operation]:
    for op in reversed(block.ops):
        if is_rounded := not rounded.isdisjoint(op.results):
            yield op
        if is_rounded or any(map(rounds, (op, *nested_ops(op)))):
            rounded.update(filter(_may_hold_elements, captured(op)))
            # What a loop yields may be rounded in its next iteration.
            for inner in own_blocks(op):
                rounded.update(inner.last_op.operands if inner.last_op else ())
                yield from _search(inner, rounded, rounds)


def _may_hold_elements(x: SSAValue) -> bool:
    return is_tensor(x) or isinstance(x.type, ValueTensorType | ListType)


def _kind(x: SSAValue) -> str | None:
    dtype = x.type.data.dtype if isinstance(x.type, ValueTensorType) else None
    return dtype.kind if dtype else None


def _is_torch_rounding(op: Operation) -> bool:
    if not isinstance(op, TorchOp) or "float" not in map(_kind, op.operands):
        return False
    record = OPS[op.target]
    return record.rounds or (record.is_cast and _kind(op.results[0]) == "int")


def _has_float_weights(op: SeparableOp) -> bool:
    return any(axis.data.kind is AxisKind.WEIGHTED for axis in op.axes)
