"""Folds an eval-mode batch norm into the weights and the bias of the convolution before it."""

from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.dialects.builtin_types import array_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.functions import nested_ops
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_ops import ConstantOp, LiteralOp, TorchOp
from torchloom.dialects.torch_values import UNKNOWN


@dataclass(frozen=True)
class FoldBatchNorm(ModulePass):
    """Turns a convolution and the batch norm after it, both with constant weights, into one."""

    name = "torch-fold-batch-norm"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for op in nested_ops(module):
            source = producer(op.operands[0]) if _is(op, "native_batch_norm") else None
            if _is(source, "convolution"):
                _fold(source, op)


def _is(op: Operation | None, target: str) -> TypeGuard[TorchOp]:
    return isinstance(op, TorchOp) and op.target == target


def _constant(x: SSAValue) -> Any:
    if isinstance(op := producer(x), LiteralOp):
        return array_of(op.value)
    return next(iter(op.attribute_arguments()), None) if isinstance(op, ConstantOp) else UNKNOWN


def _fold(convolution: Operation, norm: Operation) -> None:
    constants = [
        _constant(x)
        for x in (*convolution.operands[1:3], convolution.operands[6], *norm.operands[1:])
    ]
    weight, bias, transposed, gain, shift, mean, variance, training, _, eps = constants
    if not convolution.results[0].has_one_use() or any(x.first_use for x in norm.results[1:]):
        return  # Another reader needs the convolution as it is.
    if any(x is UNKNOWN for x in constants) or transposed or training:
        return
    if weight.itemsize < 4:  # A 16-bit weight would be rounded a second time.
        return

    def exact(x: NDArray[Any] | None, default: float) -> Any:
        return default if x is None else x.astype(np.float64)

    with np.errstate(all="ignore"):
        scale = exact(gain, 1) / np.sqrt(exact(variance, 1) + eps)
        folded_bias = (exact(bias, 0) - exact(mean, 0)) * scale + exact(shift, 0)
        factors = scale.astype(weight.dtype).reshape(-1, *[1] * (weight.ndim - 1))
        folded_bias = folded_bias.astype(weight.dtype)
    if not np.isfinite(factors).all():  # Infinite weights of both signs would sum to NaN.
        return
    builder, plain = TorchBuilder.before(convolution), convolution.operands[1]
    # The product stays an op, so that a saved program need not hold the weights a second time.
    [scaled] = builder.call("mul.Tensor", plain, builder.literal(factors), results=[plain.type])
    convolution.operands[1], convolution.operands[2] = scaled, builder.literal(folded_bias)
    norm.results[0].replace_all_uses_with(convolution.results[0])
    Rewriter.erase_op(norm)
