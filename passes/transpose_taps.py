"""Neighbouring threads of a GPU compute neighbouring outputs, and ask for the same tap of each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from torchloom.dialects.builtin_types import dense, tensor_type
from torchloom.dialects.functions import functions, ops_outside_kernels
from torchloom.dialects.kernels import is_uniform
from torchloom.dialects.loom import SeparableOp
from torchloom.dialects.plans import Grid
from torchloom.lowering import expand
from torchloom.lowering.backends import backend_of
from torchloom.lowering.builder.tensors import Tensor


@dataclass(frozen=True)
class TransposeTaps(ModulePass):
    """For a GPU, stores a resize's constant weights tap by tap, so that their loads coalesce."""

    name = "loom-transpose-taps"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        if Grid not in backend_of(module).schedules:
            return
        for function in functions(module):
            resizes = (op for op in ops_outside_kernels(function) if isinstance(op, SeparableOp))
            tables = (x for op in resizes for _, own, x in op.axes_with_tables() if own and x)
            ops = [x.owner for x in dict.fromkeys(tables) if isinstance(x.owner, ConstantOp)]
            if ops:
                expand.rebuild(function, ops, _transposed)


def _transposed(context: expand.Expansion, op: ConstantOp) -> Sequence[Tensor] | None:
    b, weights = context.b, context.tensor(op.result)
    if is_uniform(op) or 1 in weights.shape:
        return None
    elements = np.ascontiguousarray(weights.elements.T)
    by_tap = b.literal(dense(elements, tensor_type(elements.shape, weights.dtype)), weights.dtype)
    return [b.tabulate(weights, lambda output, tap: by_tap[tap, output])]
