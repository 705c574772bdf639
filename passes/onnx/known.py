"""Tensors whose elements are known while converting: weights, and what ONNX computes from shapes.

Aten ops on them are evaluated here, so that a size stays a number or a `Dim` on its way through
`Shape`, `Gather` and `Concat`, and a weight stays a constant through a transpose or a cast.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
    choose,
    equal,
    maximum,
    minimum,
    negate,
    product,
    real,
    surely,
    symbols_of,
    trunc,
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


def _is_size(x: Float) -> bool:
    return x.op == "float" if isinstance(x, Real) else x.is_integer() and abs(x) < 2**20


def _scaled(x: Float, factor: Float) -> Float:
    """A `Real` is a float64, so float32 is followed only as far as it does not round."""
    if isinstance(factor, Real):
        x, factor = factor, x
    if not _is_size(x) or isinstance(factor, Real) or not 0 < factor <= 16:
        raise _NotKnownError
    numerator, denominator = factor.as_integer_ratio()
    if numerator > 16 or denominator > 64:
        raise _NotKnownError
    return real("mul", x, factor)


def _divided(x: Float, divisor: Float) -> Float:
    if isinstance(divisor, Real) or divisor not in (1, 2, 4, 8, 16, 32, 64):
        raise _NotKnownError
    return _scaled(x, 1 / divisor)


_ON_REALS: dict[str, Callable[..., Any]] = {
    "mul.Tensor": _scaled,
    "div.Tensor": _divided,
    # A symbolic float is never negative.
    "floor": lambda x: real("float", trunc(x)) if isinstance(x, Real) else real("floor", x),
    "ceil": lambda x: real("ceil", x),
}


def _cast(x: Known, dtype: DType) -> Any:
    if dtype is x.dtype:
        return x.array
    if dtype.bits < 32 or x.dtype is BOOL:
        raise _NotKnownError
    if dtype.is_float and not x.dtype.is_float and not surely(*(n >= 0 for n in x.array.flat)):
        raise _NotKnownError
    return np.frompyfunc((lambda n: real("float", n)) if dtype.is_float else trunc, 1, 1)(x.array)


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
