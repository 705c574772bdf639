"""From floats to integer steps, and back."""

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.dtypes import FLOAT64, INT32, INT64
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim


@lowers("torchloom.quantize")
def quantize(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    lowest: Dim,
    highest: Dim,
    by_reciprocal: bool,
) -> Tensor:
    factor = scale.map(lambda step: 1 / step, x.dtype) if by_reciprocal else scale.to(x.dtype)
    # These hold every step.
    exact, whole = (FLOAT64, INT64) if result.dtype is INT32 else (x.dtype.widened, INT32)

    def element(*index: Dim) -> Value:
        steps = x[index]
        if not scale.is_all(1):
            by = factor.broadcast_at(index)
            steps = steps * by if by_reciprocal else steps / by
        steps, has_zero = steps.to(exact), not zero_point.is_all(0)
        zero = zero_point.broadcast_at(index) if has_zero else b.constant(0, whole)
        low, high = (limit - zero.to(exact) for limit in (lowest, highest))
        steps = b.select(steps > low, steps, low)  # Unlike a maximum, this drops a NaN.
        steps = b.select(steps < high, steps, high)
        rounded = steps.math("roundeven").to(whole)
        return rounded + zero.to(whole) if has_zero else rounded

    return b.tabulate(result, element)


@lowers("torchloom.dequantize")
def dequantize(
    b: TensorBuilder, result: Ranked, x: Tensor, scale: Tensor, zero_point: Tensor
) -> Tensor:
    def element(*index: Dim) -> Value:
        steps, step = (t.broadcast_at(index).to(result.dtype.widened) for t in (x, scale))
        if not zero_point.is_all(0):
            steps -= zero_point.broadcast_at(index).to(steps.dtype)
        return steps * step

    return b.tabulate(result, element)
