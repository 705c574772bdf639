"""Arithmetic, comparisons, casts and activations."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal

import numpy as np

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.known import Known
from torchloom.passes.onnx.ops import ElementType, OnnxOps, Tensor
from torchloom.shape_lib.dtypes import BY_ONNX, FLOAT32, FLOAT64, DType, promote
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.operands import require_same_dtype


def _unary(target: str, *last: Any) -> Callable[..., Tensor]:
    def convert(ops: OnnxOps, x: Tensor, /) -> Tensor:
        return ops.cast(ops(target, x, *last), x.dtype)

    return convert


def _combined(ops: OnnxOps, target: str, a: Tensor, b: Tensor, *last: Any) -> Tensor:
    require_same_dtype(a, b, "the second input")  # ONNX does not promote.
    return ops(target, a, b, *last)


def _binary(target: str, *last: Any) -> Callable[..., Tensor]:
    def convert(ops: OnnxOps, a: Tensor, b: Tensor, /) -> Tensor:
        return _combined(ops, target, a, b, *last)

    return convert


def _variadic(target: str) -> Callable[..., Tensor]:
    def convert(ops: OnnxOps, first: Tensor, /, *others: Tensor) -> Tensor:
        return reduce(lambda a, b: _combined(ops, target, a, b), others, first)

    return convert


_NAMED_AS_IN_ATEN = (
    *("Abs", "Neg", "Reciprocal", "Sqrt", "Floor", "Ceil", "Round"),
    *("Exp", "Expm1", "Log", "Log1p", "Erf", "Relu", "Sigmoid", "HardSwish", "Mish"),
    *("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan"),
    *("Asinh", "Acosh", "Atanh"),
)
converts.update({name: _unary(name.lower()) for name in _NAMED_AS_IN_ATEN})
converts.update(
    Not=_unary("logical_not"),
    BitwiseNot=_unary("bitwise_not"),
    Softplus=_unary("softplus", 1, 40),  # From 40 on, even float64 gives x itself.
    Add=_binary("add.Tensor", 1),
    Sub=_binary("sub.Tensor", 1),
    Mul=_binary("mul.Tensor"),
    Equal=_binary("eq.Tensor"),
    Less=_binary("lt.Tensor"),
    LessOrEqual=_binary("le.Tensor"),
    Greater=_binary("gt.Tensor"),
    GreaterOrEqual=_binary("ge.Tensor"),
    And=_binary("logical_and"),
    Or=_binary("logical_or"),
    Xor=_binary("logical_xor"),
    BitwiseAnd=_binary("bitwise_and.Tensor"),
    BitwiseOr=_binary("bitwise_or.Tensor"),
    BitwiseXor=_binary("bitwise_xor.Tensor"),
    PRelu=_binary("_prelu_kernel"),
    Max=_variadic("maximum"),
    Min=_variadic("minimum"),
)


def _scalar_in(x: Tensor) -> Any:
    """The number in a constant of one element, or else None."""
    return x.array.item() if isinstance(x, Known) and x.array.size == 1 else None


@converts("Sign")
def sign(ops: OnnxOps, x: Tensor, /) -> Tensor:
    """ONNX Runtime keeps a NaN, except in 16 bits. Aten never does."""
    signs = ops("sign", x)
    return ops("where.self", ops("isnan", x), x, signs) if x.dtype in (FLOAT32, FLOAT64) else signs


@converts("Div")
def divide(ops: OnnxOps, a: Tensor, b: Tensor, /) -> Tensor:
    if a.dtype.is_float:
        return _combined(ops, "div.Tensor", a, b)
    return _combined(ops, "div.Tensor_mode", a, b, "trunc")


@converts("Mod")
def modulo(ops: OnnxOps, a: Tensor, b: Tensor, /, *, fmod: int = 0) -> Tensor:
    return _combined(ops, "fmod.Tensor" if fmod else "remainder.Tensor", a, b)


@converts("Pow")
def power(ops: OnnxOps, x: Tensor, exponent: Tensor, /) -> Tensor:
    number = _scalar_in(exponent) if exponent.rank <= x.rank else None
    if x.dtype.is_float and number is not None:
        return ops("pow.Tensor_Scalar", x, number)
    if number is not None and number in range(64):  # Exact, even where float64 would round.
        return ops("pow.Tensor_Scalar", x, int(number))
    operands = [
        ops.cast(operand, _common_dtype(x.dtype, exponent.dtype)) for operand in (x, exponent)
    ]
    return ops.cast(ops("pow.Tensor_Tensor", *operands), x.dtype)


def _common_dtype(a: DType, b: DType) -> DType:
    """A dtype that keeps the digits of both. Aten's promotion would round a large integer."""
    return promote(a, b) if a.is_float == b.is_float else FLOAT64


def _wide_sum(ops: OnnxOps, first: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Adds 16-bit floats in float32, so that a partial sum is not rounded and cannot overflow."""
    total = ops.widened(first)
    for x in others:
        require_same_dtype(first, x, "each input")
        total = ops("add.Tensor", total, ops.widened(x), 1)
    return total


@converts("Sum")
def sum_(ops: OnnxOps, first: Tensor, /, *others: Tensor) -> Tensor:
    return ops.cast(_wide_sum(ops, first, others), first.dtype)


@converts("Mean")
def mean(ops: OnnxOps, first: Tensor, /, *others: Tensor) -> Tensor:
    return ops.cast(ops("div.Scalar", _wide_sum(ops, first, others), 1 + len(others)), first.dtype)


@converts("Where")
def where(ops: OnnxOps, condition: Tensor, a: Tensor, b: Tensor, /) -> Tensor:
    require_same_dtype(a, b, "the third input")
    return ops("where.self", condition, a, b)


@converts("IsNaN")
def is_nan(ops: OnnxOps, x: Tensor, /) -> Tensor:
    return ops("isnan", x)


@converts("IsInf")
def is_infinite(
    ops: OnnxOps, x: Tensor, /, *, detect_negative: int = 1, detect_positive: int = 1
) -> Tensor:
    signs = zip((detect_negative, detect_positive), ("-inf", "inf"))
    # NaN stands for a sign that is not sought, since nothing equals it.
    found = [ops("eq.Scalar", x, float(text if is_sought else "nan")) for is_sought, text in signs]
    return ops("logical_or", *found)


@converts("Cast")
def cast(
    ops: OnnxOps, x: Tensor, /, *, to: ElementType, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    """`saturate` and `round_mode` apply only to 8-bit floats, which are refused."""
    require(to != 0, "to must name an element type")
    return ops.cast(x, BY_ONNX[to])


@converts("CastLike")
def cast_like(
    ops: OnnxOps, x: Tensor, like: Tensor, /, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return ops.cast(x, like.dtype)


@converts("Clip")
def clip(
    ops: OnnxOps, x: Tensor, /, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    low, high = (None if limit is None else ops.number(limit) for limit in (min, max))
    # Attributes are float32, and ONNX Runtime clips 16-bit floats as such until opset 12.
    clipped = ops.widened(x) if ops.opset < 12 else x
    # An omitted limit is the largest finite number. Sizes need none, as they never come near it.
    if x.dtype.is_float and not (isinstance(x, Known) and x.is_symbolic):
        largest = float(np.nextafter(*np.array([np.inf, 0], clipped.dtype.numpy)))
        low, high = -largest if low is None else low, largest if high is None else high
    if low is None and high is None:
        return x
    return ops.cast(ops("clamp", clipped, low, high), x.dtype)


@converts("LeakyRelu")
def leaky_relu(ops: OnnxOps, x: Tensor, /, *, alpha: float = 0.01) -> Tensor:
    return ops("leaky_relu", x, alpha)


@converts("ThresholdedRelu")
def thresholded_relu(ops: OnnxOps, x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return ops("where.ScalarOther", ops("gt.Scalar", ops.widened(x), alpha), x, 0)


@converts("Elu")
def elu(ops: OnnxOps, x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return ops("elu", x, alpha, 1, 1)


@converts("Selu")
def selu(
    ops: OnnxOps, x: Tensor, /, *, alpha: float = 1.67326319, gamma: float = 1.05070102
) -> Tensor:
    return ops("elu", x, alpha, gamma, 1)


@converts("Celu")
def celu(ops: OnnxOps, x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    return ops("celu", x, alpha)


@converts("Gelu")
def gelu(ops: OnnxOps, x: Tensor, /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return ops("gelu", x, approximate)


@converts("Swish")
def swish(ops: OnnxOps, x: Tensor, /, *, alpha: float = 1.0) -> Tensor:
    if alpha == 1:
        return ops("silu", x)
    return ops("mul.Tensor", x, ops("sigmoid", ops("mul.Scalar", x, alpha)))


@converts("HardSigmoid")
def hard_sigmoid(ops: OnnxOps, x: Tensor, /, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops("clamp", ops("add.Scalar", ops("mul.Scalar", x, alpha), beta, 1), 0, 1)


@converts("Softsign")
def softsign(ops: OnnxOps, x: Tensor, /) -> Tensor:
    return ops("div.Tensor", x, ops("add.Scalar", ops("abs", x), 1, 1))


@converts("Dropout")
def dropout(
    ops: OnnxOps,
    x: Tensor,
    /,
    ratio: Tensor | float = 0.5,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    is_training = isinstance(training_mode, TensorMeta) and bool(ops.number(training_mode))
    require(not is_training or ops.number(ratio) == 0, "in training mode the result is random")
    output, mask = ops.apply("native_dropout", x, 0.0, False)
    return output, ops.cast(mask, x.dtype) if ops.opset < 10 else mask
