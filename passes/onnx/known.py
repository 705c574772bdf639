"""Tensors whose elements are known while converting: weights, and what ONNX computes from shapes.

Aten ops on them are evaluated here, so that a size stays a number or a `Dim` on its way through
`Shape`, `Gather` and `Concat`, and a weight stays a constant through a transpose or a cast.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import BOOL, INT64, DType
from torchloom.shape_lib.meta import Ranked, TensorMeta
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    Node,
    Real,
    ceil_div,
    choose,
    equal,
    maximum,
    minimum,
    negate,
    product,
    real,
    surely,
    symbols_of,
    terms,
)

Array = NDArray[Any]

_SMALL = 1 << 12  # Elements. A larger result is computed only from an operand as large.


@dataclass(frozen=True, eq=False)
class Known(Ranked):
    """`array` holds Python objects if an element is symbolic."""

    array: Array

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def is_symbolic(self) -> bool:
        return self.array.dtype == object


def known(elements: Any, dtype: DType | None = None) -> Known:
    array = np.asarray(elements)
    dtype = dtype or dtypes.BY_NAME[array.dtype.name]
    if array.dtype != object or not symbols_of(*array.flat):
        array = array.astype(dtype.numpy, copy=False)
    return Known(array.shape, dtype, array)


class _NotKnownError(Exception):
    """Only the running program gives these elements exactly."""


def _same(x: Array, *_: Any) -> Array:
    return x


def _slice(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return x[*[slice(None)] * (dim % x.ndim), start:end:step]


def _take(x: Array, dim: int, index: Array) -> Array:
    if index.dtype == object or not ((index >= 0) & (index < x.shape[dim])).all():
        raise _NotKnownError
    return x.take(index, dim)


def _quotient(a: Array, b: Array, rounding: str | None) -> Any:
    if rounding != "trunc" or a.dtype.kind not in "iu" or not b.all():
        raise _NotKnownError
    return (a - np.fmod(a, b)) // b


# These only move elements, whatever they are. The result takes its shape from the op's rule.
_MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view", "reshape", "flatten.using_ints", "unsqueeze"), _same),
    **dict.fromkeys(("squeeze", "squeeze.dim", "squeeze.dims"), _same),
    "permute": np.transpose,
    "flip": np.flip,
    "cat": np.concatenate,
    "slice.Tensor": _slice,
    "select.int": lambda x, dim, index: x.take(index, dim),
    "index_select": _take,
    "expand": lambda x, size, _: np.broadcast_to(x, size),
}

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "_to_copy": _same,
    "full": lambda size, value, *_: np.full(size, value),
    "arange.start_step": lambda start, end, step, *_: np.arange(start, end, step),
    "add.Tensor": lambda a, b, alpha: a + b * alpha,
    "sub.Tensor": lambda a, b, alpha: a - b * alpha,
    "mul.Tensor": np.multiply,
    "div.Tensor": np.divide,
    "div.Tensor_mode": _quotient,
    "remainder.Tensor": np.remainder,
    "reciprocal": lambda x: 1 / x,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "clamp": np.clip,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "eq.Tensor": np.equal,
    "lt.Tensor": np.less,
    "le.Tensor": np.less_equal,
    "gt.Tensor": np.greater,
    "ge.Tensor": np.greater_equal,
    "logical_not": np.logical_not,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "where.self": np.where,
    "prod.dim_int": lambda x, dim, *_: x.prod(dim),
}


def _size_quotient(a: Dim, b: Dim, rounding: str | None) -> Dim:
    if rounding != "trunc" or not surely(b > 0):
        raise _NotKnownError
    return choose(a >= 0, a // b, -(-a // b))


def _size_remainder(a: Dim, b: Dim) -> Dim:
    if not surely(b > 0):
        raise _NotKnownError
    return a % b


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add.Tensor": lambda a, b, alpha: a + b * alpha,
    "sub.Tensor": lambda a, b, alpha: a - b * alpha,
    "mul.Tensor": operator.mul,
    "div.Tensor_mode": _size_quotient,
    "remainder.Tensor": _size_remainder,
    "neg": operator.neg,
    "abs": lambda x: maximum(x, -x),
    "minimum": minimum,
    "maximum": maximum,
    "eq.Tensor": equal,
    "lt.Tensor": operator.lt,
    "le.Tensor": operator.le,
    "gt.Tensor": operator.gt,
    "ge.Tensor": operator.ge,
    "logical_not": negate,
    "where.self": choose,
}


class _Ratio(NamedTuple):
    """A float of so few digits that float32 holds it exactly, given sizes below 2**18.

    A `Real` is a float64, so it can follow float32 arithmetic only as far as that does not round.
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
        raise _NotKnownError

    def value(self) -> Float:
        limits = (2**20, 16)  # for the constant, and for the factor of a size
        if any(len(m) > 1 or abs(c) > limits[len(m)] for m, c in terms(self.units).items()):
            raise _NotKnownError
        whole = real("float", self.units)
        return whole if self.parts == 1 else real("mul", whole, 1 / self.parts)

    def plus(self, other: "_Ratio", sign: int) -> "_Ratio":
        parts = max(self.parts, other.parts)
        ours, theirs = (x.units * (parts // x.parts) for x in (self, other))
        return _Ratio(ours + theirs * sign, parts)

    def over(self, other: "_Ratio") -> "_Ratio":
        if not isinstance(other.units, int) or other.units not in (1, 2, 4, 8, 16, 32, 64):
            raise _NotKnownError
        return _Ratio(self.units * other.parts, self.parts * other.units)

    def clamped(self, low: "_Ratio | None", high: "_Ratio | None") -> "_Ratio":
        if any(x and x.parts != 1 for x in (self, low, high)):
            raise _NotKnownError
        units = maximum(self.units, low.units) if low else self.units
        return _Ratio(minimum(units, high.units) if high else units, 1)


def _exactly(function: Callable[..., _Ratio]) -> Callable[..., Float]:
    def on_reals(*arguments: Any) -> Float:
        return function(*(_Ratio.of(x) if isinstance(x, Float) else x for x in arguments)).value()

    return on_reals


_ON_REALS: dict[str, Callable[..., Any]] = {
    "add.Tensor": _exactly(_Ratio.plus),
    "sub.Tensor": _exactly(lambda a, b, alpha: a.plus(b, -alpha)),
    "mul.Tensor": _exactly(lambda a, b: _Ratio(a.units * b.units, a.parts * b.parts)),
    "div.Tensor": _exactly(_Ratio.over),
    "clamp": _exactly(_Ratio.clamped),
    "floor": _exactly(lambda x: _Ratio(x.units // x.parts, 1)),
    "ceil": _exactly(lambda x: _Ratio(ceil_div(x.units, x.parts), 1)),
}


def _truncated(x: Float) -> Dim:
    return _size_quotient(*_Ratio.of(x), "trunc")


def _cast(x: Known, dtype: DType) -> Any:
    if dtype.bits < 32 or x.dtype is BOOL:
        raise _NotKnownError
    if dtype.is_float:
        exact = _exactly(lambda n: n if x.dtype.is_float else _Ratio(n, 1))
        return np.frompyfunc(exact, 1, 1)(x.array)
    return np.frompyfunc(_truncated, 1, 1)(x.array) if x.dtype.is_float else x.array


def _symbolically(target: str, arguments: Sequence[Any], result: Ranked) -> Any:
    x = arguments[0]
    if target == "_to_copy":
        return _cast(x, result.dtype)
    if target == "prod.dim_int" and x.dtype is INT64:
        return x.array.prod(arguments[1])
    is_float = any(isinstance(a, Known) and a.dtype.is_float for a in arguments)
    if (function := (_ON_REALS if is_float else _ON_SIZES).get(target)) is None:
        raise _NotKnownError
    return np.frompyfunc(function, len(arguments), 1)(*map(_elements, arguments))


def _elements(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_elements, argument))
    return argument.array if isinstance(argument, Known) else argument


def fold(target: str, arguments: Sequence[Any], result: Any) -> Known | None:
    """The result of an aten op, if its elements can be known now."""
    flat = [x for a in arguments for x in (a if isinstance(a, list | tuple) else [a])]
    tensors = [x for x in flat if isinstance(x, Known)]
    if (
        (target not in _MOVES and target not in _ON_NUMBERS)
        or any(isinstance(x, TensorMeta | Node) and not isinstance(x, Known) for x in flat)
        or not isinstance(count := product(result.shape), int)
        or count > max(_SMALL, sum(x.array.size for x in tensors))
    ):
        return None
    try:
        with np.errstate(all="ignore"):
            if target in _MOVES or not any(x.is_symbolic for x in tensors):
                elements = (_MOVES.get(target) or _ON_NUMBERS[target])(*map(_elements, arguments))
            else:
                elements = _symbolically(target, arguments, result)
            return known(np.asarray(elements).reshape(result.shape), result.dtype)
    except _NotKnownError:
        return None
