"""The types of the torch dialect, spelled as torch-mlir spells them."""

from functools import cache
from typing import ClassVar, NamedTuple

from xdsl.ir import Attribute, Data, TypeAttribute
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import DType

_QUANTIZED = {dtype.mlir: dtype for dtype in dtypes.STORAGE}


class TensorInfo(NamedTuple):
    sizes: tuple[int | None, ...] | None = None
    dtype: DType | None = None


class ValueTensorType(Data[TensorInfo], TypeAttribute):
    """`!torch.vtensor<[1,?,4],f32>`; `*` is an unknown rank and `unk` an unknown dtype."""

    name = "torch.vtensor"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> TensorInfo:
        def parse_size() -> int | None:
            if parser.parse_optional_punctuation("?"):
                return None
            return parser.parse_integer(False, False, " or '?' as a size")

        if not parser.parse_optional_punctuation("<"):
            return TensorInfo()
        sizes = None
        if not parser.parse_optional_punctuation("*"):
            sizes = tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parse_size))
        parser.parse_punctuation(",")
        position = parser.pos
        if parser.lexer.input.content.startswith("!", position):
            quantized = parser.parse_type()
            if str(quantized) not in _QUANTIZED:
                parser.raise_error(f"'{quantized}' is not an element type", position)
            parser.parse_punctuation(">")
            return TensorInfo(sizes, _QUANTIZED[str(quantized)])
        dtype = parser.parse_identifier(context_msg=" as the element type")
        if dtype != "unk" and dtype not in dtypes.BY_MLIR:
            known = ", ".join(dtypes.BY_MLIR)
            parser.raise_error(f"element type '{dtype}' is not one of {known}", position)
        parser.parse_punctuation(">")
        return TensorInfo(sizes, dtypes.BY_MLIR.get(dtype))

    def print_parameter(self, printer: Printer) -> None:
        sizes, dtype = self.data
        if sizes is not None or dtype is not None:
            listed = ",".join("?" if size is None else str(size) for size in sizes or ())
            shape = "*" if sizes is None else f"[{listed}]"
            printer.print_string(f"<{shape},{dtype.mlir if dtype else 'unk'}>")


class _Container(Data[Attribute], TypeAttribute):
    """A type around another, whose `!torch.` prefix is left out: `!torch.list<int>`."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Attribute:
        with parser.in_angle_brackets():
            if (spelled_out := parser.parse_optional_type()) and spelled_out.name in _BY_NAME:
                return spelled_out
            position = parser.pos
            name = (
                "none"
                if spelled_out
                else parser.parse_identifier(context_msg=" as the element type")
            )
            if f"torch.{name}" not in _BY_NAME:
                parser.raise_error(f"'{name}' is not a torch type", position)
            inner = _BY_NAME[f"torch.{name}"]
            return inner(inner.parse_parameter(parser))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{str(self.data).removeprefix('!torch.')}>")


class ListType(_Container):
    name = "torch.list"


class OptionalType(_Container):
    name = "torch.optional"


class _Plain(Data[None], TypeAttribute):
    name: ClassVar[str]

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> None:
        return None

    def print_parameter(self, printer: Printer) -> None:
        pass


def _plain(name: str) -> _Plain:
    instance: _Plain = type(name, (_Plain,), {"name": f"torch.{name}"})(None)
    return instance


PLAIN = {name: _plain(name) for name in ("int", "float", "bool", "number", "str", "Device", "none")}
INT, FLOAT, BOOL, NUMBER, STR, DEVICE, NONE = PLAIN.values()
NUMBERS = (INT, FLOAT, BOOL)
ANY_TENSOR = ValueTensorType(TensorInfo())

TYPES: list[type[Attribute]] = [ValueTensorType, ListType, OptionalType, *map(type, PLAIN.values())]
TYPES += [type(_plain(dtype.name)) for dtype in dtypes.STORAGE]
_BY_NAME = {type_.name: type_ for type_ in TYPES if issubclass(type_, Data)}


def is_kind_of(type_: Attribute, general: Attribute) -> bool:
    """Whether a value of `type_` may pass for one of `general`, whatever its sizes and dtype."""
    if isinstance(general, OptionalType):
        inner = type_.data if isinstance(type_, OptionalType) else type_
        return inner == NONE or is_kind_of(inner, general.data)
    if isinstance(general, ListType):
        return isinstance(type_, ListType) and is_kind_of(type_.data, general.data)
    return type(type_) is type(general) or (general == NUMBER and type_ in NUMBERS)


def fits(type_: Attribute, schema_type: str) -> bool:
    """Whether a value of `type_` may be passed where a schema says `schema_type`."""
    if schema_type in ("t", "t[]"):
        return schema_type == "t" or isinstance(type_, ListType)
    return is_kind_of(type_, from_schema(schema_type))


@cache
def from_schema(schema_type: str) -> Attribute:
    """The most general type that a schema's type stands for."""
    if schema_type.endswith("?"):
        return OptionalType(from_schema(schema_type[:-1]))
    if schema_type.endswith("[]"):
        return ListType(from_schema(schema_type[:-2]))
    return ANY_TENSOR if schema_type == "Tensor" else PLAIN.get(schema_type, NUMBER)
