"""Constant folding, which computes tap tables and the like at compile time."""

from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.dataflow import captured, is_tensor, producer, release_data
from torchloom.dialects.functions import functions
from torchloom.dialects.kernels import is_cheap, is_uniform
from torchloom.passes.constants import (
    MOST_SMALL_ELEMENTS,
    Constants,
    constant_op,
    element_count,
    is_given,
)

_MOST_TABLE_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    """Replaces linalg and scalar ops whose operands are all constants by their results."""

    name = "loom-fold-constants"
    max_elements: int = field(
        default=1 << 20,
        metadata={"help": "the largest result to store, if it is over twice its operands' size"},
    )
    max_cheap_elements: int = field(
        default=1 << 12, metadata={"help": "the same limit for an op that is cheap to run"}
    )

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            constants = Constants(function)
            for op, sources in constants.sources.items():
                if self.is_worth_folding(op, sources):
                    constants.evaluate(op)
            known = constants.known
            for op in reversed(dict.fromkeys(op for op in map(producer, known) if op)):
                sources = captured(op)
                if not is_given(op):
                    for result in (x for x in op.results if x.first_use):
                        replace(result, constant_op(result, known[result]))
                    Rewriter.erase_op(op)
                elif is_tensor(op.results[0]) and op.results[0].first_use is None:
                    Rewriter.erase_op(op)
                    release_data(op)
                # A weight is freed as soon as it is replaced, so that the next one gets its memory.
                unused = [x for x in sources if is_tensor(x) and x.first_use is None]
                for x in (*op.results, *unused):
                    known.pop(x, None)
                for source in map(producer, unused):
                    if isinstance(source, arith.ConstantOp):
                        release_data(source)

    def is_worth_folding(self, op: Operation, sources: list[SSAValue]) -> bool:
        if is_given(op):
            return True
        stored = sum(
            element_count(x) for x in sources if is_tensor(x) and not is_uniform(producer(x))
        )
        is_cheap_op = isinstance(op, GenericOp) and is_cheap(op)
        limit = self.max_cheap_elements if is_cheap_op else self.max_elements
        # Padding alone may double the size of a weight.
        return element_count(op.results[0]) <= max(2 * stored, limit)


@dataclass(frozen=True)
class FoldSmallConstants(FoldConstants):
    """Folds constants, but leaves weights and large tables to loom-prepare-weights."""

    name = "loom-fold-small-constants"

    def is_worth_folding(self, op: Operation, sources: list[SSAValue]) -> bool:
        most = MOST_SMALL_ELEMENTS if isinstance(op, arith.ConstantOp) else _MOST_TABLE_ELEMENTS
        is_small = is_uniform(op) or element_count(op.results[0]) <= most
        return is_small and super().is_worth_folding(op, sources)


def replace(x: SSAValue, new: Operation) -> None:
    """Puts `new` before the op that gives `x`, and has it take the place of `x`."""
    assert isinstance(x.owner, Operation)
    new.location = x.owner.location
    Rewriter.insert_op(new, InsertPoint.before(x.owner))
    x.replace_all_uses_with(new.results[0])
