"""Removes torch ops that change nothing, such as a reshape to the same shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.dialects.functions import functions, nested_ops
from torchloom.dialects.torch_control import LoopOp
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.torch_values import any_value_of
from torchloom.passes.inference import Inference, is_known
from torchloom.shape_lib.meta import TensorMeta, deferred_requirements
from torchloom.shape_lib.rules import OPS


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Removes views, casts, pads and products that give back their input."""

    name = "canonicalize"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            known = Inference(function)
            for op in [op for op in nested_ops(function) if isinstance(op, TorchOp)]:
                if isinstance(op, LoopOp):
                    known.update({x: any_value_of(x.type) for x in op.body.args})
                with deferred_requirements() as checks:
                    results = known.visit(op)
                if not checks and _is_identity(op, known, results):
                    op.results[0].replace_all_uses_with(op.operands[0])
                    Rewriter.erase_op(op)


def _is_identity(op: TorchOp, known: Inference, results: Sequence[Any]) -> bool:
    if (is_identity := OPS[op.target].is_identity) is None:
        return False
    x, *arguments = known.arguments(op)
    is_alike = isinstance(x, TensorMeta) and x == results[0] and x.is_complete
    is_plain = is_alike and op.operands[0].type == op.results[0].type and is_known(arguments)
    return is_plain and is_identity(*arguments)
