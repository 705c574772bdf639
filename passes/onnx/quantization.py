"""From floats to integer steps and back, with the checks of scales and zero points."""

import numpy as np

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.known import Known
from torchloom.passes.onnx.ops import ElementType, OnnxOps, Tensor
from torchloom.shape_lib.dtypes import BY_ONNX, FLOAT32, INT64, UINT8, DType
from torchloom.shape_lib.indices import replaced
from torchloom.shape_lib.meta import require, require_shape
from torchloom.shape_lib.symbolic import ceil_div, product


def check_scale(scale: Tensor, name: str = "the scale") -> None:
    if isinstance(scale, Known) and not scale.is_symbolic:
        steps = scale.array.astype(np.float64)
        for step in steps[~(np.isfinite(steps) & (steps > 0))][:1]:
            require(False, f"{name} must be positive and finite, but is {step:g}")


def is_single(parameter: Tensor) -> bool:
    return product(parameter.shape) == 1


def parameters(
    ops: OnnxOps, scale: Tensor, zero_point: Tensor | None, dtype: DType, of: str = ""
) -> tuple[Tensor, Tensor]:
    """A checked scale and zero point for elements of `dtype`. A single one has no dimensions."""
    name = f"the zero point{of and ' of '}{of}"
    check_scale(scale, f"the scale{of and ' of '}{of}")
    if zero_point:
        zero_point.require_dtype(dtype, name=name)
        if not (is_single(scale) and is_single(zero_point)):
            require_shape(zero_point.shape, scale.shape, name)
    pair = scale, zero_point or ops.constant(0, dtype)
    scale, zero_point = (ops("view", x, []) if x.rank and is_single(x) else x for x in pair)
    return scale, zero_point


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


@converts("QuantizeLinear")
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
    pair = parameters(ops, ops.cast(scale, exact), zero_point, dtype)
    return quantized(ops, ops.cast(x, exact), *(_spread(ops, p, x, axis, block_size) for p in pair))


@converts("DequantizeLinear")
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
    pair = parameters(ops, scale, zero_point, x.dtype)
    spread = (_spread(ops, parameter, x, axis, block_size) for parameter in pair)
    return ops.cast(ops("torchloom.dequantize", x, *spread), dtype)
