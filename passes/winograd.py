"""Picks the convolutions that Winograd's method makes faster, and transforms their weights."""

import itertools
import math
from dataclasses import dataclass
from typing import cast

import numpy as np
from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.builtin_types import dense, dtype_of, sizes_of, tensor_type
from torchloom.dialects.functions import functions, nested_ops
from torchloom.dialects.loom import ConvolutionOp
from torchloom.dialects.winograd import EXACT_SIDE, POINTS, transforms
from torchloom.lowering.backends import backend_of
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.planning.costs import USUAL_SIZE, Costs
from torchloom.passes.constants import Constants
from torchloom.shape_lib.dtypes import FLOAT32, FLOAT64, INT16, INT32
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked

_LARGEST_PATCH = 36  # With more inputs, the rounding errors grow too large.


@dataclass(frozen=True)
class PrepareWinograd(ModulePass):
    """Gives convolutions with constant weights the transformed ones, where those pay."""

    name = "loom-winograd"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        costs = backend_of(module).costs
        for function in functions(module):
            ops = (op for op in nested_ops(function) if isinstance(op, ConvolutionOp))
            chosen = {
                op: sides
                for op in filter(_qualifies, ops)
                if (sides := _best_sides(op, sizes_of(op.weights.type)[5] or 0, op.depth, costs))
            }
            if not chosen:
                continue
            constants = Constants(function)
            for op in (op for op in chosen if op.weights in constants):
                b, shape = TensorBuilder(block := Block()), sizes_of(op.weights.type)
                b.location = op.location
                transformed = _transformed(b.adopt(op.weights, cast(Shape, shape)), chosen[op])
                Rewriter.inline_block(block, InsertPoint.before(op))
                op.operands = [op.input, op.weights, transformed.ssa, op.output]


def pays_in_halfwords(op: ConvolutionOp, channels: int, costs: Costs) -> bool:
    """Whether a convolution of bytes would get Winograd's method, if packed in runs of 2."""
    return _is_plain(op) and bool(_best_sides(op, -(-channels // 2), 2, costs))


def _qualifies(op: ConvolutionOp) -> bool:
    """It must be of float32, or of bytes that are multiplied in 16 bits anyway."""
    return (
        not (op.unpacked or op.winograd)
        and (dtype_of(op.weights.type) is dtype_of(op.result.type) is FLOAT32 or op.depth == 2)
        and _is_plain(op)
    )


def _is_plain(op: ConvolutionOp) -> bool:
    """Whether it is a 2-D convolution with one group and no gaps, and in no kernel yet."""
    return (
        [(axis.stride, axis.dilation) for axis in op.windows] == [(1, 1)] * 2
        and not op.depthwise
        and op.channel_dim == 1
        and sizes_of(op.weights.type)[:2] == (1, 1)
        and not isinstance(op.parent_op(), scf.ExecuteRegionOp)
    )


def _best_sides(
    op: ConvolutionOp, channels: int, depth: int, costs: Costs
) -> tuple[int, ...] | None:
    """The sides of the patch that saves most, if any does. A run of `depth` is one channel."""
    _, filters, *sizes = sizes_of(op.output.type)
    height, width = (USUAL_SIZE if size is None else size for size in sizes)
    if not (height and width and filters) or channels < costs.fewest_winograd_channels:
        return None
    taps = [axis.taps for axis in op.windows]
    if depth > 1 and 4 * channels * depth * math.prod(taps) * 255 * 128 > INT32.highest:
        return None  # The sums come out up to four times too large, and must still fit.
    allowed = POINTS if depth == 1 else [EXACT_SIDE]
    choices = ([side for side in allowed if side > n] if n > 1 else [1] for n in taps)
    savings = {
        sides: costs.winograd_saving(sides, taps, (height, width), channels, filters)
        for sides in itertools.product(*choices)
        if 1 < math.prod(sides) <= _LARGEST_PATCH
    }
    return max(
        (sides for sides in savings if savings[sides] > 0), key=savings.__getitem__, default=None
    )


def _transformed(packed: Tensor, sides: tuple[int, ...]) -> Tensor:
    b, (_, _, blocks, height, width, *others) = packed.builder, packed.shape
    down, across = (transforms(side, n).filter for side, n in zip(sides, (height, width)))
    # With the taps innermost, vectors would run along them and not along the filters.
    array = np.einsum("ik,jl->klij", down, across)
    exact, dtype = (FLOAT64, FLOAT32) if packed.dtype.is_float else (INT32, INT16)
    if not dtype.is_float:
        array = np.rint(array * 2 ** sides.count(EXACT_SIDE)).astype(exact.numpy)
    matrix = b.literal(dense(array, tensor_type(array.shape, exact)), exact)

    def term(index: Shape, tap: Shape) -> Value:
        n, row, column, *rest = index
        return matrix[*tap, row, column] * packed[0, 0, n, *tap, *rest].to(exact)

    like = Ranked((blocks, *sides, *others), exact)
    return b.sum(like, (height, width), term).to(dtype)
