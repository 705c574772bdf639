"""Dynamic quantization: a scale and a zero point for the range that a tensor has."""

from typing import Any

from torchloom.dialects.shorthands import Ops, converted, filled
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS, INT8, INT32, INT64, UINT8
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.operands import epsilon
from torchloom.shape_lib.symbolic import Dim, Float, real


def _range(ops: Ops, x: TensorMeta, dims: list[int]) -> tuple[Any, Any]:
    """The extremes along `dims`, or of all elements. They are widened to hold 0."""
    x.require_dtype(*FLOATS)
    low, high = (ops(target, x, dims, bool(dims)) for target in ("amin", "amax"))
    return ops("clamp", low, None, 0), ops("clamp", high, 0, None)


def _scale(ops: Ops, span: TensorMeta, levels: Any, eps: Float) -> Any:
    """The limit is a float32 vector in eager, so the result is one too."""
    scale = converted(ops, ops("div.Scalar", span, levels), FLOAT32)
    return ops("maximum", scale, filled(ops, [1], eps, FLOAT32))


@decomposes("quantized_decomposed.choose_qparams.tensor")
def choose(ops: Ops, x: TensorMeta, lowest: Dim, highest: Dim, eps: Float, dtype: Dim) -> Any:
    require(lowest < highest, f"quant_min {lowest} must be less than quant_max {highest}")
    low, high = _range(ops, x, [])
    scale = _scale(ops, ops("sub.Tensor", high, low, 1), highest - lowest, eps)
    steps = converted(ops, ops("round", ops("div.Tensor", low, scale)), INT32)
    zero_point = ops("clamp", ops("rsub.Scalar", steps, lowest, 1), lowest, highest)
    return converted(ops, scale, FLOAT64), converted(ops, zero_point, INT64)


@decomposes("quantized_decomposed.choose_qparams_symmetric.tensor")
def choose_symmetric(
    ops: Ops, x: TensorMeta, lowest: Any, highest: Any, eps: Float, dtype: Dim
) -> Any:
    require(lowest < highest, f"quant_min {lowest} must be less than quant_max {highest}")
    low, high = _range(ops, x, [])
    levels = real("div", real("float", highest - lowest), 2.0)
    scale = _scale(ops, ops("maximum", ops("neg", low), high), levels, eps)
    return converted(ops, scale, FLOAT64), filled(ops, [1], 128 * (dtype == UINT8.code), INT64)


@decomposes("quantized_decomposed.choose_qparams_per_token")
def choose_per_token(ops: Ops, x: TensorMeta, dtype: Dim) -> Any:
    require(dtype == INT8.code, "only int8 is supported")
    largest = ops("amax", ops("abs", x), [-1], True)
    largest = converted(ops, largest, FLOAT32) if x.dtype is FLOAT16 else largest
    scales = ops("div.Scalar", ops("clamp", largest, 1e-5, None), INT8.highest)
    return scales, filled(ops, scales.dims, 0, scales.dtype)


@decomposes(
    "quantized_decomposed.choose_qparams_per_token_asymmetric",
    "quantized_decomposed._choose_qparams_per_token_asymmetric_impl",
)
def choose_per_token_asymmetric(ops: Ops, x: TensorMeta, dtype: Dim) -> Any:
    """Always for int8. The zero point comes from the end of the range that errs less."""
    ends, limits = _range(ops, x, [-1]), (INT8.lowest, INT8.highest)
    span = ops("sub.Tensor", ends[1], ends[0], 1)
    scales = ops("clamp", ops("div.Scalar", span, UINT8.highest), epsilon(FLOAT32), None)
    steps = [ops("div.Tensor", end, scales) for end in ends]
    errors = (ops("add.Scalar", step, limit, 1) for step, limit in zip(steps, limits))
    choices = (ops("rsub.Scalar", step, limit, 1) for step, limit in zip(steps, limits))
    zeros = ops("where.self", ops("gt.Scalar", ops("add.Tensor", *errors, 1), 0), *choices)
    zeros = ops("round", ops("clamp", zeros, *limits))
    return converted(ops, scales, FLOAT64), converted(ops, zeros, INT64)
