"""Tensors whose elements are known while converting: weights, and what ONNX computes from shapes.

Aten ops on them are evaluated here, so that a size stays a number or a `Dim` on its way through
`Shape`, `Gather` and `Concat`, and a weight stays a constant through a transpose or a cast.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchloom.passes.constants import MOST_SMALL_ELEMENTS
from torchloom.passes.onnx.sizes import ON_REALS, ON_SIZES, NotKnownError, conversion
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import INT64, DType
from torchloom.shape_lib.meta import Ranked, TensorMeta
from torchloom.shape_lib.symbolic import (
    Node,
    product,
    symbols_of,
)

Array = NDArray[Any]

_SMALL = 1 << 12  # In elements. A larger result is folded only if its operands are as large.
_LONGEST_RECIPE = 50  # In ops, to stay within Python's limit on recursion.


@dataclass(frozen=True, eq=False)
class Known(Ranked):
    """`array` holds Python objects if an element is symbolic."""

    array: Array
    steps: int = 0
    """For a large tensor that is made from others, how many ops lead to it. Otherwise 0."""
    recipe: tuple[str, Sequence[Any]] = ("", ())
    """The last of those. The program computes it so, or its file would hold a weight twice."""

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


def _same(x: Array, *_: Any) -> Array:
    return x


def _slice(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return x[*[slice(None)] * (dim % x.ndim), start:end:step]


def _take(x: Array, dim: int, index: Array) -> Array:
    if index.dtype == object or not ((index >= 0) & (index < x.shape[dim])).all():
        raise NotKnownError
    return x.take(index, dim)


def _quotient(a: Array, b: Array, rounding: str | None) -> Any:
    if rounding != "trunc" or a.dtype.kind not in "iu" or not b.all():
        raise NotKnownError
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
    "lt.Scalar": np.less,
    "gt.Scalar": np.greater,
    "all.dims": lambda x, dims, _: x.all(None if dims is None else tuple(dims)),
    "logical_not": np.logical_not,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "where.self": np.where,
    "prod.dim_int": lambda x, dim, *_: x.prod(dim),
    "amax": lambda x, dims, _: x.max(tuple(dims)),
    "amin": lambda x, dims, _: x.min(tuple(dims)),
}

_CONVERSIONS_AND_TESTS = (
    "_to_copy",
    "full",
    "eq.Tensor",
    "lt.Scalar",
    "gt.Scalar",
    "logical_and",
    "all.dims",
)
_EXTREMES = {"amax": "maximum", "amin": "minimum"}


def _symbolically(target: str, arguments: Sequence[Any], result: Ranked) -> Any:
    x = arguments[0]
    if target == "_to_copy":
        return np.frompyfunc(conversion(x.dtype, result.dtype), 1, 1)(x.array)
    if target == "prod.dim_int" and x.dtype is INT64:
        return x.array.prod(arguments[1])
    is_float = any(isinstance(a, Known) and a.dtype.is_float for a in arguments)
    if (
        function := (ON_REALS if is_float else ON_SIZES).get(_EXTREMES.get(target, target))
    ) is None:
        raise NotKnownError
    if target in _EXTREMES:
        return reduce(
            partial(np.frompyfunc(function, 2, 1).reduce, keepdims=True), arguments[1], x.array
        )
    return np.frompyfunc(function, len(arguments), 1)(*map(_elements, arguments))


def _elements(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_elements, argument))
    return argument.array if isinstance(argument, Known) else argument


def flattened(arguments: Sequence[Any]) -> list[Any]:
    return [x for a in arguments for x in (a if isinstance(a, list | tuple) else [a])]


def can_fold(target: str) -> bool:
    return target in _MOVES or target in _ON_NUMBERS


def is_exact(target: str) -> bool:
    """Whether the op only moves, converts or tests elements, so that no arithmetic can differ."""
    return target in _MOVES or target in _CONVERSIONS_AND_TESTS


def fold(target: str, arguments: Sequence[Any], result: Any) -> Known | None:
    """The result of an aten op, if its elements can be known now."""
    flat = flattened(arguments)
    tensors = [x for x in flat if isinstance(x, Known)]
    if (
        not can_fold(target)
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
            folded = known(np.asarray(elements).reshape(result.shape), result.dtype)
    except NotKnownError:
        return None
    steps = max((x.steps for x in tensors), default=0)
    is_new = count > MOST_SMALL_ELEMENTS and (steps or _MOVES.get(target) is not _same)
    has_recipe = is_new and not folded.is_symbolic and steps < _LONGEST_RECIPE
    return replace(folded, steps=steps + 1, recipe=(target, arguments)) if has_recipe else folded
