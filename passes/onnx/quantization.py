"""From floats to integer steps and back, with the checks of scales and zero points."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from torchloom.dialects.shorthands import is_positive_and_finite
from torchloom.passes.onnx import converts
from torchloom.passes.onnx.known import Known
from torchloom.passes.onnx.ops import ElementType, OnnxOps, Tensor
from torchloom.shape_lib.dtypes import BY_ONNX, FLOAT32, INT64, UINT8, DType
from torchloom.shape_lib.indices import replaced
from torchloom.shape_lib.meta import require, require_shape
from torchloom.shape_lib.rules.quantization import require_scales
from torchloom.shape_lib.symbolic import ceil_div, product


class Affine(NamedTuple):
    """An integer `q` stands for `(q - zero_point) * scale`."""

    scale: Tensor
    zero_point: Tensor


def squeezed(ops: OnnxOps, parameter: Tensor) -> Tensor:
    """A single scale or zero point loses its dimensions."""
    is_single = parameter.rank and product(parameter.shape) == 1
    return ops("view", parameter, []) if is_single else parameter


def _is_constant(x: Tensor) -> TypeGuard[Known]:
    return isinstance(x, Known) and not x.is_symbolic


def parameters(
    ops: OnnxOps, scale: Tensor, zero_point: Tensor | None, dtype: DType, owner: str
) -> Affine:
    """Checks the scale and the zero point of `owner`, whose elements have `dtype`."""
    scale = squeezed(ops, scale)
    if _is_constant(scale):
        require_scales(scale.array, f"the scale of {owner}")
    if zero_point is None:
        return Affine(scale, ops.constant(0, dtype))
    zero_point, name = squeezed(ops, zero_point), f"the zero point of {owner}"
    zero_point.require_dtype(dtype, name=name)
    require_shape(zero_point.shape, scale.shape, name)
    return Affine(scale, zero_point)


def tensor_parameters(
    ops: OnnxOps, scale: Tensor, zero_point: Tensor | None, dtype: DType, owner: str
) -> Affine:
    """As `parameters`, where the whole tensor must have one scale."""
    affine = parameters(ops, scale, zero_point, dtype, owner)
    require(not affine.scale.rank, f"{owner} must have one scale, not {list(scale.shape)}")
    return affine


def _check_divisor(ops: OnnxOps, scale: Tensor) -> None:
    """Has the program check a scale that is not known yet."""
    if not _is_constant(scale):
        message = "the scale of the output must be positive and finite"
        ops.check(ops.apply("item", is_positive_and_finite(ops, scale)), message)


def output_parameters(
    ops: OnnxOps, scale: Tensor, zero_point: Tensor | None, dtype: DType
) -> Affine:
    _check_divisor(ops, scale)
    return tensor_parameters(ops, scale, zero_point, dtype, "the output")


def in_channels_first(
    ops: OnnxOps, operator: Callable[[Tensor], Tensor], x: Tensor, channels_last: int
) -> Tensor:
    if not channels_last:
        return operator(x)
    return ops("movedim.int", operator(ops("movedim.int", x, -1, 1)), 1, -1)


def _spread(ops: OnnxOps, parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shapes a scale or zero point (per tensor, channel or block) to broadcast against `x`."""
    if not parameter.rank:
        return parameter
    axis = ops.axis(x, axis)
    if not block_size:
        require_shape(parameter.shape, [x.shape[axis]], f"a scale for axis {axis}")
        return ops("view", parameter, list(replaced([1] * x.rank, axis, x.shape[axis])))
    require(block_size > 0, f"block_size must not be negative, but is {block_size}")
    counts = replaced(x.shape, axis, ceil_div(x.shape[axis], block_size))
    require_shape(parameter.shape, counts, f"a scale for blocks of {block_size}")
    positions, size = ops.arange(0, x.shape[axis]), ops.constant(block_size, INT64)
    return ops("index_select", parameter, axis, ops("div.Tensor_mode", positions, size, "trunc"))


def quantized(ops: OnnxOps, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    dtype = zero_point.dtype
    return ops("torchloom.quantize", x, scale, zero_point, dtype.lowest, dtype.highest, False)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: ElementType = 0,
    precision: ElementType = 0,
    saturate: int = 1,
) -> Tensor:
    """Integers always saturate. `saturate` applies only to 8-bit floats, which are refused."""
    dtype = BY_ONNX.get(output_dtype, zero_point.dtype if zero_point else UINT8)
    exact = BY_ONNX.get(precision, scale.dtype if scale.dtype.is_float else FLOAT32)
    pair = parameters(ops, ops.cast(scale, exact), zero_point, dtype, "the output")
    _check_divisor(ops, pair.scale)
    return quantized(ops, ops.cast(x, exact), *(_spread(ops, p, x, axis, block_size) for p in pair))


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: ElementType = 0,
) -> Tensor:
    dtype = BY_ONNX.get(output_dtype, scale.dtype)
    scale = scale if scale.dtype is dtype else ops.cast(scale, dtype.widened)
    pair = parameters(ops, scale, zero_point, x.dtype, "the input")
    spread = (_spread(ops, parameter, x, axis, block_size) for parameter in pair)
    return ops.cast(ops("torchloom.dequantize", x, *spread), dtype)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(ops: OnnxOps, x: Tensor, /) -> tuple[Tensor, Tensor, Tensor]:
    """The range of `x` is widened to hold 0. If it holds nothing else, the scale is 1."""
    x.require_dtype(FLOAT32)
    flat, levels = ops("view", x, [product(x.shape)]), ops.constant(UINT8.highest, FLOAT32)
    low = ops("clamp", ops("torchloom.amin", flat, [0], False), None, 0)
    high = ops("clamp", ops("torchloom.amax", flat, [0], False), 0, None)
    scale = ops("div.Tensor", ops("sub.Tensor", high, low, 1), levels)
    scale = ops("where.ScalarOther", ops("ne.Tensor", high, low), scale, 1)
    zero_point = quantized(ops, ops("neg", low), scale, ops.constant(0, UINT8))
    return quantized(ops, x, scale, zero_point), scale, zero_point
