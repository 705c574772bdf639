"""Writes LLVM IR as text: types, constants, instructions and blocks."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Attribute

from torchloom.dialects.builtin_types import dtype_of, lanes_of
from torchloom.shape_lib.dtypes import DType

_FLOATS = {32: "float", 64: "double"}
_UNLIKELY = '!{!"branch_weights", i32 1, i32 999}'
LIKELY = '!{!"branch_weights", i32 1000, i32 1}'
_MANGLED = {"half": "f16", "float": "f32", "double": "f64"}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)

    @property
    def mangled(self) -> str:
        return f"v{self.lanes}" * (self.lanes > 1) + _MANGLED.get(self.element, self.element)


I1, I32, I64, POINTER, VOID = map(Type, ("i1", "i32", "i64", "ptr", "void"))


class Operand(NamedTuple):
    type: Type
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def element_name(dtype: DType) -> str:
    """16-bit floats are only ever stored or converted, so they are integers to LLVM."""
    return _FLOATS[dtype.bits] if dtype.is_float and dtype.bits > 16 else f"i{dtype.bits}"


def llvm_type(type_: Attribute) -> Type:
    if isinstance(type_, MemRefType):
        return POINTER
    return Type(element_name(dtype_of(type_)), lanes_of(type_))


def literal(type_: Type, number: float) -> Operand:
    """`number` in every lane."""
    text = (
        f"0x{struct.pack('>d', number).hex().upper()}"
        if type_.element in _MANGLED
        else str(int(number))
    )
    return Operand(type_, text if type_.lanes == 1 else f"splat ({type_.element} {text})")


def literal_of(type_: Type, array: NDArray[Any]) -> Operand:
    numbers = (array.view(np.int16) if type_.element == "i16" else array).ravel().tolist()
    if len(set(map(repr, numbers))) == 1:
        return literal(type_, numbers[0])
    return Operand(type_, f"<{', '.join(str(literal(Type(type_.element), n)) for n in numbers)}>")


def bytes_constant(name: str, data: Any, alignment: int = 1) -> str:
    escaped = "\\" * bool(len(data)) + memoryview(data).hex("\\")
    return f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align {alignment}'


class FunctionWriter:
    """`declarations` is shared by the functions of a module."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations
        self.lines = ["entry:"]
        self.block = "entry"
        self._numbers = itertools.count()

    def fresh(self, stem: str = "%v") -> str:
        return f"{stem}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, type_: Type, instruction: str) -> Operand:
        self.do(f"{(name := self.fresh())} = {instruction}")
        return Operand(type_, name)

    def start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def binary(self, opcode: str, a: Operand, b: Operand | float) -> Operand:
        other = b if isinstance(b, Operand) else literal(a.type, b)
        return self.let(
            a.type.of("i1") if "cmp" in opcode else a.type, f"{opcode} {a}, {other.text}"
        )

    def cast(self, opcode: str, x: Operand, element: str) -> Operand:
        return self.let(x.type.of(element), f"{opcode} {x} to {x.type.of(element)}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.let(a.type, f"select {condition}, {a}, {b}")

    def extract(self, x: Operand, lane: int) -> Operand:
        return (
            x
            if x.type.lanes == 1
            else self.let(Type(x.type.element), f"extractelement {x}, i64 {lane}")
        )

    def bitcast(self, x: Operand, type_: Type) -> Operand:
        return self.let(type_, f"bitcast {x} to {type_}")

    def shuffle(self, a: Operand, b: Operand, picks: Sequence[int]) -> Operand:
        mask = literal_of(Type("i32", len(picks)), np.array(picks))
        return self.let(Type(a.type.element, len(picks)), f"shufflevector {a}, {b}, {mask}")

    def split(self, x: Operand, lanes: int) -> list[Operand]:
        """The vectors of `lanes` that `x` consists of."""
        starts = range(0, x.type.lanes, lanes)
        return [self.shuffle(x, x, range(n, n + lanes)) for n in starts] if len(starts) > 1 else [x]

    def joined(self, parts: Sequence[Operand]) -> Operand:
        """Undoes `split`, for a number of parts that is a power of two."""
        while len(parts) > 1:
            picks = range(2 * parts[0].type.lanes)
            parts = [self.shuffle(a, b, picks) for a, b in zip(parts[::2], parts[1::2])]
        return parts[0]

    def assemble(self, lanes: Sequence[Operand]) -> Operand:
        result = Operand(Type(lanes[0].type.element, len(lanes)), "poison")
        for n, lane in enumerate(lanes):
            result = (
                lane
                if len(lanes) == 1
                else self.let(result.type, f"insertelement {result}, {lane}, i64 {n}")
            )
        return result

    def offset(self, pointer: Operand, element: str, by: Operand | int) -> Operand:
        index = by if isinstance(by, Operand) else literal(I64, by)
        return self.let(index.type.of("ptr"), f"getelementptr {element}, {pointer}, {index}")

    def stack_memory(self, type_: Type) -> Operand:
        self.lines.insert(1, f"  {(name := self.fresh())} = alloca {type_}")
        return Operand(POINTER, name)

    def field(self, record: Type, pointer: Operand, n: int) -> Operand:
        return self.let(POINTER, f"getelementptr {record}, {pointer}, i32 0, i32 {n}")

    def call(self, result: Type, callee: str, *arguments: Operand, flags: str = "") -> Operand:
        instruction = f"call {flags}{result} {callee}({', '.join(map(str, arguments))})"
        if result == VOID:
            self.do(instruction)
            return Operand(VOID, "")
        return self.let(result, instruction)

    def external(self, result: Type, name: str, *arguments: Operand, flags: str = "") -> Operand:
        """Calls an intrinsic or a function of the C library."""
        types = ", ".join(str(argument.type) for argument in arguments)
        self.declarations[name] = f"declare {result} @{name}({types}) nounwind"
        return self.call(result, f"@{name}", *arguments, flags=flags)

    def intrinsic(self, name: str, *arguments: Operand, flags: str = "") -> Operand:
        type_ = arguments[0].type
        return self.external(type_, f"llvm.{name}.{type_.mangled}", *arguments, flags=flags)

    @contextmanager
    def only_if(self, condition: Operand, weights: str = "") -> Iterator[None]:
        then, rest = self.fresh("then"), self.fresh("rest")
        self.do(f"br {condition}, label %{then}, label %{rest}{weights}")
        self.start(then)
        yield
        if not self.lines[-1].startswith("  ret"):
            self.do(f"br label %{rest}")
        self.start(rest)

    def rarely(self, condition: Operand) -> AbstractContextManager[None]:
        return self.only_if(condition, f", !prof {_UNLIKELY}")

    def definition(self, header: str) -> str:
        return "\n".join([f"define {header} {{", *self.lines, "}"])
