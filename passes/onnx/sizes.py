"""Aten's arithmetic on single elements that are symbolic: sizes, and floats made from them."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torchloom.shape_lib import numbers
from torchloom.shape_lib.dtypes import BOOL, DType
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    Real,
    all_of,
    any_of,
    ceil_div,
    choose,
    maximum,
    minimum,
    negate,
    real,
    surely,
    terms,
)


class NotKnownError(Exception):
    """The elements cannot be computed exactly until run time."""


def _size_quotient(a: Dim, b: Dim, rounding: str | None) -> Dim:
    if rounding != "trunc" or not surely(b > 0):
        raise NotKnownError
    return choose(a >= 0, a // b, -(-a // b))


def _size_remainder(a: Dim, b: Dim) -> Dim:
    if not surely(b > 0):
        raise NotKnownError
    return a % b


ON_SIZES: dict[str, Callable[..., Any]] = {
    "add.Tensor": lambda a, b, alpha: a + b * alpha,
    "sub.Tensor": lambda a, b, alpha: a - b * alpha,
    "mul.Tensor": operator.mul,
    "div.Tensor_mode": _size_quotient,
    "remainder.Tensor": _size_remainder,
    "neg": operator.neg,
    "abs": lambda x: maximum(x, -x),
    "minimum": minimum,
    "maximum": maximum,
    "eq.Tensor": numbers.same,
    "lt.Tensor": operator.lt,
    "le.Tensor": operator.le,
    "gt.Tensor": operator.gt,
    "ge.Tensor": operator.ge,
    "logical_not": negate,
    "logical_and": all_of,
    "logical_or": any_of,
    "where.self": choose,
}


def _magnitude(x: Dim) -> float:
    """A limit on the absolute value of `x`, for sizes below 2**18."""
    if isinstance(x, int):
        return abs(x)
    if x.op == "sum":
        return sum(abs(c) * math.prod(map(_magnitude, m)) for m, c in terms(x).items())
    if x.op == "floordiv":
        dividend, divisor = x.args
        return _magnitude(dividend) / (divisor if isinstance(divisor, int) else 1) + 1
    return max(map(_magnitude, x.args[-2:])) if x.op in ("min", "max", "choose") else 2**18


class _Ratio(NamedTuple):
    """The float `units / parts`, which float32 holds exactly for sizes below 2**18.

    A `Real` is a float64, so it matches float32 arithmetic only while that does not round.
    """

    units: Dim
    parts: int  # a power of two

    @classmethod
    def of(cls, x: Float) -> "_Ratio":
        match x:
            case Real(op="float", args=[units]):
                return cls(units, 1)
            case Real(op="mul", args=[Real(args=[units]), step]):
                return cls(units, int(1 / step))
            case float() if math.isfinite(x) and x * 64 % 1 == 0:
                return cls(*x.as_integer_ratio())
        raise NotKnownError

    def value(self) -> Float:
        if _magnitude(self.units) > 2**24:
            raise NotKnownError
        whole = real("float", self.units)
        return whole if self.parts == 1 else real("mul", whole, 1 / self.parts)

    def plus(self, other: "_Ratio", sign: int) -> "_Ratio":
        parts = max(self.parts, other.parts)
        ours, theirs = (x.units * (parts // x.parts) for x in (self, other))
        return _Ratio(ours + theirs * sign, parts)

    def over(self, other: "_Ratio") -> "_Ratio":
        if not isinstance(other.units, int) or other.units not in (1, 2, 4, 8, 16, 32, 64):
            raise NotKnownError
        return _Ratio(self.units * other.parts, self.parts * other.units)

    def clamped(self, low: "_Ratio | None", high: "_Ratio | None") -> "_Ratio":
        if any(x and x.parts != 1 for x in (self, low, high)):
            raise NotKnownError
        units = maximum(self.units, low.units) if low else self.units
        return _Ratio(minimum(units, high.units) if high else units, 1)


def _exactly(function: Callable[..., _Ratio]) -> Callable[..., Float]:
    def on_reals(*arguments: Any) -> Float:
        return function(*(_Ratio.of(x) if isinstance(x, Float) else x for x in arguments)).value()

    return on_reals


ON_REALS: dict[str, Callable[..., Any]] = {
    "add.Tensor": _exactly(_Ratio.plus),
    "sub.Tensor": _exactly(lambda a, b, alpha: a.plus(b, -alpha)),
    "mul.Tensor": _exactly(lambda a, b: _Ratio(a.units * b.units, a.parts * b.parts)),
    "div.Tensor": _exactly(_Ratio.over),
    "clamp": _exactly(_Ratio.clamped),
    "maximum": _exactly(lambda a, b: a.clamped(b, None)),
    "minimum": _exactly(lambda a, b: a.clamped(None, b)),
    "floor": _exactly(lambda x: _Ratio(x.units // x.parts, 1)),
    "ceil": _exactly(lambda x: _Ratio(ceil_div(x.units, x.parts), 1)),
}


def _truncated(x: Float) -> Dim:
    return _size_quotient(*_Ratio.of(x), "trunc")


def conversion(source: DType, dtype: DType) -> Callable[[Any], Any]:
    if dtype is BOOL and not source.is_float:
        return numbers.truth
    if source is BOOL and not dtype.is_float:
        return numbers.number
    if dtype.bits < 32 or source is BOOL:
        raise NotKnownError
    if dtype.is_float:
        return _exactly(lambda n: n if source.is_float else _Ratio(n, 1))
    return _truncated if source.is_float else lambda n: n
