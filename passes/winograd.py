"""Picks the convolutions that Winograd's method makes faster, and transforms their weights."""

import math
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.builtin_types import array_of, dense, dtype_of, sizes_of, tensor_type
from torchloom.dialects.dataflow import producer
from torchloom.dialects.loom import ConvolutionOp
from torchloom.dialects.winograd import POINTS, USUAL_SIZE, transforms
from torchloom.shape_lib.dtypes import FLOAT32

# Costs, in multiply-adds of one lane.
_FETCHING_A_WEIGHT = 16
_TRANSFORMING_A_NUMBER = 6
_FEWEST_CHANNELS = 16
_WORTHWHILE = 0.85


@dataclass(frozen=True)
class PrepareWinograd(ModulePass):
    """Gives 3x3 convolutions with constant weights the transformed ones, where those pay."""

    name = "loom-winograd"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for op in [op for op in module.walk() if isinstance(op, ConvolutionOp)]:
            constant = getattr(producer(op.weights), "value", None)
            if isinstance(constant, DenseIntOrFPElementsAttr) and (m := _tile_size(op)):
                matrix = transforms(m).filter
                [[weights]] = array_of(constant)
                blocks, _, _, channels, block = weights.shape
                with np.errstate(all="ignore"):
                    exact = np.kron(matrix, matrix) @ weights.reshape(blocks, 9, -1)
                    array = exact.astype(np.float32)
                type_ = tensor_type((blocks, m + 2, m + 2, channels, block), FLOAT32)
                transformed = arith.ConstantOp(dense(array, type_))
                Rewriter.insert_op(transformed, InsertPoint.before(op))
                op.operands = [op.input, op.weights, transformed.result, op.output]


def _tile_size(op: ConvolutionOp) -> int | None:
    is_plain = [(axis.taps, axis.stride, axis.dilation) for axis in op.windows] == [(3, 1, 1)] * 2
    if (
        not is_plain
        or op.depthwise
        or op.winograd
        or op.channel_dim != 1
        or dtype_of(op.input.type) is not FLOAT32
    ):
        return None
    *leading, _, _, _, channels, _ = sizes_of(op.weights.type)
    _, filters, *sizes = sizes_of(op.output.type)
    height, width = (USUAL_SIZE if size is None else size for size in sizes)
    if leading != [1, 1] or not (
        height and width and filters and channels and channels >= _FEWEST_CHANNELS
    ):
        return None

    def cost(m: int) -> float:
        """For one pair of a channel and a filter."""
        tiles = math.ceil(height / m) * math.ceil(width / m)
        transforming = _TRANSFORMING_A_NUMBER * (1 / channels + 1 / filters) * 8
        return (m + 2) ** 2 * (tiles * (1 + transforming) + _FETCHING_A_WEIGHT)

    best = min(POINTS, key=cost)
    return best if cost(best) < _WORTHWHILE * 9 * (height * width + _FETCHING_A_WEIGHT) else None
