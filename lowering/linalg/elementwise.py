"""Elementwise ops: each is a function of values, applied after broadcasting and promotion."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.meta import Ranked


def pointwise(
    function: Callable[..., Value], b: TensorBuilder, result: Ranked, *operands: Any
) -> Tensor:
    """Applies `function` in the result's type, or in float32 for a 16-bit one, and rounds once."""
    dtype = result.dtype

    def element(operand: Any, index: tuple[Any, ...]) -> Value | None:
        if isinstance(operand, Tensor):
            return operand.broadcast_at(index).to(dtype).to(dtype.widened)
        return None if operand is None else b.value(operand, dtype.widened)

    return b.tabulate(result, lambda *index: function(*(element(x, index) for x in operands)))


def scaled_sum(
    sign: Callable[..., Value], b: TensorBuilder, result: Ranked, *operands: Any
) -> Tensor:
    x, other, alpha = operands
    if alpha == 1:
        return pointwise(sign, b, result, x, other)
    return pointwise(lambda p, q, scale: sign(p, q * scale), b, result, x, other, alpha)


def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "mul.Tensor": operator.mul,
    "mul.Scalar": operator.mul,
    "div.Tensor": operator.truediv,
    "div.Scalar": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "maximum": Value.maximum,
    "minimum": Value.minimum,
    "clamp": clamp,
    "relu": lambda x: x.maximum(0),
    "round": lambda x: x.math("roundeven") if x.dtype.is_float else x,
}
lowers.update({name: partial(pointwise, function) for name, function in _FUNCTIONS.items()})
for _overload in ("Tensor", "Scalar"):
    lowers[f"add.{_overload}"] = partial(scaled_sum, operator.add)
    lowers[f"sub.{_overload}"] = partial(scaled_sum, operator.sub)


@lowers("_to_copy")
def to_copy(b: TensorBuilder, result: Ranked, x: Tensor, *options: object) -> Tensor:
    return x.to(result.dtype)
