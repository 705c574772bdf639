"""Runs shape rules over a function of the torch dialect."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from torchloom.base.errors import CompileError
from torchloom.dialects.functions import argument_names, own_blocks
from torchloom.dialects.locations import blaming
from torchloom.dialects.torch_control import IfOp, LoopOp
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.torch_values import UNKNOWN, any_value_of, results_of
from torchloom.passes.decompositions import OPS
from torchloom.shape_lib.control import either, settle
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.meta import UnknownRankError
from torchloom.shape_lib.symbolic import NotConstantError, Symbol


def infer(target: str, *arguments: Any) -> Any:
    """An op's result by its rule, or by the rules of the ops that it decomposes into."""
    if target == "prim.If":
        condition, *sides = arguments
        if isinstance(condition, bool):
            return list(sides[not condition]())
        return list(map(either, *(side() for side in sides)))
    if target == "prim.Loop":
        *_, initial, body = arguments
        return settle(initial, lambda values: (body(Symbol("i"), *values)[1:], None))[0]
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

    def visit_block(self, block: Block) -> list[Any]:
        """Visits all ops, nested ones too, and gives the values that the block ends with."""
        for op in block.ops:
            if isinstance(op, IfOp | LoopOp):
                with blaming(op):
                    values = self._branch(op) if isinstance(op, IfOp) else self._loop(op)
                    self.update(zip(op.results, results_of(op, tuple(values))))
            elif isinstance(op, TorchOp):
                self.visit(op)
            else:
                self._visit_as_declared(op)
        return self.ending(block)

    def ending(self, block: Block) -> list[Any]:
        return [self.get(x, UNKNOWN) for x in block.last_op.operands] if block.last_op else []

    def _branch(self, op: IfOp) -> list[Any]:
        """A side that cannot be taken is not visited, for its ops may not suit these shapes."""
        if isinstance(condition := self.get(op.operands[0]), bool):
            return self.visit_block(op.regions[not condition].block)
        return list(map(either, *map(self.visit_block, own_blocks(op))))

    def _loop(self, op: LoopOp) -> list[Any]:
        def iterate(carried: list[Any]) -> tuple[list[Any], None]:
            self.update(zip(op.body.args, [Symbol("i"), *carried]))
            return self.visit_block(op.body)[1:], None

        try:
            return settle(self.arguments(op)[2:], iterate)[0]
        except CompileError:  # An op that the first iteration skips may not suit its sizes.
            return settle([any_value_of(x.type) for x in op.results], iterate)[0]

    def _visit_as_declared(self, op: Operation) -> None:
        for block in own_blocks(op):
            self.update({x: any_value_of(x.type) for x in block.args})
            self.visit_block(block)
        self.update({x: any_value_of(x.type) for x in op.results if op.regions})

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
