"""From floats to integer steps, and back."""

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.dtypes import FLOAT64, INT32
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
    exact = FLOAT64 if result.dtype is INT32 else x.dtype.widened  # It holds every step.

    def element(*index: Dim) -> Value:
        by = factor.broadcast_at(index)
        steps = (x[index] * by if by_reciprocal else x[index] / by).math("roundeven").to(exact)
        steps += zero_point.broadcast_at(index).to(exact)
        steps = b.select(steps > lowest, steps, lowest)  # Unlike a maximum, this drops a NaN.
        return b.select(steps < highest, steps, highest)

    return b.tabulate(result, element)


@lowers("torchloom.dequantize")
def dequantize(
    b: TensorBuilder, result: Ranked, x: Tensor, scale: Tensor, zero_point: Tensor
) -> Tensor:
    def element(*index: Dim) -> Value:
        operands = (x, zero_point, scale)
        steps, zero, step = (t.broadcast_at(index).to(result.dtype.widened) for t in operands)
        return (steps - zero) * step

    return b.tabulate(result, element)
