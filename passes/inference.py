"""Runs shape rules over a function of the torch dialect."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from torchloom.dialects.functions import argument_names
from torchloom.dialects.locations import blaming
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.torch_values import UNKNOWN, any_value_of, results_of
from torchloom.passes.decompositions import OPS
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.meta import UnknownRankError
from torchloom.shape_lib.symbolic import NotConstantError


def infer(target: str, *arguments: Any) -> Any:
    """An op's result by its rule, or by the rules of the ops that it decomposes into."""
    record = OPS[target]
    if record.rule:
        return record.rule(*(x.code if isinstance(x, DType) else x for x in arguments))
    if record.decomposition:
        return record.decomposition(infer, *arguments)
    raise KeyError(f"'{target}' has neither a shape rule nor a decomposition")


def can_infer(target: str) -> bool:
    return bool(OPS[target].rule or OPS[target].decomposition)


def is_known(value: Any) -> bool:
    return all(map(is_known, value)) if isinstance(value, list) else value is not UNKNOWN


class Inference(dict[SSAValue, Any]):
    """What is known of each value of a function, found as its ops are visited in order."""

    def __init__(self, function: FuncOp) -> None:
        named = zip(function.args, argument_names(function))
        super().__init__({x: any_value_of(x.type, name) for x, name in named})

    def arguments(self, op: TorchOp) -> list[Any]:
        return [self.get(x, UNKNOWN) for x in op.operands] + op.attribute_arguments()

    def visit(self, op: TorchOp) -> Sequence[Any]:
        with blaming(op):
            arguments, result = self.arguments(op), UNKNOWN
            if can_infer(op.target) and is_known(arguments):
                try:
                    result = infer(op.target, *arguments)
                except (UnknownRankError, NotConstantError):
                    result = UNKNOWN
            values = results_of(op, result)
        self.update(zip(op.results, values))
        return values
