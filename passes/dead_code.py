"""Dead code elimination.

xDSL has such a pass too. It is about ten times slower, and keeps every `linalg.generic`, `scf.for`
and `vector.load`, because they do not declare their effects.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.traits import is_side_effect_free

from torchloom.dialects.dataflow import release_data
from torchloom.dialects.functions import functions
from torchloom.dialects.torch_control import ControlOp
from torchloom.dialects.torch_ops import TorchOp

_EFFECTS = {"cf.assert", "func.call", "memref.dealloc", "memref.store", "vector.store"}
_EFFECTS |= {"memref.prefetch", "loom.atomic"}


@dataclass(frozen=True)
class EliminateDeadCode(ModulePass):
    """Removes ops that have no effect and whose results are unused."""

    name = "dce"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            _erase_dead_ops(function.body.block)


def _erase_dead_ops(block: Block) -> None:
    """Goes backward, so that one sweep erases a whole chain. It also enters scalar bodies."""
    for op in reversed(block.ops):
        is_unused = op.results and all(result.first_use is None for result in op.results)
        if is_unused and not any(map(_has_effect, op.walk())):
            block.erase_op(op)
            release_data(op)
            continue
        for region in op.regions:
            for inner in region.blocks:
                _erase_dead_ops(inner)


def _has_effect(op: Operation) -> bool:
    if isinstance(op, ControlOp):
        return False  # It has those of the ops within it.
    return not is_side_effect_free(op) if isinstance(op, TorchOp) else op.name in _EFFECTS
