"""Picks the convolutions that Winograd's method makes faster, and transforms their weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.builtin_types import array_of, dense, dtype_of, sizes_of, tensor_type
from torchloom.dialects.dataflow import producer
from torchloom.dialects.loom import ConvolutionOp
from torchloom.dialects.winograd import POINTS, transforms
from torchloom.lowering.backends import backend_of
from torchloom.lowering.planning.costs import USUAL_SIZE, Costs
from torchloom.shape_lib.dtypes import FLOAT32


@dataclass(frozen=True)
class PrepareWinograd(ModulePass):
    """Gives 3x3 convolutions with constant weights the transformed ones, where those pay."""

    name = "loom-winograd"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        costs = backend_of(module).costs
        for op in [op for op in module.walk() if isinstance(op, ConvolutionOp)]:
            constant = getattr(producer(op.weights), "value", None)
            is_ready = isinstance(constant, DenseIntOrFPElementsAttr) and _qualifies(op)
            if is_ready and (unit := _best_unit(op, costs)):
                transformed = _transformed(constant, unit)
                Rewriter.insert_op(transformed, InsertPoint.before(op))
                op.operands = [op.input, op.weights, transformed.result, op.output]


def _qualifies(op: ConvolutionOp) -> bool:
    """Whether it is a plain 3x3 convolution in float32, with one group, and in no kernel yet."""
    return (
        [(axis.taps, axis.stride, axis.dilation) for axis in op.windows] == [(3, 1, 1)] * 2
        and not (op.depthwise or op.unpacked or op.winograd)
        and op.channel_dim == 1
        and sizes_of(op.weights.type)[:2] == (1, 1)
        and dtype_of(op.weights.type) is dtype_of(op.result.type) is FLOAT32
        and not isinstance(op.parent_op(), scf.ExecuteRegionOp)
    )


def _best_unit(op: ConvolutionOp, costs: Costs) -> int | None:
    """The side of the square of outputs that saves most, if any saves anything."""
    channels = sizes_of(op.weights.type)[-2] or 0
    _, filters, *sizes = sizes_of(op.output.type)
    height, width = (USUAL_SIZE if size is None else size for size in sizes)
    if not (height and width and filters) or channels < costs.fewest_winograd_channels:
        return None
    savings = {
        unit: costs.winograd_saving(unit, height, width, channels, filters) for unit in POINTS
    }
    best = max(savings, key=savings.__getitem__)
    return best if savings[best] > 0 else None


def _transformed(packed: Any, unit: int) -> arith.ConstantOp:
    matrix, [[weights]] = transforms(unit).filter, array_of(packed)
    blocks, _, _, channels, block = weights.shape
    with np.errstate(all="ignore"):
        array = (np.kron(matrix, matrix) @ weights.reshape(blocks, 9, -1)).astype(np.float32)
    type_ = tensor_type((blocks, unit + 2, unit + 2, channels, block), FLOAT32)
    return arith.ConstantOp(dense(array, type_))
