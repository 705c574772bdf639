"""Activation functions. Each is written to give eager's answer for NaN and the infinities."""

import math

from xdsl.dialects.builtin import UnitAttr

from torchloom.dialects.precision import ADDED_TO_ONE
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg.elementwise import clamp, pointwise, register, select

# (1 + tanh(u)) / 2 is sigmoid(2 u). So gelu is about x * sigmoid(slope * (x + cubic * x^3)).
GELU_SLOPE, GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


def _one_plus(function: str, x: Value) -> Value:
    return 1 + x.builder.apply(f"math.{function}", x, attributes={ADDED_TO_ONE: UnitAttr()})


def _over_logistic_denominator(numerator: Value | float, x: Value) -> Value:
    """`numerator * sigmoid(x)`, with one division."""
    return numerator / (_one_plus("exp", -x))


def logistic(x: Value) -> Value:
    return _over_logistic_denominator(1, x)


def log_sigmoid(x: Value) -> Value:
    return x.minimum(0) - (-abs(x)).math("exp").math("log1p")


def normal_distribution(x: Value) -> Value:
    return 0.5 * _one_plus("erf", x * math.sqrt(0.5))


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "none":
        return x * normal_distribution(x)
    return _over_logistic_denominator(x, x * (1 + GELU_CUBIC * (x * x)) * GELU_SLOPE)


def tanh_of_softplus(x: Value) -> Value:
    """`tanh(log(1 + e))` for `e = exp(x)`, which is rational in e. From 20 on it is 1."""
    e = x.minimum(20).math("exp")
    return e * (e + 2) / (e * (e + 2) + 2)


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return select(x > 0, x * scale, (x * input_scale).math("expm1") * (alpha * scale))


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return select(x * beta > threshold, x, (x * beta).math("exp").math("log1p") / beta)


def _leaky(x: Value, slope: Value) -> Value:
    return select(x > 0, x, x * slope)


register(
    pointwise,
    {
        "relu": lambda x: x.maximum(0),
        "hardtanh": clamp,
        "threshold": lambda x, threshold, value: select(x <= threshold, value, x),
        "hardshrink": lambda x, limit: select(abs(x) <= limit, 0, x),
        "leaky_relu": _leaky,
        "_prelu_kernel": _leaky,
        "sigmoid": logistic,
        "silu": lambda x: _over_logistic_denominator(x, x),
        "log_sigmoid": log_sigmoid,
        "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
        "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
        "gelu": _gelu,
        "mish": lambda x: x * tanh_of_softplus(x),
        "elu": _elu,
        "softplus": _softplus,
    },
)
