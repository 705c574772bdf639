"""Run-time numbers: a scalar, or a vector of them, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import INDEX
from torchloom.dialects.upstream import PREDICATES
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from torchloom.shape_lib.symbolic import Cond, Node


class Builder(Protocol):
    """What a value needs of the `Arithmetic` that made it."""

    @property
    def apply(self) -> Callable[..., Value]: ...
    @property
    def emit(self) -> Callable[..., Value]: ...
    def constant(self, number: float, dtype: DType) -> Value: ...
    def value(self, x: Number, dtype: DType) -> Value: ...
    def multiply_add(self, a: Value, b: Number, c: Number) -> Value: ...
    def select(self, condition: Value | Cond | bool, a: Number, b: Number) -> Value: ...


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value. A scalar that meets a vector is broadcast; dtypes must agree.

    `==` is identity, as for any Python object: compare numbers with `eq` and `ne`.
    """

    builder: Builder
    ssa: SSAValue
    dtype: DType
    lanes: int
    depth: int  # of the scope that defines it

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth until the program runs: use select or when")

    def _named(self, floating: str, signed: str, unsigned: str | None = None) -> str:
        if self.dtype.is_float:
            return floating
        return unsigned if unsigned and self.dtype.is_unsigned else signed

    def _arith(self, other: Number, *names: str) -> Value:
        return self.builder.apply(f"arith.{self._named(*names)}", self, other)

    def _lift(self, other: Number) -> Value:
        return self.builder.value(other, self.dtype)

    def __add__(self, other: Number) -> Value:
        return self | other if self.dtype is BOOL else self._arith(other, "addf", "addi")

    def __sub__(self, other: Number) -> Value:
        return self._arith(other, "subf", "subi")

    def __mul__(self, other: Number) -> Value:
        return self & other if self.dtype is BOOL else self._arith(other, "mulf", "muli")

    def __truediv__(self, other: Number) -> Value:
        """Integers divide toward zero."""
        return self._arith(other, "divf", "divsi", "divui")

    def remainder(self, other: Number) -> Value:
        """What `/` leaves, with the sign of `self`, as C's `%` and `fmod`."""
        return self._arith(other, "remf", "remsi", "remui")

    def __radd__(self, other: Number) -> Value:
        return self._lift(other) + self

    def __rsub__(self, other: Number) -> Value:
        return self._lift(other) - self

    def __rmul__(self, other: Number) -> Value:
        return self._lift(other) * self

    def __rtruediv__(self, other: Number) -> Value:
        return self._lift(other) / self

    def __neg__(self) -> Value:
        return self.builder.apply("arith.negf", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Value:
        if self.dtype.is_unsigned:
            return self
        return self.builder.apply(self._named("math.absf", "math.absi"), self)

    def __and__(self, other: Number) -> Value:
        return self._arith(other, "", "andi")

    def __or__(self, other: Number) -> Value:
        return self._arith(other, "", "ori")

    def __xor__(self, other: Number) -> Value:
        return self._arith(other, "", "xori")

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Number) -> Value:
        return self._arith(other, "", "shli")

    def __rshift__(self, other: Number) -> Value:
        return self._arith(other, "", "shrsi", "shrui")

    def minimum(self, other: Number) -> Value:
        """NaN if either is."""
        return self._arith(other, "minimumf", "minsi", "minui")

    def maximum(self, other: Number) -> Value:
        """NaN if either is."""
        return self._arith(other, "maximumf", "maxsi", "maxui")

    def clamp(self, low: Number, high: Number) -> Value:
        return self.maximum(low).minimum(high)

    def math(self, function: str, *others: Number) -> Value:
        """A function of the math dialect: `x.math("floor")`."""
        return self.builder.apply(f"math.{function}", self, *others)

    def _compare(self, other: Number, *predicates: str) -> Value:
        name = self._named("arith.cmpf", "arith.cmpi")
        predicate = IntegerAttr(PREDICATES[name].index(self._named(*predicates)), i64)
        return self.builder.apply(name, self, other, result=BOOL, predicate=predicate)

    def eq(self, other: Number) -> Value:
        return self._compare(other, "oeq", "eq")

    def ne(self, other: Number) -> Value:
        return self._compare(other, "une", "ne")

    def __lt__(self, other: Number) -> Value:
        return self._compare(other, "olt", "slt", "ult")

    def __le__(self, other: Number) -> Value:
        return self._compare(other, "ole", "sle", "ule")

    def __gt__(self, other: Number) -> Value:
        return self._compare(other, "ogt", "sgt", "ugt")

    def __ge__(self, other: Number) -> Value:
        return self._compare(other, "oge", "sge", "uge")

    def is_nan(self) -> Value:
        return self.ne(self)

    def _cast(self, name: str, dtype: DType) -> Value:
        return self.builder.emit(f"arith.{name}", [self], dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Value:
        return self._cast("bitcast", dtype)

    def to(self, dtype: DType) -> Value:
        """Converts as PyTorch does: 16-bit floats through float32, and integers wrap."""
        source = self.dtype
        if source is dtype:
            return self
        if dtype is BOOL:
            return self.ne(0)
        if INDEX in (source, dtype):
            if {source, dtype} & {INT32, INT64}:
                return self._cast("index_cast", dtype)
            return self.to(INT64).to(dtype)
        if FLOAT32 not in (source, dtype) and (source.widened, dtype.widened) != (source, dtype):
            return self.to(FLOAT32).to(dtype)
        if source.is_float and dtype.is_float:
            return self._cast("extf" if dtype.bits > source.bits else "truncf", dtype)
        if source.is_float:
            return self._cast("fptosi", dtype if dtype.bits >= 32 else INT32).to(dtype)
        if dtype.is_float:
            return self._cast(self._named("", "sitofp", "uitofp"), dtype)
        if dtype.bits == source.bits:
            return replace(self, dtype=dtype)
        widening = self._named("", "extsi", "extui")
        return self._cast(widening if dtype.bits > source.bits else "trunci", dtype)


Number: TypeAlias = Value | Node | float
"""What may be combined with a `Value`. Anything but another `Value` takes on its dtype."""
