"""MLIR's standard dialects as xDSL has them, completed with the forms that vector code needs.

xDSL's casts, comparisons and `select` take only scalars, and it lacks a few ops. The replacements
here have MLIR's names and syntax; code tells ops apart by name, never by class.
"""

from typing import Any, ClassVar, Self

from xdsl.dialects import arith, cf, func, linalg, math, memref, scf, tensor, vector
from xdsl.dialects.builtin import (
    I32,
    BoolAttr,
    Builtin,
    IndexType,
    IntegerAttr,
    MemRefType,
    VectorType,
    i64,
)
from xdsl.ir import Dialect, Operation, OpTraits, Region
from xdsl.irdl import (
    IRDLOperation,
    ParsePropInAttrDict,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from torchloom.dialects.builtin_types import INDEX, dtype_of, lanes_of, value_type
from torchloom.shape_lib.dtypes import BOOL

PREDICATES = {
    "arith.cmpi": arith.CMPI_COMPARISON_OPERATIONS,
    "arith.cmpf": arith.CMPF_COMPARISON_OPERATIONS,
}


ROUNDINGS = {
    "arith.fptosi",
    *(f"math.{name}" for name in ("roundeven", "round", "floor", "ceil", "trunc")),
}
"""The ops that make a whole number of a float."""


def predicate_of(op: Operation) -> str:
    return PREDICATES[op.name][integer_property(op, "predicate")]


def integer_property(op: Operation, name: str) -> int:
    if not isinstance(attribute := op.properties.get(name), IntegerAttr):
        raise VerifyException(f"needs an integer property '{name}'")
    return attribute.value.data


class _LanewiseOp(Operation):
    traits = OpTraits(tuple)
    operand_count: ClassVar[int]

    def accepts(self, *types: Any) -> bool:
        """Whether these operand types, followed by the result type, fit together."""
        raise NotImplementedError

    def verify_(self) -> None:
        types = (*self.operand_types, *self.result_types)
        counted = (len(self.operands), len(self.results)) == (self.operand_count, 1)
        if not counted or not self.accepts(*types):
            raise VerifyException(f"does not take the types {', '.join(map(str, types))}")

    def _print_operands(self, printer: Printer, suffix: str) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_ssa_value)
        printer.print_string(f" : {suffix}")

    @classmethod
    def _parse_operands(cls, parser: Parser) -> Any:
        operands = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, parser.parse_unresolved_operand
        )
        parser.parse_punctuation(":")
        return lambda *types: parser.resolve_operands(operands, types, parser.pos)


# For each cast: whether it takes a float, whether it gives one, and if it widens or narrows.
_CASTS = {
    "extsi": (False, False, 1),
    "extui": (False, False, 1),
    "trunci": (False, False, -1),
    "index_cast": (False, False, 0),
    "sitofp": (False, True, 0),
    "uitofp": (False, True, 0),
    "fptosi": (True, False, 0),
    "fptoui": (True, False, 0),
    "extf": (True, True, 1),
    "truncf": (True, True, -1),
}


class _CastOp(_LanewiseOp):
    operand_count = 1

    def accepts(self, *types: Any) -> bool:
        source, result = map(dtype_of, types)
        *floats, direction = _CASTS[self.name.removeprefix("arith.")]
        return (
            lanes_of(types[0]) == lanes_of(types[1])
            and [source.is_float, result.is_float] == floats
            and (direction == 0 or (result.bits - source.bits) * direction > 0)
            and [source, result].count(INDEX) == (self.name == "arith.index_cast")
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = cls._parse_operands(parser)(parser.parse_type())
        parser.parse_keyword("to")
        return cls.create(operands=operands, result_types=[parser.parse_type()])

    def print(self, printer: Printer) -> None:
        self._print_operands(printer, f"{self.operands[0].type} to {self.results[0].type}")


class _CompareOp(_LanewiseOp):
    operand_count = 2

    def accepts(self, *types: Any) -> bool:
        left, right, result = types
        return (
            left == right
            and dtype_of(left).is_float == (self.name == "arith.cmpf")
            and result == value_type(BOOL, lanes_of(left))
            and 0 <= integer_property(self, "predicate") < len(PREDICATES[self.name])
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        position, predicate = parser.pos, parser.parse_identifier()
        if predicate not in PREDICATES[cls.name]:
            parser.raise_error(f"'{predicate}' is not a predicate of {cls.name}", position)
        parser.parse_punctuation(",")
        resolve, type_ = cls._parse_operands(parser), parser.parse_type()
        return cls.create(
            operands=resolve(type_, type_),
            result_types=[value_type(BOOL, lanes_of(type_))],
            properties={"predicate": IntegerAttr(PREDICATES[cls.name].index(predicate), i64)},
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {predicate_of(self)},")
        self._print_operands(printer, str(self.operands[0].type))


class _SelectOp(_LanewiseOp):
    name = "arith.select"
    operand_count = 3

    def accepts(self, *types: Any) -> bool:
        conditions = (value_type(BOOL, 1), value_type(BOOL, lanes_of(types[1])))
        return types[0] in conditions and len(set(types[1:])) == 1

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        resolve = cls._parse_operands(parser)
        types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        *_, condition, result = (value_type(BOOL, 1), *types)
        return cls.create(operands=resolve(condition, result, result), result_types=[result])

    def print(self, printer: Printer) -> None:
        condition, result = self.operand_types[:2]
        self._print_operands(printer, f"{condition}, " * (lanes_of(condition) > 1) + str(result))


class _RemainderOp(_LanewiseOp):
    name = "arith.remf"
    operand_count = 2

    def accepts(self, *types: Any) -> bool:
        return len(set(types)) == 1 and dtype_of(types[0]).is_float

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        resolve, type_ = cls._parse_operands(parser), parser.parse_type()
        return cls.create(operands=resolve(type_, type_), result_types=[type_])

    def print(self, printer: Printer) -> None:
        self._print_operands(printer, str(self.results[0].type))


@irdl_op_definition
class _GatherOp(IRDLOperation):
    name = "vector.gather"
    base = operand_def(MemRefType)
    indices = var_operand_def(IndexType)
    offsets = operand_def(VectorType)
    mask = operand_def(VectorType)
    pass_thru = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format = (
        "$base `[` $indices `]` ` ` `[` $offsets `]` `,` $mask `,` $pass_thru attr-dict `:`"
        " type($base) `,` type($offsets) `,` type($mask) `,` type($pass_thru) `into` type($result)"
    )


@irdl_op_definition
class _PrefetchOp(IRDLOperation):
    """Only for reading data. It is a hint, so its address may be anywhere."""

    name = "memref.prefetch"
    memref = operand_def(MemRefType)
    indices = var_operand_def(IndexType)
    isWrite = prop_def(BoolAttr, default_value=BoolAttr.from_bool(False))
    localityHint = prop_def(IntegerAttr[I32])
    isDataCache = prop_def(BoolAttr, default_value=BoolAttr.from_bool(True))
    irdl_options = (ParsePropInAttrDict(),)
    assembly_format = (
        "$memref `[` $indices `]` `,` `read` `,` `locality` `<` $localityHint `>` `,` `data`"
        " attr-dict `:` type($memref)"
    )

    def verify_(self) -> None:
        if self.localityHint.value.data not in range(4):
            raise VerifyException("needs a locality from 0 to 3")


class _ExecuteRegionOp(scf.ExecuteRegionOp):
    """xDSL parses this op's attributes and then drops them."""

    def __init__(self, result_types: Any, region: Region, attr_dict: Any = None) -> None:
        super().__init__(result_types, region)
        self.attributes |= attr_dict or {}


class ParallelOp(scf.ParallelOp):
    """Adds MLIR's syntax for a loop without reductions; xDSL has only the generic one."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def bounds() -> Any:
            return parser.resolve_operands(
                parser.parse_op_args_list(), [IndexType()] * len(variables), parser.pos
            )

        variables = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: parser.parse_argument(expect_type=False)
        )
        _, lower = parser.parse_punctuation("="), bounds()
        _, upper = parser.parse_keyword("to"), bounds()
        _, steps = parser.parse_keyword("step"), bounds()
        body = parser.parse_region([variable.resolve(IndexType()) for variable in variables])
        op = cls(lower, upper, steps, body)
        op.attributes |= parser.parse_optional_attr_dict()
        return op

    def print(self, printer: Printer) -> None:
        lists = (self.body.block.args, self.lowerBound, self.upperBound, self.step)
        for keyword, values in zip((" ", " = ", " to ", " step "), lists):
            printer.print_string(keyword)
            printer.print_operands(values)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        printer.print_op_attributes(self.attributes)


def _completed(dialect: Dialect, *replacements: type[Operation]) -> Dialect:
    ops = {op.name: op for op in (*dialect.operations, *replacements)}
    return Dialect(dialect.name, list(ops.values()), list(dialect.attributes))


UPSTREAM = [
    Builtin,
    _completed(
        arith.Arith,
        _SelectOp,
        _RemainderOp,
        *(type("CastOp", (_CastOp,), {"name": f"arith.{name}"}) for name in _CASTS),
        *(type("CompareOp", (_CompareOp,), {"name": name}) for name in PREDICATES),
    ),
    _completed(scf.Scf, ParallelOp, _ExecuteRegionOp),
    _completed(vector.Vector, _GatherOp),
    cf.Cf,
    func.Func,
    linalg.Linalg,
    math.Math,
    _completed(memref.MemRef, _PrefetchOp),
    tensor.Tensor,
]
OPS = {op.name: op for dialect in UPSTREAM for op in dialect.operations}
