"""Where a sum ends up as an integer, its last bit can decide a pixel, so it is not reordered."""

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue

from torchloom.dialects.dataflow import captured, is_tensor
from torchloom.dialects.functions import functions
from torchloom.dialects.loom import SeparableOp
from torchloom.dialects.upstream import ROUNDINGS


def keep_order_before_rounding(module: ModuleOp) -> None:
    """Has the resizes whose results are rounded to integers sum exactly as PyTorch does."""
    for function in functions(module):
        rounded: set[SSAValue] = set()
        for op in reversed(function.body.ops):
            is_rounded = not rounded.isdisjoint(op.results)
            if is_rounded and isinstance(op, SeparableOp) and _has_float_weights(op):
                op.ordered = UnitAttr()
            if is_rounded or any(inner.name in ROUNDINGS for inner in op.walk()):
                rounded.update(filter(is_tensor, captured(op)))


def _has_float_weights(op: SeparableOp) -> bool:
    return any(t and t.weights and not t.shift for _, t in op.axes_with_tables())
