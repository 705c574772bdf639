"""PyTorch's ops that quantize and dequantize, in terms of our own."""

from functools import partial
from typing import Any

import numpy as np

from torchloom.dialects.shorthands import Ops, converted, filled, is_positive_and_finite
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT64, DType
from torchloom.shape_lib.indices import replaced
from torchloom.shape_lib.meta import TensorMeta, axis_of, dtype_argument, require, require_shape
from torchloom.shape_lib.operands import known_dtype
from torchloom.shape_lib.rules.quantization import BYTES, QUANTIZED, require_scales
from torchloom.shape_lib.symbolic import Dim, Float, all_of, constant, equal, product

Scale = TensorMeta | Float
ZeroPoint = TensorMeta | Dim | None

with_constants = partial(decomposes, folds_constants=True)


def _named(name: str, *overloads: str) -> list[str]:
    return [f"quantized_decomposed.{name}{overload}" for overload in ("", *overloads)]


def _as(ops: Ops, x: TensorMeta, dtype: DType) -> Any:
    return x if x.dtype is dtype else converted(ops, x, dtype)


def _storage(code: Dim | DType) -> DType:
    dtype = code if isinstance(code, DType) else dtype_argument(code, None)
    require(dtype in QUANTIZED, f"cannot quantize to {dtype}")
    assert dtype is not None
    return dtype


def _scale(ops: Ops, scale: Scale, divides: bool) -> Any:
    """A checked scale. One that is not known yet needs a check only if it `divides`."""
    if isinstance(scale, TensorMeta):
        scale.require_dtype(*dtypes.FLOATS, name="the scale")
    elif isinstance(scale, int | float):
        require_scales(scale, "the scale")
        with np.errstate(over="ignore"):
            is_narrow = float(np.float32(scale)) == scale
            require_scales(np.float32(scale), "the scale")
        return filled(ops, [], scale, FLOAT32 if is_narrow else FLOAT64)
    else:
        scale = filled(ops, [], scale, FLOAT64)
    is_sound = ops("item", is_positive_and_finite(ops, scale))
    require(is_sound if divides else is_sound is not False, "the scale must be positive and finite")
    return scale


def _zero_point(ops: Ops, zero_point: ZeroPoint, dtype: DType) -> Any:
    message = f"the zero point must be a value of {dtype}"
    if not isinstance(zero_point, TensorMeta):
        number = 0 if zero_point is None else zero_point
        require(all_of(number >= int(dtype.lowest), number <= int(dtype.highest)), message)
        return filled(ops, [], number, dtype)
    narrow = _as(ops, zero_point, dtype)
    if narrow is not zero_point:
        is_kept = ops("eq.Tensor", converted(ops, narrow, FLOAT64), _as(ops, zero_point, FLOAT64))
        require(ops("item", ops("all", is_kept)), message)
    return narrow


def _single(ops: Ops, parameter: Any, name: str) -> Any:
    if not isinstance(parameter, TensorMeta):
        return parameter
    require(equal(product(parameter.dims), 1), f"{name} must have one element")
    return ops("view", parameter, [])


def _by_tensor(ops: Ops, scale: Scale, zero_point: ZeroPoint) -> tuple[Any, Any]:
    return _single(ops, scale, "the scale"), _single(ops, zero_point, "the zero point")


def _by_channel(
    ops: Ops, x: TensorMeta, scales: TensorMeta, zero_points: TensorMeta | None, dim: Dim
) -> tuple[Any, Any]:
    axis = axis_of(dim, x.rank, "axis")
    require(x.rank > 0, "a tensor without dimensions has no channels")

    def spread(parameter: TensorMeta, name: str) -> Any:
        if parameter.dims == (1,):
            return ops("view", parameter, [])
        require_shape(parameter.dims, [x.dims[axis]], name)
        return ops("view", parameter, list(replaced([1] * x.rank, axis, x.dims[axis])))

    return spread(scales, "the scales"), zero_points and spread(zero_points, "the zero points")


def _quantized(
    ops: Ops, x: TensorMeta, scale: Scale, zero_point: ZeroPoint, low: Dim, high: Dim, dtype: DType
) -> Any:
    parameters = _scale(ops, scale, divides=True), _zero_point(ops, zero_point, dtype)
    return ops(
        "torchloom.quantize", _as(ops, x, known_dtype(x).widened), *parameters, low, high, True
    )


def _dequantized(ops: Ops, x: TensorMeta, scale: Scale, zero_point: ZeroPoint, to: DType) -> Any:
    x.require_dtype(*QUANTIZED)
    step = _as(ops, _scale(ops, scale, divides=False), to.widened)
    zero = _zero_point(ops, zero_point, known_dtype(x))
    return _as(ops, ops("torchloom.dequantize", x, step, zero), to)


def _shifted_first(
    ops: Ops,
    x: TensorMeta,
    scales: TensorMeta,
    zeros: TensorMeta,
    low: Dim,
    high: Dim,
    dtype: DType,
) -> Any:
    """Some ops add the zero point before they round, which decides ties differently."""
    inverses = ops("reciprocal", _scale(ops, scales, divides=True))
    steps = ops("add.Tensor", ops("mul.Tensor", x, inverses), zeros, 1)
    require_shape(steps.dims, x.dims, "the input with its scales")
    return _quantized(ops, steps, 1.0, 0, low, high, dtype)


def _float_type(code: Dim | None) -> DType:
    dtype = dtype_argument(code, FLOAT32)
    assert dtype is not None
    require(dtype.is_float, f"cannot dequantize to {dtype}")
    return dtype


def _at_least_float32(ops: Ops, scale: Any) -> Any:
    return _as(ops, scale, known_dtype(scale).widened) if isinstance(scale, TensorMeta) else scale


@with_constants(*_named("quantize_per_tensor", ".tensor"))
def quantize_per_tensor(
    ops: Ops, x: TensorMeta, scale: Scale, zero: ZeroPoint, low: Dim, high: Dim, dtype: Dim
) -> Any:
    parameters = _by_tensor(ops, _at_least_float32(ops, scale), zero)
    return _quantized(ops, x, *parameters, low, high, _storage(dtype))


@with_constants("quantized_decomposed.quantize_per_tensor.tensor2")
def quantize_between_tensors(
    ops: Ops, x: TensorMeta, scale: Scale, zero: ZeroPoint, low: Any, high: Any, dtype: Dim
) -> Any:
    limits = [ops("item", converted(ops, limit, INT64)) for limit in (low, high)]
    if all(isinstance(limit, int) for limit in limits):
        return quantize_per_tensor(ops, x, scale, zero, limits[0], limits[1], dtype)
    lowest, highest = int(_storage(dtype).lowest), int(_storage(dtype).highest)
    require(all_of(limits[0] >= lowest, limits[1] <= highest), "a limit does not fit the dtype")
    return ops("clamp", quantize_per_tensor(ops, x, scale, zero, lowest, highest, dtype), *limits)


@with_constants(*_named("dequantize_per_tensor", ".tensor", ".tensor2"))
def dequantize_per_tensor(
    ops: Ops, x: TensorMeta, scale: Scale, zero: ZeroPoint, *options: Any
) -> Any:
    *_, dtype, to = options
    x.require_dtype(_storage(dtype))
    return _dequantized(ops, x, *_by_tensor(ops, scale, zero), _float_type(to))


@with_constants(*_named("quantize_per_channel"))
def quantize_per_channel(
    ops: Ops, x: TensorMeta, scales: TensorMeta, zeros: TensorMeta, axis: Dim, *options: Dim
) -> Any:
    low, high, dtype = options
    x = _as(ops, x, dtypes.promote(known_dtype(x).widened, known_dtype(scales)))
    return _quantized(ops, x, *_by_channel(ops, x, scales, zeros, axis), low, high, _storage(dtype))


def _dequantized_by(ops: Ops, x: TensorMeta, scales: TensorMeta, zeros: Any, to: Dim | None) -> Any:
    """Eager multiplies in the dtype of `scales`, which matters if that has 16 bits."""
    dtype = _float_type(to)
    inner = known_dtype(scales) if known_dtype(scales).bits == 16 else dtype
    return _as(ops, _dequantized(ops, x, scales, zeros, inner), dtype)


@with_constants(*_named("dequantize_per_channel"))
def dequantize_per_channel(
    ops: Ops, x: TensorMeta, scales: TensorMeta, zeros: TensorMeta | None, axis: Dim, *options: Any
) -> Any:
    *_, dtype, to = options
    x.require_dtype(_storage(dtype))
    return _dequantized_by(ops, x, *_by_channel(ops, x, scales, zeros, axis), to)


@with_constants(*_named("quantize_per_token"))
def quantize_per_token(
    ops: Ops, x: TensorMeta, scales: TensorMeta, zeros: TensorMeta, low: Dim, high: Dim, dtype: Dim
) -> Any:
    return _shifted_first(ops, x, scales, zeros, low, high, _storage(dtype))


@with_constants(*_named("dequantize_per_token"))
def dequantize_per_token(
    ops: Ops, x: TensorMeta, scales: TensorMeta, zeros: TensorMeta, *options: Dim
) -> Any:
    return _dequantized_by(ops, x, scales, zeros, options[-1])


def _in_groups(ops: Ops, x: TensorMeta, size: Dim, *parameters: TensorMeta | None) -> list[Any]:
    """A row for each group of `x`, and a column for each parameter."""
    rows, length = x.with_rank(2)
    require(constant(size) > 1, f"group_size must be more than 1, but is {size}")
    size = length if parameters[0] and parameters[0].dims[-1:] == (1,) and size > length else size
    require(equal(length % size, 0), f"group_size {size} does not divide {length}")
    count = rows * (length // size)
    columns = (p and ops("reshape", p, [product(p.dims), 1]) for p in parameters)
    return [ops("reshape", x, [count, size]), *columns]


@with_constants(*_named("quantize_per_channel_group"))
def quantize_per_group(
    ops: Ops, x: TensorMeta, scales: TensorMeta, zeros: TensorMeta, *options: Dim
) -> Any:
    low, high, dtype, size = options
    groups, scales, zeros = _in_groups(ops, x, size, scales, zeros)
    steps = _shifted_first(ops, groups, scales, zeros, low, high, _storage(dtype))
    return ops("reshape", steps, list(x.dims))


@with_constants(*_named("dequantize_per_channel_group"))
def dequantize_per_group(
    ops: Ops, x: TensorMeta, scales: TensorMeta, zeros: TensorMeta | None, *options: Dim
) -> Any:
    *_, size, to = options
    groups, scales, zeros = _in_groups(ops, x, size, scales, zeros)
    return ops("reshape", _dequantized_by(ops, groups, scales, zeros, to), list(x.dims))


@decomposes("quantized_decomposed.convert_element_type.no_fuse")
def convert(ops: Ops, x: TensorMeta, dtype: Dim) -> Any:
    return converted(ops, x, dtype)


# Fake quantization, which gives the floats that the steps stand for


def _faked(ops: Ops, x: TensorMeta, scale: Any, zero: Any, low: Dim, high: Dim) -> tuple[Any, Any]:
    """The floats, and the mask of those that were not clamped. Eager's scales are float32."""
    x.require_dtype(*dtypes.FLOATS)
    holding = [t for t in QUANTIZED if t.lowest <= constant(low) <= constant(high) <= t.highest]
    require(bool(holding), f"{low} to {high} is not a range of 32-bit integers")
    dtype, wide = known_dtype(x), _as(ops, x, known_dtype(x).widened)
    scale = _as(ops, _scale(ops, scale, divides=True), FLOAT32)
    unrounded = ops("mul.Tensor", wide, ops("reciprocal", scale))
    if isinstance(zero, TensorMeta) and known_dtype(zero).is_float:
        zero = _as(ops, zero, FLOAT32)
        steps = _shifted_first(ops, wide, scale, zero, low, high, holding[0])
        floats = ops("mul.Tensor", ops("sub.Tensor", _as(ops, steps, FLOAT32), zero, 1), scale)
        free = ops("round", ops("add.Tensor", unrounded, zero, 1))
    else:
        zero = _zero_point(ops, zero, holding[0])
        steps = ops("torchloom.quantize", wide, scale, zero, low, high, True)
        floats = _dequantized(ops, steps, scale, zero, dtype)
        free = ops("add.Tensor", ops("round", unrounded), _as(ops, zero, dtype.widened), 1)
    mask = ops("logical_and", ops("ge.Scalar", free, low), ops("le.Scalar", free, high))
    return _as(ops, floats, dtype), mask


@with_constants("fake_quantize_per_tensor_affine_cachemask")
def fake_per_tensor(
    ops: Ops, x: TensorMeta, scale: Scale, zero: ZeroPoint, low: Dim, high: Dim
) -> tuple[Any, Any]:
    return _faked(ops, x, *_by_tensor(ops, scale, zero), low, high)


@with_constants("fake_quantize_per_tensor_affine", "fake_quantize_per_tensor_affine.tensor_qparams")
def fake_per_tensor_without_mask(
    ops: Ops, x: TensorMeta, scale: Scale, zero: Any, *limits: Dim
) -> Any:
    return fake_per_tensor(ops, x, scale, _whole(ops, zero), *limits)[0]


def _whole(ops: Ops, zero_point: Any) -> Any:
    """Eager truncates the zero point of a whole tensor."""
    is_float = isinstance(zero_point, TensorMeta) and known_dtype(zero_point).is_float
    return converted(ops, zero_point, INT64) if is_float else zero_point


@with_constants("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def fake_if_enabled(
    ops: Ops, x: TensorMeta, scale: Scale, zero: Any, enabled: TensorMeta, *limits: Dim
) -> tuple[Any, Any]:
    is_on = converted(ops, _single(ops, enabled, "fake_quant_enabled"), BOOL)
    if ops("item", is_on) is False:
        return x, filled(ops, x.dims, True, BOOL)
    floats, mask = fake_per_tensor(ops, x, scale, _whole(ops, zero), *limits)
    if ops("item", is_on) is True:
        return floats, mask
    return ops("where.self", is_on, floats, x), ops("where.ScalarOther", is_on, mask, True)


@with_constants("fake_quantize_per_channel_affine_cachemask")
def fake_per_channel(
    ops: Ops, x: TensorMeta, scales: TensorMeta, zeros: TensorMeta, axis: Dim, *limits: Dim
) -> tuple[Any, Any]:
    return _faked(ops, x, *_by_channel(ops, x, scales, zeros, axis), *limits)


@with_constants("fake_quantize_per_channel_affine")
def fake_per_channel_without_mask(ops: Ops, *arguments: Any) -> Any:
    return fake_per_channel(ops, *arguments)[0]


@with_constants(*_named("fake_quant_per_channel"))
def fake_with_whole_zeros(ops: Ops, x: TensorMeta, scales: Any, zeros: Any, *options: Dim) -> Any:
    return fake_per_channel(ops, x, scales, _whole(ops, zeros), *options)[0]


@decomposes("_int_mm", gpu_lacks=True)
def integer_product(ops: Ops, x: TensorMeta, y: TensorMeta) -> Any:
    for operand, name, allowed in (x, "self", BYTES), (y, "mat2", [INT8]):
        operand.with_rank(2, name=name)
        operand.require_dtype(*allowed, name=name)
    zeros = (filled(ops, [], 0, operand.dtype) for operand in (x, y))
    return ops("torchloom.integer_matmul", x, y, *zeros)
