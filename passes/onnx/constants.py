"""Operators that make tensors from attributes, numbers and shapes."""

from typing import Literal

import numpy as np

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.known import known
from torchloom.passes.onnx.ops import ElementType, Floats, Ints, OnnxOps, Tensor
from torchloom.passes.onnx.values import Value
from torchloom.shape_lib.dtypes import BY_ONNX, FLOAT32, INT64
from torchloom.shape_lib.meta import require
from torchloom.shape_lib.symbolic import choose, maximum, minimum, product, symbols_of


@converts("Constant")
def constant(
    ops: OnnxOps,
    /,
    *,
    value: Tensor | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
) -> Tensor:
    given = [ops.constant(x, INT64) for x in (value_int, value_ints) if x is not None]
    given += [ops.constant(x, FLOAT32) for x in (value_float, value_floats) if x is not None]
    given += [value] if value else []
    require(len(given) == 1, f"needs one value, but has {len(given)}")
    return given[0]


@converts("Shape")
def shape(ops: OnnxOps, x: Tensor, /, *, start: int = 0, end: int | None = None) -> Tensor:
    return ops.constant(x.shape[start:end], INT64)


@converts("Size")
def size(ops: OnnxOps, x: Tensor, /) -> Tensor:
    return ops.constant(product(x.shape), INT64)


@converts("ConstantOfShape")
def constant_of_shape(ops: OnnxOps, sizes: Tensor, /, *, value: Tensor | None = None) -> Tensor:
    value = value or known(np.float32(0))
    return ops.full(ops.sizes(sizes, "sizes"), ops.number(value), value.dtype)


@converts("Range")
def range_(
    ops: OnnxOps, start: Tensor, limit: Tensor, delta: Tensor, /, *, stash_type: Literal[1] = 1
) -> Tensor:
    first, end, step = map(ops.number, (start, limit, delta))
    if not start.dtype.is_float:  # Aten refuses a step away from the end; ONNX gives nothing.
        end = choose(step > 0, maximum(first, end), minimum(first, end))
    elif not symbols_of(first, end, step) and (end - first) * step < 0:
        end = first
    return ops("arange.start_step", first, end, step, start.dtype, None, None, None)


@converts("EyeLike")
def eye_like(ops: OnnxOps, x: Tensor, /, *, dtype: ElementType = 0, k: int = 0) -> Tensor:
    ones = ops.full(x.with_rank(2), 1, BY_ONNX.get(dtype, x.dtype))
    return ops("tril", ops("triu", ones, k), k)


@converts("Identity")
def identity(ops: OnnxOps, x: Value, /) -> Value:
    return x
