"""The backward ops of activations and of softmax.

Each comparison is written as in eager's vector code, which decides what a kink or a NaN gives.
"""

import math
from typing import Any

import numpy as np

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.activations import (
    GELU_CUBIC,
    GELU_SLOPE,
    logistic,
    normal_distribution,
    tanh_of_softplus,
)
from torchloom.lowering.linalg.elementwise import pointwise, register, select
from torchloom.lowering.linalg.reductions import SUM, Reduction
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim

_SIXTH = float(np.float32(1 / 6))  # Eager rounds it so for float64 too.


def _gelu(g: Value, x: Value, approximate: str) -> Value:
    square = x * x
    if approximate == "none":
        density = (square * -0.5).math("exp") * (1 / math.sqrt(2 * math.pi))
        return g * (normal_distribution(x) + x * density)
    s = logistic(x * (1 + GELU_CUBIC * square) * GELU_SLOPE)
    return g * (s + x * (s * (1 - s)) * ((1 + 3 * GELU_CUBIC * square) * GELU_SLOPE))


def _silu(g: Value, x: Value) -> Value:
    s = logistic(x)
    return g * s * (1 + x * (1 - s))


def _mish(g: Value, x: Value) -> Value:
    t = tanh_of_softplus(x)
    return g * (t + x * logistic(x) * (1 - t * t))


def _elu(
    g: Value, alpha: Value, scale: Value, input_scale: Value, is_result: Value, x: Value
) -> Value:
    depth = alpha * scale
    slope = select(is_result.ne(0), x + depth, depth * (x * input_scale).math("exp"))
    return select(x > 0, g * scale, g * input_scale * slope)


def _softplus(g: Value, x: Value, beta: Value, threshold: Value) -> Value:
    e = (x * beta).math("exp")
    return select(x * beta > threshold, g, g * e / (e + 1))


def _logit(g: Value, x: Value, eps: Value | None) -> Value:
    """A negative `eps` counts as none."""
    eps = x.builder.constant(-1, x.dtype) if eps is None else eps
    low, outside = eps.maximum(0), select(eps < 0, x.builder.constant(math.nan, x.dtype), 0)
    return select((x >= low) & (x <= 1 - low), g / (x * (1 - x)), outside)


def _leaky(g: Value, x: Value, slope: Value) -> Value:
    return select(x > 0, g, g * slope)


def _shrink(g: Value, x: Value, limit: Value) -> Value:
    return select(abs(x) > limit, g, 0)


register(
    pointwise,
    {
        "threshold_backward": lambda g, x, threshold: select(x <= threshold, 0, g),
        "hardtanh_backward": lambda g, x, low, high: select((x > low) & (x < high), g, 0),
        "hardshrink_backward": _shrink,
        "softshrink_backward": _shrink,
        "leaky_relu_backward": lambda g, x, slope, is_result: _leaky(g, x, slope),
        "sigmoid_backward": lambda g, y: g * (1 - y) * y,
        "tanh_backward": lambda g, y: g * (1 - y * y),
        "logit_backward": _logit,
        "silu_backward": _silu,
        "hardsigmoid_backward": lambda g, x: select(abs(x) < 3, g * _SIXTH, 0),
        "hardswish_backward": lambda g, x: select(x <= -3, 0, select(x >= 3, g, g * (x / 3 + 0.5))),
        "gelu_backward": _gelu,
        "mish_backward": _mish,
        "elu_backward": _elu,
        "softplus_backward": _softplus,
        "native_dropout_backward": lambda g, mask, scale: g * mask * scale,
    },
)


@lowers("log_sigmoid_backward")
def log_sigmoid(b: TensorBuilder, result: Ranked, g: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return pointwise(lambda gradient, value: gradient * logistic(-value), b, result, g, x)


@lowers("_prelu_kernel_backward")
def prelu(b: TensorBuilder, results: Any, *operands: Tensor) -> list[Tensor | None]:
    functions = _leaky, lambda g, x, slope: select(x > 0, 0, x * g)
    return [like and pointwise(f, b, like, *operands) for like, f in zip(results, functions)]


@lowers("_softmax_backward_data")
def softmax(b: TensorBuilder, result: Ranked, g: Tensor, y: Tensor, dim: Dim, _: Dim) -> Tensor:
    wide = y.dtype.widened
    dot = Reduction(y, dim).combined(SUM, wide, lambda i: g[i].to(wide) * y[i].to(wide))
    return pointwise(lambda g, y, dot: y * (g - dot), b, result, g, y, dot, dtype=wide)


@lowers("_log_softmax_backward_data")
def log_softmax(b: TensorBuilder, result: Ranked, g: Tensor, y: Tensor, dim: Dim, _: Dim) -> Tensor:
    wide = y.dtype.widened
    total = Reduction(y, dim).combined(SUM, wide, g.__getitem__)
    return pointwise(
        lambda g, y, sum_: g - y.math("exp") * sum_, b, result, g, y, total, dtype=wide
    )
