"""The operations of the torch dialect, in torch-mlir's syntax.

All aten ops share one syntax, and are told apart by `target`, the key to their schema, shape rule
and lowering. An op without a schema still parses, so that it can be reported by name.
"""

from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from functools import cache
from typing import Any, ClassVar, Self, TypeVar

from xdsl.dialects.builtin import (
    AffineMapAttr,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    f64,
    i1,
    i64,
)
from xdsl.ir import Attribute, Dialect, Operation, OpTraits, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.traits import EffectInstance, IsTerminator, MemoryEffect
from xdsl.utils.exceptions import VerifyException

from torchloom.dialects import torch_types as types
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.schemas import SCHEMAS
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules import OPS

Op = TypeVar("Op", bound=Operation)


def _full_name(target: str) -> str:
    return f"torch.{SCHEMAS[target].text.partition('(')[0].replace('::', '.')}"


_TARGETS = {_full_name(target): target for target in SCHEMAS}


class _KnownOpsArePure(MemoryEffect):
    """An op that we do not know might write to its operands, and one without results checks."""

    @classmethod
    def get_effects(cls, op: Operation) -> AbstractSet[EffectInstance] | None:
        assert isinstance(op, TorchOp)
        is_known = op.target in SCHEMAS or OPS[op.target].rule is not None
        return frozenset() if is_known and op.results else None


class TorchOp(Operation):
    """`torch.aten.name %a, %b : A, B -> Result`"""

    traits = OpTraits(lambda: (_KnownOpsArePure(),))
    arity: ClassVar[tuple[int | None, int | None]] = (None, None)
    payload: ClassVar[dict[str, type[Attribute]]] = {}

    @property
    def spelling(self) -> str:
        """The op's name in diagnostics."""
        return self.name

    @property
    def target(self) -> str:
        """Empty for an op that we lack."""
        if self.spelling == self.name and self.name in _OWN_SYNTAX:
            return self.name.removeprefix("torch.")
        return _TARGETS.get(self.spelling, "")

    def attribute_arguments(self) -> list[Any]:
        """What the op's rule takes after its operands."""
        return []

    def verify_(self) -> None:
        if self.successors or (self.regions and not self.spelling.startswith("onnx.")):
            raise VerifyException("is not supported with regions or successors")
        schema = SCHEMAS.get(self.target)
        counts = (len(schema.parameters), len(schema.results)) if schema else self.arity
        sides = {"operands": self.operands, "results": self.results}
        for (what, values), expected in zip(sides.items(), counts):
            if expected not in (None, len(values)):
                raise VerifyException(f"expects {expected} {what}, but has {len(values)}")
        for name, kind in self.payload.items():
            if not isinstance(self.properties.get(name), kind):
                raise VerifyException(f"needs a property '{name}' of kind {kind.name}")
        if schema:
            for (name, wanted), operand in zip(schema.parameters, self.operands):
                _expect_type(f"operand '{name}'", operand, wanted)
            is_masked = any(name == "output_mask" for name, _ in schema.parameters)
            for wanted, result in zip(schema.results, self.results):
                _expect_type("result", result, wanted + "?" * is_masked)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands, attributes = parse_operands(parser), parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        position = parser.pos
        operand_types = parse_types(parser) if operands else []
        has_results = not operands or parser.parse_optional_punctuation("->")
        return cls.create(
            operands=parser.resolve_operands(operands, operand_types, position),
            result_types=parse_types(parser) if has_results else [],
            attributes=attributes,
        )

    def print(self, printer: Printer) -> None:
        self._print_operands(printer)
        printer.print_list(self.operand_types, printer.print_attribute)
        printer.print_string(" -> " if self.operands and self.results else "")
        printer.print_list(self.result_types, printer.print_attribute)

    def _print_operands(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_ssa_value)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")


def _expect_type(what: str, value: SSAValue, schema_type: str) -> None:
    if not types.fits(value.type, schema_type):
        raise VerifyException(f"{what} must be {schema_type}, but is {value.type}")


def parse_operands(parser: Parser) -> list[UnresolvedOperand]:
    operands = parser.parse_optional_undelimited_comma_separated_list(
        parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
    )
    return operands or []


def parse_types(parser: Parser) -> Sequence[Attribute]:
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)


class ListConstructOp(TorchOp):
    """`torch.prim.ListConstruct %a, %b : (A, B) -> List`"""

    name = "torch.prim.ListConstruct"
    arity = (None, 1)

    def verify_(self) -> None:
        super().verify_()
        if not isinstance(result := self.results[0].type, types.ListType):
            raise VerifyException(f"must make a list, not {result}")
        for item in self.operand_types:
            if not types.is_kind_of(item, result.data):
                raise VerifyException(f"cannot put {item} in {result}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return _parse_functional_type(cls, parser, parse_operands(parser), {})

    def print(self, printer: Printer) -> None:
        self._print_operands(printer)
        printer.print_function_type(self.operand_types, self.result_types)


class ListUnpackOp(TorchOp):
    """`torch.prim.ListUnpack %list : List -> A, B`"""

    name = "torch.prim.ListUnpack"
    arity = (1, None)

    def verify_(self) -> None:
        super().verify_()
        _expect_type("operand", self.operands[0], "t[]")


class OperatorOp(TorchOp):
    """`torch.operator "torch.aten.name"(%a, %b) : (A, B) -> Result`"""

    name = "torch.operator"
    payload: ClassVar = {"name": StringAttr}

    @property
    def spelling(self) -> str:
        name = self.properties.get("name")
        return name.data if isinstance(name, StringAttr) else self.name

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = StringAttr(parser.parse_str_literal())
        op = _parse_functional_type(cls, parser, parser.parse_op_args_list(), {"name": name})
        regions = parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_region, parser.parse_region
        )
        for region in regions or ():
            op.add_region(region)
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_string_literal(self.spelling)
        printer.print_operands(self.operands)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_function_type(self.operand_types, self.result_types)
        printer.print_string(" " if self.regions else "")
        printer.print_list(self.regions, printer.print_region)


class TerminatorOp(TorchOp):
    """`torch.operator_terminator %a, %b : A, B` ends the subgraph of an ONNX operator."""

    name = "torch.operator_terminator"
    traits = OpTraits(lambda: (IsTerminator(),))
    arity = (None, 0)


def _parse_functional_type(
    cls: type[Op],
    parser: Parser,
    operands: list[UnresolvedOperand],
    properties: dict[str, Attribute],
) -> Op:
    attributes = parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    position, signature = parser.pos, parser.parse_function_type()
    return cls.create(
        operands=parser.resolve_operands(operands, signature.inputs.data, position),
        result_types=signature.outputs.data,
        properties=properties,
        attributes=attributes,
    )


class CastOp(TorchOp):
    """`torch.tensor_static_info_cast %a : A to B`"""

    name = "torch.tensor_static_info_cast"
    arity = (1, 1)

    def verify_(self) -> None:
        super().verify_()
        source, result = self.operands[0].type, self.results[0].type
        if not types.is_kind_of(source, result):
            raise VerifyException(f"cannot cast {source} to {result}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operand = parser.parse_unresolved_operand()
        parser.parse_punctuation(":")
        source = parser.resolve_operand(operand, parser.parse_type())
        parser.parse_keyword("to")
        return cls.create(operands=[source], result_types=[parser.parse_type()])

    def print(self, printer: Printer) -> None:
        self._print_operands(printer)
        printer.print_string(f"{self.operands[0].type} to {self.results[0].type}")


class DerefineOp(CastOp):
    name = "torch.derefine"


class _PlainPayloadOp(TorchOp):
    def attribute_arguments(self) -> list[Any]:
        return [python_value(self.properties[name]) for name in self.payload]


class AssertOp(_PlainPayloadOp):
    """`torch.runtime.assert %condition, "message"`"""

    name = "torch.runtime.assert"
    arity = (1, 0)
    payload: ClassVar = {"message": StringAttr}

    def verify_(self) -> None:
        super().verify_()
        _expect_type("operand", self.operands[0], "bool")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition = parser.parse_operand(types.BOOL)
        parser.parse_punctuation(",")
        message = StringAttr(parser.parse_str_literal())
        return cls.create(operands=[condition], properties={"message": message})

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.operands[0])
        printer.print_string(f", {self.properties['message']}")


class SymbolicIntOp(_PlainPayloadOp):
    """`torch.symbolic_int "s0" {min_val = 2, max_val = 8} : !torch.int`

    It and `BindShapeOp` record what `torch.export` assumed about dynamic sizes.
    """

    name = "torch.symbolic_int"
    arity = (0, 1)
    payload: ClassVar = {"symbol_name": StringAttr, "min_val": IntegerAttr, "max_val": IntegerAttr}

    def verify_(self) -> None:
        super().verify_()
        if not all(isinstance(use.operation, BindShapeOp) for use in self.results[0].uses):
            raise VerifyException(f"may be used only by '{BindShapeOp.name}'")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name, limits = StringAttr(parser.parse_str_literal()), parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        properties = {"symbol_name": name, **limits}
        return cls.create(result_types=[parser.parse_type()], properties=properties)

    def print(self, printer: Printer) -> None:
        name, (_, low, high) = self.properties["symbol_name"], self.attribute_arguments()
        limits = f"min_val = {low}, max_val = {high}"
        printer.print_string(f" {name} {{{limits}}} : {self.results[0].type}")


class BindShapeOp(TorchOp):
    """`torch.bind_symbolic_shape %x, [%s0], affine_map<()[s0] -> (s0, 3)> : Tensor`"""

    name = "torch.bind_symbolic_shape"
    arity = (None, 0)
    payload: ClassVar = {"shape_expressions": AffineMapAttr}

    @property
    def sizes(self) -> AffineMap:
        attribute = self.properties["shape_expressions"]
        assert isinstance(attribute, AffineMapAttr)
        return attribute.data

    def verify_(self) -> None:
        super().verify_()
        are_symbols = all(isinstance(x.owner, SymbolicIntOp) for x in self.operands[1:])
        if not self.operands or not are_symbols:
            raise VerifyException("expects a tensor and its symbols")
        _expect_type("operand", self.operands[0], "Tensor")
        if (self.sizes.num_dims, self.sizes.num_symbols) != (0, len(self.operands) - 1):
            raise VerifyException(f"needs a map of just {len(self.operands) - 1} symbols")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        tensor, _ = parser.parse_unresolved_operand(), parser.parse_punctuation(",")
        symbols = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_operand)
        _, sizes = parser.parse_punctuation(","), parser.parse_attribute()
        parser.parse_punctuation(":")
        operands = [parser.resolve_operand(tensor, parser.parse_type()), *symbols]
        return cls.create(operands=operands, properties={"shape_expressions": sizes})

    def print(self, printer: Printer) -> None:
        tensor, *symbols = self.operands
        printer.print_string(" ")
        printer.print_ssa_value(tensor)
        printer.print_string(", [")
        printer.print_list(symbols, printer.print_ssa_value)
        printer.print_string(f"], {self.properties['shape_expressions']} : {tensor.type}")


class LiteralOp(TorchOp):
    """`torch.vtensor.literal(dense<1.0> : tensor<2xf32>) : !torch.vtensor<[2],f32>`"""

    name = "torch.vtensor.literal"
    arity = (0, 1)
    payload: ClassVar = {"value": DenseIntOrFPElementsAttr}

    @property
    def value(self) -> DenseIntOrFPElementsAttr[Any]:
        value = self.properties["value"]
        assert isinstance(value, DenseIntOrFPElementsAttr)
        return value

    def verify_(self) -> None:
        super().verify_()
        dtype_of(self.value.type)  # It rejects the element types that we lack.

    def attribute_arguments(self) -> list[Any]:
        return [Ranked(self.value.get_shape(), dtype_of(self.value.type))]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with parser.in_parens():
            value = parser.parse_attribute()
        parser.parse_punctuation(":")
        return cls.create(result_types=[parser.parse_type()], properties={"value": value})

    def print(self, printer: Printer) -> None:
        with printer.in_parens():
            printer.print_attribute(self.value)
        printer.print_string(f" : {self.results[0].type}")


def python_value(attribute: Attribute) -> bool | int | float | str:
    if isinstance(attribute, IntegerAttr):
        return bool(attribute.value.data) if attribute.type == i1 else attribute.value.data
    if isinstance(attribute, FloatAttr):
        return attribute.value.data
    assert isinstance(attribute, StringAttr)
    return attribute.data


class ConstantOp(_PlainPayloadOp):
    """`torch.constant.int 1`, and likewise `float`, `bool`, `str`, `device` and `none`."""

    arity = (0, 1)
    result_type: ClassVar[Attribute]

    @classmethod
    def of(cls, value: bool | int | float | str | None) -> Self:
        properties: dict[str, Attribute] = {}
        if isinstance(value, str):
            properties["value"] = StringAttr(value)
        elif cls.result_type == types.FLOAT and value is not None:
            properties["value"] = FloatAttr(value, f64)
        elif value is not None:
            properties["value"] = IntegerAttr(int(value), i1 if isinstance(value, bool) else i64)
        return cls.create(result_types=[cls.result_type], properties=properties)

    def verify_(self) -> None:
        super().verify_()
        if self.results[0].type != self.result_type:
            raise VerifyException(f"must give {self.result_type}, not {self.results[0].type}")
        for value in self.attribute_arguments():
            if isinstance(value, bool) != (self.result_type == types.BOOL):
                raise VerifyException(f"cannot have the value {self.properties['value']}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        if cls.result_type == types.FLOAT:
            position, number = parser.pos, parser.parse_number()
            if parser.lexer.input.content.startswith("0x", position):
                number = f64.unpack(int(number).to_bytes(8, "little"), 1)[0]
            return cls.of(number)
        if cls.result_type == types.INT:
            position, number = parser.pos, parser.parse_integer(allow_boolean=False)
            if not -(2**63) <= number < 2**63:
                parser.raise_error(f"{number} does not fit in 64 bits", position)
            return cls.of(number)
        if cls.result_type == types.BOOL:
            return cls.of(parser.parse_boolean())
        return cls.of(parser.parse_str_literal() if cls.payload else None)

    def print(self, printer: Printer) -> None:
        for name in self.payload:
            text = str(self.properties[name])
            printer.print_string(" " + text.removesuffix(" : i64").removesuffix(" : f64"))


def _constant_op(
    kind: str, result_type: Attribute, *attribute: type[Attribute]
) -> type[ConstantOp]:
    payload = dict(zip(["value"], attribute))
    fields = {"name": f"torch.constant.{kind}", "result_type": result_type, "payload": payload}
    return type(f"Constant{kind.title()}Op", (ConstantOp,), fields)


CONSTANT_OPS = {
    "int": _constant_op("int", types.INT, IntegerAttr),
    "float": _constant_op("float", types.FLOAT, FloatAttr),
    "bool": _constant_op("bool", types.BOOL, IntegerAttr),
    "str": _constant_op("str", types.STR, StringAttr),
    "device": _constant_op("device", types.DEVICE, StringAttr),
    "NoneType": _constant_op("none", types.NONE),
}


_CLASSES: list[type[TorchOp]] = [
    AssertOp,
    BindShapeOp,
    CastOp,
    DerefineOp,
    ListConstructOp,
    ListUnpackOp,
    LiteralOp,
    OperatorOp,
    SymbolicIntOp,
    TerminatorOp,
    *CONSTANT_OPS.values(),
]
_OWN_SYNTAX = {op.name: op for op in _CLASSES}


def is_known_op(name: str) -> bool:
    return name in _TARGETS or name in _OWN_SYNTAX


@cache
def op_class(name: str) -> type[TorchOp]:
    """The class of the op with this full name."""
    return _OWN_SYNTAX.get(name) or type("AtenOp", (TorchOp,), {"name": name})


def create_op(target: str, operands: Sequence[SSAValue], results: Sequence[Attribute]) -> TorchOp:
    """An op by its target, spelled as torch-mlir would spell it."""
    name, schema = _full_name(target), SCHEMAS[target]
    # torch-mlir's own ops take no bool where PyTorch's take any number.
    pairs = zip(schema.parameters, operands)
    has_bool = any(p.type.startswith("Scalar") and x.type == types.BOOL for p, x in pairs)
    if schema.is_operator or has_bool:
        return create_operator(name, operands, results)
    return op_class(name).create(operands=operands, result_types=results)


def create_operator(
    name: str, operands: Sequence[SSAValue], results: Sequence[Attribute]
) -> TorchOp:
    properties = {"name": StringAttr(name)}
    return OperatorOp.create(operands=operands, result_types=results, properties=properties)


TORCH = Dialect("torch", list(_CLASSES), types.TYPES)
