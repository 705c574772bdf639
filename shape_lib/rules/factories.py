"""Tensors that are made from numbers."""

import math
from collections.abc import Sequence
from typing import Any

from torchloom.shape_lib.dtypes import BOOL, FLOAT32, INT64, DType
from torchloom.shape_lib.meta import TensorMeta, dtype_argument, require, require_at_least, rule
from torchloom.shape_lib.operands import Scalar, require_fits, scalar_dtype
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    all_of,
    any_of,
    less,
    maximum,
    negate,
    real,
    trunc,
)

_STRIDED = 0


def _made(
    size: Sequence[Dim],
    default: DType,
    dtype: Dim | None,
    layout: Dim | None,
    device: str | None,
    pin_memory: bool | None,
) -> TensorMeta:
    require_at_least(size, 0, "size")
    require(layout in (None, _STRIDED), "layout must be torch.strided")
    require(device in (None, "cpu"), f"device must be the CPU, but is '{device}'")
    return TensorMeta(tuple(size), dtype_argument(dtype, default))


@rule("full", is_cheap_to_repeat=True)
def full(size: Sequence[Dim], value: Scalar, *options: Any) -> TensorMeta:
    result = _made(size, scalar_dtype(value), *options)
    require_fits(value, result.dtype, "fill_value")
    return result


@rule("arange.start_step", is_cheap_to_repeat=True)
def arange(start: Dim | Float, end: Dim | Float, step: Dim | Float, *options: Any) -> TensorMeta:
    numbers = (start, end, step)
    is_float = any(scalar_dtype(number).is_float for number in numbers)
    dtype = _made([], FLOAT32 if is_float else INT64, *options).dtype
    require(dtype is not BOOL, "dtype must not be bool")
    is_finite = all(math.isfinite(number) for number in numbers if isinstance(number, float))
    require(is_finite, f"start, end and step must be finite, but are {start}, {end} and {step}")
    rises = all_of(less(0, step), negate(less(end, start)))
    falls = all_of(less(step, 0), negate(less(start, end)))
    require(any_of(rises, falls), f"a step of {step} does not lead from {start} to {end}")
    if isinstance(start, Dim) and isinstance(end, Dim) and isinstance(step, Dim):
        count = -((start - end) // step)
    else:
        count = trunc(real("ceil", real("div", real("sub", end, start), step)))
    return TensorMeta((maximum(count, 0),), dtype)


@rule("linspace", is_cheap_to_repeat=True)
def linspace(start: Scalar, end: Scalar, steps: Dim, *options: Any) -> TensorMeta:
    result = _made([steps], FLOAT32, *options)
    require(result.dtype is not BOOL, "dtype must not be bool")
    return result
