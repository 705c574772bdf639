"""Branches and loops of the torch dialect, in torch-mlir's syntax.

Their regions may use any value from outside. What they give must have exactly the op's types.
"""

from collections.abc import Sequence
from typing import Self

from xdsl.ir import Block, Operation, OpTraits, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, NoMemoryEffect, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from torchloom.dialects import torch_types as types
from torchloom.dialects.torch_ops import TorchOp, parse_operands, parse_types
from torchloom.dialects.verifier import expect_types


def _parse_typed_operands(parser: Parser) -> Sequence[SSAValue]:
    """`%a, %b : A, B`, or nothing."""
    if not (operands := parse_operands(parser)):
        return []
    _, position = parser.parse_punctuation(":"), parser.pos
    return parser.resolve_operands(operands, parse_types(parser), position)


def _print_typed_operands(printer: Printer, operands: Sequence[SSAValue]) -> None:
    printer.print_list(operands, printer.print_ssa_value)
    printer.print_string(" : " * bool(operands))
    printer.print_list((x.type for x in operands), printer.print_attribute)


class ControlOp(TorchOp):
    """A branch, a loop, or the end of one's region. It has no shape rule and no lowering."""

    traits = OpTraits(lambda: (RecursiveMemoryEffect(),))

    def _verify_regions(self, count: int, end: type[Operation]) -> None:
        blocks = [region.first_block for region in self.regions]
        if len(blocks) != count or not all(x and isinstance(x.last_op, end) for x in blocks):
            raise VerifyException(f"needs {count} region{'s' * (count > 1)} ending in '{end.name}'")


class EndOp(ControlOp):
    traits = OpTraits(lambda: (IsTerminator(), NoMemoryEffect()))

    def _parent(self, kind: type[Operation]) -> Operation:
        parent = self.parent_op()
        if not isinstance(parent, kind) or self.next_op or self.results or self.regions:
            raise VerifyException(f"must end a region of '{kind.name}'")
        return parent


class IfOp(ControlOp):
    """`torch.prim.If %condition -> (A, B) { ... } else { ... }`"""

    name = "torch.prim.If"

    def verify_(self) -> None:
        expect_types(self.operand_types, [types.BOOL], "operands")
        self._verify_regions(2, IfYieldOp)
        for region in self.regions:
            expect_types(region.block.arg_types, [], "a region with arguments")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition = parser.resolve_operand(parser.parse_unresolved_operand(), types.BOOL)
        parser.parse_punctuation("->")
        results = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
        then, _ = parser.parse_region(), parser.parse_keyword("else")
        otherwise, attributes = parser.parse_region(), parser.parse_optional_attr_dict()
        regions = [then, otherwise]
        return cls.create(
            operands=[condition], result_types=results, regions=regions, attributes=attributes
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.operands[0])
        printer.print_string(f" -> ({', '.join(map(str, self.result_types))}) ")
        printer.print_list(self.regions, printer.print_region, " else ")
        printer.print_op_attributes(self.attributes)


class IfYieldOp(EndOp):
    """`torch.prim.If.yield %a, %b : A, B`"""

    name = "torch.prim.If.yield"

    def verify_(self) -> None:
        expect_types(self.operand_types, self._parent(IfOp).result_types, "operands")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.create(operands=_parse_typed_operands(parser))

    def print(self, printer: Printer) -> None:
        printer.print_string(" " * bool(self.operands))
        _print_typed_operands(printer, self.operands)


class LoopOp(ControlOp):
    """`torch.prim.Loop %most, %condition, init(%a) { ^bb0(%i: !torch.int, %x: A): ... } : Types`

    It runs while the condition holds, and at most `most` times.
    """

    name = "torch.prim.Loop"

    @property
    def body(self) -> Block:
        return self.regions[0].block

    def verify_(self) -> None:
        expect_types(self.operand_types, [types.INT, types.BOOL, *self.result_types], "operands")
        self._verify_regions(1, LoopConditionOp)
        arguments = [types.INT, *self.result_types]
        expect_types(self.body.arg_types, arguments, "a region with arguments")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = []
        for _ in ("most", "condition"):
            operands.append(parser.parse_unresolved_operand())
            parser.parse_punctuation(",")
        parser.parse_keyword("init")
        operands += parser.parse_op_args_list()
        body, attributes = parser.parse_region(), parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        position, signature = parser.pos, parser.parse_function_type()
        return cls.create(
            operands=parser.resolve_operands(operands, signature.inputs.data, position),
            result_types=signature.outputs.data,
            regions=[body],
            attributes=attributes,
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands[:2], printer.print_ssa_value)
        printer.print_string(", init")
        printer.print_operands(self.operands[2:])
        printer.print_string(" ")
        printer.print_region(self.regions[0])
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_function_type(self.operand_types, self.result_types)


class LoopConditionOp(EndOp):
    """`torch.prim.Loop.condition %goes_on, iter(%a, %b : A, B)`"""

    name = "torch.prim.Loop.condition"

    def verify_(self) -> None:
        carried = self._parent(LoopOp).result_types
        expect_types(self.operand_types, [types.BOOL, *carried], "operands")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition = parser.resolve_operand(parser.parse_unresolved_operand(), types.BOOL)
        parser.parse_punctuation(",")
        parser.parse_keyword("iter")
        with parser.in_parens():
            return cls.create(operands=[condition, *_parse_typed_operands(parser)])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.operands[0])
        printer.print_string(", iter")
        with printer.in_parens():
            _print_typed_operands(printer, self.operands[1:])


CONTROL_OPS: dict[str, type[ControlOp]] = {
    op.name: op for op in (IfOp, IfYieldOp, LoopOp, LoopConditionOp)
}
