"""Picks the convolutions that Winograd's method makes faster, and transforms their weights."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.builtin_types import array_of, dense_filled, dtype_of, sizes_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.loom import ConvolutionOp
from torchloom.dialects.winograd import POINTS, transforms
from torchloom.lowering.backends import backend_of
from torchloom.lowering.planning.costs import USUAL_SIZE, Costs
from torchloom.shape_lib.dtypes import FLOAT32

_LARGEST_PATCH = 36  # With more inputs, the rounding errors grow too large.


@dataclass(frozen=True)
class PrepareWinograd(ModulePass):
    """Gives convolutions with constant weights the transformed ones, where those pay."""

    name = "loom-winograd"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        costs = backend_of(module).costs
        for op in [op for op in module.walk() if isinstance(op, ConvolutionOp)]:
            constant = getattr(producer(op.weights), "value", None)
            is_ready = isinstance(constant, DenseIntOrFPElementsAttr) and _qualifies(op)
            if is_ready and (sides := _best_sides(op, costs)):
                transformed = _transformed(constant, sides)
                Rewriter.insert_op(transformed, InsertPoint.before(op))
                op.operands = [op.input, op.weights, transformed.result, op.output]


def _qualifies(op: ConvolutionOp) -> bool:
    """Whether it is a plain 2-D convolution in float32, with one group, and in no kernel yet."""
    return (
        [(axis.stride, axis.dilation) for axis in op.windows] == [(1, 1)] * 2
        and not (op.depthwise or op.unpacked or op.winograd)
        and op.channel_dim == 1
        and sizes_of(op.weights.type)[:2] == (1, 1)
        and dtype_of(op.weights.type) is dtype_of(op.result.type) is FLOAT32
        and not isinstance(op.parent_op(), scf.ExecuteRegionOp)
    )


def _best_sides(op: ConvolutionOp, costs: Costs) -> tuple[int, ...] | None:
    """The sides of the patch that saves most, if any saves anything."""
    channels = sizes_of(op.weights.type)[-2] or 0
    _, filters, *sizes = sizes_of(op.output.type)
    height, width = (USUAL_SIZE if size is None else size for size in sizes)
    if not (height and width and filters) or channels < costs.fewest_winograd_channels:
        return None
    taps = [axis.taps for axis in op.windows]
    choices = ([side for side in POINTS if side > n] if n > 1 else [1] for n in taps)
    savings = {
        sides: costs.winograd_saving(sides, taps, (height, width), channels, filters)
        for sides in itertools.product(*choices)
        if 1 < math.prod(sides) <= _LARGEST_PATCH
    }
    return max(
        (sides for sides in savings if savings[sides] > 0), key=savings.__getitem__, default=None
    )


def _transformed(packed: Any, sides: tuple[int, ...]) -> arith.ConstantOp:
    [[weights]] = array_of(packed)
    blocks, *taps, channels, block = weights.shape
    matrix = np.kron(*(transforms(side, n).filter for side, n in zip(sides, taps)))

    def fill(array: Any) -> None:
        for source, result in zip(weights, array):  # One block at a time stays in the cache.
            result.reshape(len(matrix), -1)[:] = matrix @ source.reshape(math.prod(taps), -1)

    with np.errstate(all="ignore"):
        return arith.ConstantOp(dense_filled((blocks, *sides, channels, block), FLOAT32, fill))
