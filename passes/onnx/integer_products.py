"""Convolutions and matrix products of bytes. Those with scales then requantize their sums."""

from typing import Any

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.contraction import padded_for_convolution
from torchloom.passes.onnx.ops import Flag, Ints, OnnxOps, Tensor
from torchloom.passes.onnx.quantization import (
    Affine,
    in_channels_first,
    output_parameters,
    parameters,
    quantized,
    squeezed,
    tensor_parameters,
)
from torchloom.passes.onnx.windows import AutoPad
from torchloom.shape_lib.dtypes import FLOAT32, INT32
from torchloom.shape_lib.meta import require, require_shape


def _zero(ops: OnnxOps, zero_point: Tensor | None, x: Tensor) -> Tensor:
    return squeezed(ops, zero_point) if zero_point else ops.constant(0, x.dtype)


def _scaled(ops: OnnxOps, sums: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The floats that `sums` stand for, given the scales of the operands."""
    scale = ops("mul.Tensor", ops.cast(left, FLOAT32), ops.cast(right, FLOAT32))
    return ops("torchloom.dequantize", sums, scale, ops.constant(0, INT32))


def _biased(ops: OnnxOps, sums: Tensor, bias: Tensor) -> Tensor:
    bias.require_dtype(INT32, name="the bias")
    total = ops("add.Tensor", sums, bias, 1)
    require_shape(total.shape, sums.shape, "the sum with the bias")
    return total


@converts("ConvInteger")
def integer_convolution(
    ops: OnnxOps,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    zeros = _zero(ops, x_zero, x), _zero(ops, weight_zero, weight)
    zeros[0].with_rank(0, name="the zero point of the input")
    zeros[0].require_dtype(x.dtype, name="the zero point of the input")
    geometry = kernel_shape, strides, pads, dilations, auto_pad
    x, windows, padding = padded_for_convolution(ops, x, weight, *geometry, fill=zeros[0])
    steps, spacings = [w.stride for w in windows], [w.dilation for w in windows]
    return ops("torchloom.integer_convolution", x, weight, *zeros, steps, padding, spacings, group)


@converts("QLinearConv", "com.microsoft.QLinearConv")
def convolution(
    ops: OnnxOps,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    channels_last: Flag = 0,
) -> Tensor:
    geometry: dict[str, Any] = {"kernel_shape": kernel_shape, "pads": pads, "auto_pad": auto_pad}
    geometry |= {"strides": strides, "dilations": dilations, "group": group}
    x_scale, x_zero = tensor_parameters(ops, x_scale, x_zero, x.dtype, "the input")
    # ONNX Runtime takes one zero point for all filters, even if each has a scale.
    weight_scale, _ = parameters(ops, weight_scale, None, weight.dtype, "the weight")
    output = output_parameters(ops, y_scale, y_zero, y_zero.dtype)

    def by_filter(values: Tensor, name: str) -> Tensor:
        require_shape(values.shape, weight.shape[:1], name)
        return ops("view", values, [1, *values.shape, *[1] * (x.rank - 2)])

    def convolved(planes: Tensor) -> Tensor:
        sums = integer_convolution(ops, planes, weight, x_zero, weight_zero, **geometry)
        sums = _biased(ops, sums, by_filter(bias, "the bias")) if bias else sums
        scales = by_filter(weight_scale, "the weight's scale") if weight_scale.rank else None
        return quantized(ops, _scaled(ops, sums, x_scale, scales or weight_scale), *output)

    return in_channels_first(ops, convolved, x, channels_last)


def _by_row(ops: OnnxOps, parameter: Tensor) -> Tensor:
    """A vector of scales or zero points for the left matrix has one for each row."""
    return ops("unsqueeze", parameter, 1) if parameter.rank == 1 else parameter


@converts("MatMulInteger")
def integer_product(
    ops: OnnxOps,
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    /,
) -> Tensor:
    zeros = _by_row(ops, _zero(ops, a_zero, a)), _zero(ops, b_zero, b)
    return ops("torchloom.integer_matmul", a, b, *zeros)


def _product_in_floats(
    ops: OnnxOps, a: Tensor, left: Affine, b: Tensor, right: Affine, bias: Tensor | None = None
) -> Tensor:
    sums = integer_product(ops, a, b, left.zero_point, right.zero_point)
    sums, rows, columns = _biased(ops, sums, bias) if bias else sums, left.scale, right.scale
    rows = _by_row(ops, rows)
    is_shared = rows.shape[-1:] in ((), (1,)) and columns.shape[-2:-1] in ((), (1,))
    require(is_shared, "a scale must not change along the summed dimension")
    # The product with a vector lacks an axis.
    rows = ops("squeeze.dim", rows, -1) if b.rank == 1 and rows.rank else rows
    columns = ops("squeeze.dim", columns, -2) if a.rank == 1 and columns.rank > 1 else columns
    return _scaled(ops, sums, rows, columns)


@converts("QLinearMatMul")
def matrix_product(
    ops: OnnxOps,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    /,
) -> Tensor:
    left = parameters(ops, a_scale, a_zero, a.dtype, "the left matrix")
    right = parameters(ops, b_scale, b_zero, b.dtype, "the right matrix")
    output = output_parameters(ops, ops.cast(y_scale, FLOAT32), y_zero, y_zero.dtype)
    return quantized(ops, _product_in_floats(ops, a, left, b, right), *output)


@converts("com.microsoft.QGemm")
def general_product(
    ops: OnnxOps,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """`alpha` scales the bias too. Without a scale for it, the result is of floats."""
    a.with_rank(2, name="A")
    b.with_rank(2, name="B")
    left = tensor_parameters(ops, a_scale, a_zero, a.dtype, "the left matrix")
    right = parameters(ops, b_scale, b_zero, b.dtype, "the right matrix")
    a, b = ops("t", a) if transA else a, ops("t", b) if transB else b
    y = _product_in_floats(ops, a, left, b, right, bias)
    y = y if alpha == 1 else ops("mul.Scalar", y, alpha)
    require(bool(y_scale) == bool(y_zero), "the output needs a scale and a zero point, or neither")
    if y_scale and y_zero:
        return quantized(ops, y, *output_parameters(ops, y_scale, y_zero, y_zero.dtype))
    return y
