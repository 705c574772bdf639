"""Removes ops whose results nothing uses."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.traits import is_side_effect_free

from torchloom.dialects.functions import functions
from torchloom.dialects.torch_ops import TorchOp

_EFFECTS = {"cf.assert", "func.call", "memref.store", "vector.store"}


@dataclass(frozen=True)
class EliminateDeadCode(ModulePass):
    """Removes ops that have no effect and whose results are unused."""

    name = "dce"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            _clean(function.body.block)


def _clean(block: Block) -> None:
    for op in reversed(block.ops):
        if op.results and all(result.first_use is None for result in op.results) and _is_pure(op):
            block.erase_op(op)
            continue
        for region in op.regions:
            for inner in region.blocks:
                _clean(inner)


def _is_pure(op: Operation) -> bool:
    if isinstance(op, TorchOp):
        return is_side_effect_free(op)
    return not any(nested.name in _EFFECTS for nested in op.walk())
