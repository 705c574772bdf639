"""ONNX Runtime's own operators on bytes. Each dequantizes, applies an operator, and quantizes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.elementwise import leaky_relu, where
from torchloom.passes.onnx.ops import Flag, Ints, OnnxOps, Tensor
from torchloom.passes.onnx.pool import averaged, global_average_pool
from torchloom.passes.onnx.quantization import (
    in_channels_first,
    output_parameters,
    quantized,
    tensor_parameters,
)
from torchloom.passes.onnx.reductions import softmax
from torchloom.passes.onnx.views import concat
from torchloom.passes.onnx.windows import AutoPad, windows_of
from torchloom.shape_lib.meta import require

Operand = tuple[Tensor, Tensor, Tensor | None]  # with its scale and its zero point


def _in_floats(
    ops: OnnxOps,
    operator: Callable[..., Tensor],
    operands: Sequence[Operand],
    y_scale: Tensor,
    y_zero: Tensor | None,
) -> Tensor:
    dtype, floats = operands[0][0].dtype, []
    for number, (x, scale, zero_point) in enumerate(operands, 1):
        name = f"operand {number}" if len(operands) > 1 else "the input"
        x.require_dtype(dtype, name=name)
        affine = tensor_parameters(ops, scale, zero_point, dtype, name)
        floats.append(ops("torchloom.dequantize", x, *affine))
    return quantized(ops, operator(*floats), *output_parameters(ops, y_scale, y_zero, dtype))


def _binary(target: str, *last: int) -> Callable[..., Tensor]:
    def convert(
        ops: OnnxOps,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
        /,
    ) -> Tensor:
        operands = [(a, a_scale, a_zero), (b, b_scale, b_zero)]
        return _in_floats(ops, lambda *pair: ops(target, *pair, *last), operands, y_scale, y_zero)

    return convert


converts("com.microsoft.QLinearAdd")(_binary("add.Tensor", 1))
converts("com.microsoft.QLinearMul")(_binary("mul.Tensor"))


@converts("com.microsoft.QLinearSigmoid")
def sigmoid(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    /,
) -> Tensor:
    return _in_floats(ops, partial(ops, "sigmoid"), [(x, scale, zero)], y_scale, y_zero)


@converts("com.microsoft.QLinearLeakyRelu")
def leaky(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    /,
    *,
    alpha: float = 0.01,
) -> Tensor:
    operator = partial(leaky_relu, ops, alpha=alpha)
    return _in_floats(ops, operator, [(x, scale, zero)], y_scale, y_zero)


@converts("com.microsoft.QLinearSoftmax")
def normalized(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    /,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    operator = partial(softmax, ops, "softmax.int", axis=axis, opset=opset)
    return _in_floats(ops, operator, [(x, scale, zero)], y_scale, y_zero)


@converts("com.microsoft.QLinearAveragePool")
def pooled(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    /,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    channels_last: Flag = 0,
) -> Tensor:
    """Unlike `AveragePool`, it counts as padding what `ceil_mode` adds to the last window."""
    divisor = math.prod(kernel_shape) if ceil_mode and count_include_pad else None

    def pool(planes: Tensor) -> Tensor:
        geometry = kernel_shape, strides, pads, None, auto_pad, bool(ceil_mode)
        windows = windows_of(planes.with_rank(3, 4, 5)[2:], *geometry)
        return averaged(ops, planes, windows, bool(count_include_pad), divisor)

    def on_planes(planes: Tensor) -> Tensor:
        return _in_floats(ops, pool, [(planes, scale, zero)], y_scale, y_zero)

    return in_channels_first(ops, on_planes, x, channels_last)


@converts("com.microsoft.QLinearGlobalAveragePool")
def globally_pooled(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    /,
    *,
    channels_last: Flag = 0,
) -> Tensor:
    def on_planes(planes: Tensor) -> Tensor:
        pool = partial(global_average_pool, ops)
        return _in_floats(ops, pool, [(planes, scale, zero)], y_scale, y_zero)

    return in_channels_first(ops, on_planes, x, channels_last)


@converts("com.microsoft.QLinearConcat")
def joined(ops: OnnxOps, y_scale: Tensor, y_zero: Tensor, /, *inputs: Tensor, axis: int) -> Tensor:
    require(bool(inputs) and len(inputs) % 3 == 0, "each operand needs a scale and a zero point")
    operands = list(zip(inputs[::3], inputs[1::3], inputs[2::3]))
    return _in_floats(ops, partial(concat, ops, axis=axis), operands, y_scale, y_zero)


@converts("com.microsoft.QLinearWhere")
def selected(
    ops: OnnxOps,
    condition: Tensor,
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
    operands = [(a, a_scale, a_zero), (b, b_scale, b_zero)]
    return _in_floats(ops, partial(where, ops, condition), operands, y_scale, y_zero)
