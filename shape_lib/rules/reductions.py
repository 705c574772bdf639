"""Reductions over some axes, and ops that look along one: running sums and softmax."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from torchloom.shape_lib.dtypes import BOOL, FLOATS, INT64, INTEGERS, UINT8, DType, promote
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import TensorMeta, axis_of, dtype_argument, require, rule
from torchloom.shape_lib.operands import Scalar
from torchloom.shape_lib.rules.elementwise import floating
from torchloom.shape_lib.symbolic import Dim

Dims: TypeAlias = Dim | Sequence[Dim] | None


def axes_of(dims: Dims, rank: int) -> list[int]:
    """The axes that `dims` names, in order. None, or an empty list, names all."""
    listed = [dims] if isinstance(dims, Dim) else dims or range(rank)
    axes = sorted(axis_of(dim, rank) for dim in listed)
    require(len(set(axes)) == len(axes), f"dim must not repeat, but is {dims}")
    return axes if rank else []


def reduced_shape(x: TensorMeta, dims: Dims, keepdim: bool) -> Shape:
    axes = axes_of(dims, x.rank)
    return tuple(1 if a in axes else n for a, n in enumerate(x.dims) if keepdim or a not in axes)


def _total_dtype(x: TensorMeta, dtype: Dim | None) -> DType | None:
    return dtype_argument(dtype, x.dtype if x.dtype is None or x.dtype.is_float else INT64)


@rule("sum.dim_IntList", depends_on_layout=True)
@rule("prod.dim_int")
def total(x: TensorMeta, dims: Dims, keepdim: bool, dtype: Dim | None) -> TensorMeta:
    return TensorMeta(reduced_shape(x, dims, keepdim), _total_dtype(x, dtype))


@rule("mean.dim", depends_on_layout=True)
def mean(x: TensorMeta, dims: Dims, keepdim: bool, dtype: Dim | None = None) -> TensorMeta:
    result = TensorMeta(reduced_shape(x, dims, keepdim), dtype_argument(dtype, x.dtype))
    result.require_dtype(*FLOATS)
    return result


@rule("torchloom.amax", "torchloom.amin")
def extreme_or_identity(x: TensorMeta, dims: Dims, keepdim: bool) -> TensorMeta:
    """Over an empty axis, the maximum is the dtype's lowest value, and the minimum its highest."""
    return TensorMeta(reduced_shape(x, dims, keepdim), x.dtype)


@rule("amax", "amin")
def extreme(x: TensorMeta, dims: Dims, keepdim: bool) -> TensorMeta:
    for axis in axes_of(dims, x.rank):
        require(x.dims[axis] > 0, f"dimension {axis} is empty, and so has no extreme")
    return extreme_or_identity(x, dims, keepdim)


@rule("max.dim", "min.dim")
def extreme_and_position(x: TensorMeta, dim: Dims, keepdim: bool) -> tuple[TensorMeta, TensorMeta]:
    values = extreme(x, dim, keepdim)
    return values, TensorMeta(values.shape, INT64)


@rule("argmax", "argmin")
def position_of_extreme(x: TensorMeta, dim: Dim | None, keepdim: bool) -> TensorMeta:
    x.require_dtype(*INTEGERS, *FLOATS)
    return extreme_and_position(x, dim, keepdim)[1]


@rule("any.dims", "all.dims")
def truth(x: TensorMeta, dims: Sequence[Dim] | None, keepdim: bool) -> TensorMeta:
    """Unlike in other reductions, an empty list of `dims` names no axis."""
    shape = x.shape if dims == [] else reduced_shape(x, dims, keepdim)
    return TensorMeta(shape, x.dtype if x.dtype in (None, UINT8) else BOOL)


@rule("var_mean.correction", "std_mean.correction")
def spread_and_mean(
    x: TensorMeta, dims: Dims, correction: Scalar | None, keepdim: bool
) -> tuple[TensorMeta, TensorMeta]:
    result = mean(x, dims, keepdim)
    return result, result


@rule("linalg_vector_norm")
def vector_norm(
    x: TensorMeta, order: Scalar, dims: Dims, keepdim: bool, dtype: Dim | None
) -> TensorMeta:
    x.require_dtype(*FLOATS)
    if order == math.inf or order < 0:  # type: ignore[operator]
        extreme(x, dims, keepdim)
    result = mean(x, dims, keepdim, dtype)
    if x.dtype and result.dtype:
        widens = promote(x.dtype, result.dtype) is result.dtype
        require(widens, f"dtype must hold every {x.dtype}, but is {result.dtype}")
    return result


@rule("logsumexp")
def log_sum_exp(x: TensorMeta, dims: Dims, keepdim: bool) -> TensorMeta:
    return TensorMeta(reduced_shape(x, dims, keepdim), floating(x).dtype)


@rule("cumsum", "cumprod")
def running_total(x: TensorMeta, dim: Dim, dtype: Dim | None) -> TensorMeta:
    axis_of(dim, x.rank)
    return TensorMeta(x.shape, _total_dtype(x, dtype))


@rule("logcumsumexp", "_logcumsumexp")
def running_log_sum_exp(x: TensorMeta, dim: Dim) -> TensorMeta:
    x.require_dtype(*FLOATS)
    return running_total(x, dim, None)


@rule("softmax.int", "log_softmax.int", "_safe_softmax")
def softmax(x: TensorMeta, dim: Dim, dtype: Dim | None) -> TensorMeta:
    axis_of(dim, x.rank)
    (result := TensorMeta(x.shape, dtype_argument(dtype, x.dtype))).require_dtype(*FLOATS)
    return result
