"""Where a sum ends up as an integer, its last bit can decide a pixel, so it is not reordered."""

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue

from torchloom.dialects.functions import functions
from torchloom.dialects.indexing import captured, is_tensor
from torchloom.dialects.loom import SeparableOp

_WEIGHTED = 4  # tables of an axis with float weights
_ROUNDINGS = {
    "arith.fptosi",
    "math.roundeven",
    "math.round",
    "math.floor",
    "math.ceil",
    "math.trunc",
}


def keep_order_before_rounding(module: ModuleOp) -> None:
    """Has the resizes whose results are rounded to integers sum exactly as PyTorch does."""
    for function in functions(module):
        rounded: set[SSAValue] = set()
        for op in reversed(function.body.ops):
            is_rounded = not rounded.isdisjoint(op.results)
            if (
                isinstance(op, SeparableOp)
                and is_rounded
                and any(a.data.tables == _WEIGHTED for a in op.axes)
            ):
                op.ordered = UnitAttr()
            if is_rounded or any(inner.name in _ROUNDINGS for inner in op.walk()):
                rounded.update(filter(is_tensor, captured(op)))
