"""Quantization. The operators between a `DequantizeLinear` and a `QuantizeLinear` use floats."""

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import ElementType, OnnxOps, Tensor
from torchloom.shape_lib.dtypes import BY_ONNX, FLOAT32, INT8, INT16, INT32, INT64, UINT8, UINT16
from torchloom.shape_lib.indices import replaced
from torchloom.shape_lib.meta import require
from torchloom.shape_lib.symbolic import product


def _spread(ops: OnnxOps, parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shapes a scale or zero point (per tensor, channel or block) to broadcast against `x`."""
    if product(parameter.shape) == 1:
        return ops("view", parameter, [])
    axis = ops.axis(x, axis)
    if block_size:
        parameter.with_rank(x.rank, name="the scale")
        positions, size = ops.arange(0, x.shape[axis]), ops.constant(block_size, INT64)
        blocks = ops("div.Tensor_mode", positions, size, "trunc")
        return ops("index_select", parameter, axis, blocks)
    return ops("view", parameter, list(replaced([1] * x.rank, axis, x.shape[axis])))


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
    require(dtype in (UINT8, INT8, UINT16, INT16), f"cannot quantize to {dtype}")
    exact = BY_ONNX.get(precision, scale.dtype if scale.dtype.is_float else FLOAT32)
    step = ops.cast(_spread(ops, scale, x, axis, block_size), exact)
    steps = ops.cast(ops("round", ops("div.Tensor", ops.cast(x, exact), step)), exact.widened)
    if zero_point:
        zero_point.require_dtype(dtype, name="the zero point")
        zero = ops.cast(_spread(ops, zero_point, x, axis, block_size), steps.dtype)
        steps = ops("add.Tensor", steps, zero, 1)
    return ops.cast(ops("clamp", steps, dtype.lowest, dtype.highest), dtype)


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
    x.require_dtype(UINT8, INT8, UINT16, INT16, INT32)
    dtype = BY_ONNX.get(output_dtype, scale.dtype)
    steps = ops.cast(x, dtype.widened)
    if zero_point:
        zero = ops.cast(_spread(ops, zero_point, x, axis, block_size), steps.dtype)
        steps = ops("sub.Tensor", steps, zero, 1)
    step = ops.cast(_spread(ops, scale, x, axis, block_size), steps.dtype)
    return ops.cast(ops("mul.Tensor", steps, step), dtype)
