"""Simplifies each `quantize` of what comes from dequantized floats.

Such a result may be a step off near a tie, as it may in any runtime with integer kernels.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.dataflow import producer
from torchloom.dialects.functions import nested_ops
from torchloom.dialects.torch_builder import Traced
from torchloom.dialects.torch_ops import TorchOp
from torchloom.passes.dead_code import EliminateDeadCode
from torchloom.passes.quantized.rewriter import (
    CONVOLUTION,
    DEQUANTIZE,
    MATMUL,
    QUANTIZE,
    derived_from_integers,
    functions_with,
    torch_name_of,
)
from torchloom.passes.quantized.steps import StepRewrites
from torchloom.shape_lib.dtypes import FLOAT32, INT32


@dataclass(frozen=True)
class Requantize(ModulePass):
    """Folds clamps, concatenations and a dequantize into the quantize that follows them."""

    name = "torch-requantize"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions_with(module, DEQUANTIZE):
            _Requantization(function).run()
            EliminateDeadCode().apply(ctx, module)
            for op in nested_ops(function):
                if torch_name_of(op) == QUANTIZE:
                    _sink_sums(op)


@dataclass(frozen=True)
class _Grid:
    """The constant arguments of a `quantize` that has one scale."""

    scale: Any
    zero: Any
    lowest: int
    highest: int
    by_reciprocal: bool

    def nearest(self, number: float) -> int:
        with np.errstate(over="ignore"):
            x = np.float32(number)
            steps = x * (1 / self.scale) if self.by_reciprocal else x / self.scale
        return int(np.clip(np.rint(steps) + np.float64(self.zero), self.lowest, self.highest))


class _Requantization(StepRewrites):
    def __init__(self, function: FuncOp) -> None:
        super().__init__(function)
        self.derived = derived_from_integers(function)

    def rewritten(self, op: TorchOp, *arguments: Any) -> Traced | None:
        if op.target != QUANTIZE or op.operands[0] not in self.derived:
            return None
        x, *parameters, lowest, highest, by_reciprocal = arguments
        scale, zero = map(self.elements, parameters)
        if scale is None or zero is None or (scale.size, zero.size) != (1, 1):
            return None
        if x.dtype is not FLOAT32 or scale.dtype != np.float32 or not 0 < scale.item() < math.inf:
            return None
        grid = _Grid(scale.reshape(()), zero.reshape(()), lowest, highest, by_reciprocal)
        return self._quantized(x, grid)

    def _quantized(self, x: Traced, grid: _Grid) -> Traced:
        target, arguments = self.source(x)
        if limits := _limits(target, *arguments):
            lowest, highest = map(grid.nearest, limits)
            return self._quantized(arguments[0], replace(grid, lowest=lowest, highest=highest))
        if target == "cat" and all(piece.dtype is FLOAT32 for piece in arguments[0]):
            pieces = [self._quantized(piece, grid) for piece in arguments[0]]
            return self.first_result("cat", pieces, arguments[1])
        scale, ends = grid.scale, (grid.lowest, grid.highest)
        by_reciprocal = grid.by_reciprocal or x.ssa in self.derived  # A division is slower.
        if steps := self.steps_of(x):
            is_alike = steps.zero.dtype == grid.zero.dtype and (steps.zero == grid.zero).all()
            if is_alike and (steps.scale == scale).all():
                whole = np.iinfo(grid.zero.dtype)
                if ends == (whole.min, whole.max):
                    return steps.integers
                return self.first_result("clamp", steps.integers, *ends)
            if steps.integers.dtype is INT32:  # One multiplier, as ONNX Runtime has it.
                sums, factor, zero = arguments
                factor = self.first_result("div.Tensor", factor, self.literal(scale))
                x, scale = self.first_result(DEQUANTIZE, sums, factor, zero), np.float32(1)
        parameters = map(self.literal, (scale, grid.zero))
        return self.first_result(QUANTIZE, x, *parameters, *ends, by_reciprocal)


def _limits(target: str | None, *arguments: Any) -> tuple[float, float] | None:
    """Those of an op that clamps to constants."""
    if target not in ("relu", "clamp", "hardtanh"):
        return None
    low, high = arguments[1:] or (0, None)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
    return (low, high) if are_numbers and low <= high else None


def _sink_sums(op: Operation) -> None:
    """Moves a product down to the op that quantizes it.

    If another product lay between them, fusion might have to store the first one's sums.
    """
    while (
        (source := producer(op.operands[0])) is not None
        and torch_name_of(source) in (DEQUANTIZE, "add.Tensor", CONVOLUTION, MATMUL)
        and source.parent is op.parent
        and source.results[0].has_one_use()
    ):
        source.detach()
        Rewriter.insert_op(source, InsertPoint.before(op))
        op = source
