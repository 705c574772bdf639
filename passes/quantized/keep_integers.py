"""Moves each `dequantize` down past the ops that can do without floats.

What is left between it and the next `quantize` is fused into one kernel, which stores bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from torchloom.dialects.torch_builder import Traced
from torchloom.dialects.torch_ops import TorchOp
from torchloom.passes.dead_code import EliminateDeadCode
from torchloom.passes.quantized.rewriter import (
    CONVOLUTION,
    DEQUANTIZE,
    MATMUL,
    QUANTIZE,
    functions_with,
    torch_name_of,
)
from torchloom.passes.quantized.steps import StepRewrites, Steps
from torchloom.shape_lib.dtypes import INT32
from torchloom.shape_lib.rules import OPS
from torchloom.shape_lib.symbolic import Dim, product

_LARGEST_PRODUCT = 255 * 255  # of two bytes, each less its zero point


@dataclass(frozen=True)
class KeepIntegers(ModulePass):
    """Turns the products, views and pools of dequantized tensors into ops on their integers."""

    name = "torch-keep-integers"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions_with(module, DEQUANTIZE):
            _Integers(function).run()
            EliminateDeadCode().apply(ctx, module)


class _Integers(StepRewrites):
    def __init__(self, function: FuncOp) -> None:
        super().__init__(function)
        self.steps: dict[SSAValue, Steps] = {}

    def floats(self, steps: Steps) -> Traced:
        self.steps[(result := super().floats(steps)).ssa] = steps
        return result

    def rewritten(self, op: TorchOp, *arguments: Any) -> Traced | None:
        if op.target == DEQUANTIZE and (steps := self.steps_of(self.known[op.results[0]])):
            self.steps[op.results[0]] = steps
        if not op.operands or op.operands[0] not in self.steps:
            return None
        rules: dict[str, Callable[..., Traced | None]] = {
            "convolution": self._convolution,
            "linear": self._linear,
            "matmul": self._matmul,
            "add.Tensor": self._add,
            "mean.dim": self._mean,
            "constant_pad_nd": self._pad,
        }
        if OPS[op.target].picks_elements:
            return self._picked(op, *arguments)
        if OPS[op.target].averages:
            return self._average(op.target, *arguments)
        return rules[op.target](*arguments) if op.target in rules else None

    # Views and pools

    def _picked(self, op: TorchOp, x: Traced, *arguments: Any) -> Traced | None:
        if not math.isinf((steps := self.steps[x.ssa]).reach):
            return None  # Sums are not stored, but requantized first.
        # A window outside the input gives -inf, which is the lowest integer only once quantized.
        users = {torch_name_of(use.operation) for use in op.results[0].uses}
        if OPS[op.target].picks_elements == "greatest" and users != {QUANTIZE}:
            return None
        if not steps.vary_only_along() and op.target not in ("permute", "expand"):
            return None
        picked = self.first_result(op.target, steps.integers, *arguments)
        if op.target == "permute":
            return self.floats(steps.permuted(picked, *arguments))
        return self.floats(Steps.of(picked, steps.scale, steps.zero))

    def _pad(self, x: Traced, pad: Any, value: Any) -> Traced | None:
        if not (steps := self.steps[x.ssa]).vary_only_along() or value != 0:
            return None
        padded = self.apply("constant_pad_nd", steps.integers, pad, steps.zero.item())
        return self.floats(replace(steps, integers=padded))

    def _mean(self, x: Traced, dims: Any, keepdim: bool, dtype: Any = None) -> Traced | None:
        steps = self.steps[x.ssa]
        if not (dims and x.rank and dtype is None and steps.are_bytes and steps.vary_only_along()):
            return None
        count = product(x.dims[dim] for dim in dims)
        if not isinstance(count, int) or not 0 < count * 255 <= INT32.highest:
            return None
        sums = self.apply("sum.dim_IntList", steps.integers, dims, keepdim, INT32)
        zero = self.literal(steps.zero.item() * count, np.int32)
        scale = self.parameter(steps.scale / count)
        return self._sums(self.apply("sub.Tensor", sums, zero, 1), scale, 255 * count)

    def _average(self, target: str, x: Traced, *arguments: Any) -> Traced | None:
        """Sums whole steps, which is exact in any order, and scales only the averages."""
        is_global = OPS[target].averages == "adaptively" and set(arguments[0]) == {1}
        if is_global and (mean := self._mean(x, list(range(-OPS[target].pooled_axes, 0)), True)):
            return mean
        if not (steps := self.steps[x.ssa]).vary_only_along() or steps.scale.item() == 1:
            return None
        whole = self.floats(replace(steps, scale=np.ones_like(steps.scale)))
        averages = self.apply(target, whole, *arguments)
        return self.first_result("mul.Tensor", averages, self.parameter(steps.scale))

    # Products

    def _factors(
        self, x: Traced, weight: Traced, filter_axis: int, terms: Dim
    ) -> tuple[Steps, Steps] | None:
        """The two operands of a product, if they are bytes whose sums have one scale and fit."""
        first, second = self.steps.get(x.ssa), self.steps.get(weight.ssa)
        if not (first and second and first.are_bytes and second.are_bytes):
            return None
        fit = isinstance(terms, int) and terms * _LARGEST_PRODUCT <= INT32.highest
        have_one_scale = first.vary_only_along() and second.vary_only_along(filter_axis)
        return (first, second) if fit and have_one_scale else None

    def _scale(self, first: Steps, second: Steps, shape: list[int]) -> Traced:
        """That of a product's sums. It is an op, so that a file need not hold it too."""
        scales = (self.parameter(own.scale.reshape(shape)) for own in (first, second))
        return self.first_result("mul.Tensor", *scales)

    def _sums(self, sums: Traced, scale: Traced, reach: Any) -> Traced:
        result = self.first_result(DEQUANTIZE, sums, scale, self.literal(0, np.int32))
        self.steps[result.ssa] = Steps.of(sums, self.elements(scale), np.int32(0), reach)
        return result

    def _convolution(
        self, x: Traced, weight: Traced, bias: Traced | None, *others: Any
    ) -> Traced | None:
        *window, is_transposed, _, groups = others
        terms = product(weight.dims[1:])
        if is_transposed or not (factors := self._factors(x, weight, 0, terms)):
            return None
        zeros = (self.parameter(own.zero.ravel()) for own in factors)
        sums = self.apply(CONVOLUTION, *(own.integers for own in factors), *zeros, *window, groups)
        by_filter = [-1, *[1] * (x.rank - 2)]
        scale = self._scale(*factors, by_filter)
        return self._biased(self._sums(sums, scale, terms * _LARGEST_PRODUCT), bias, by_filter)

    def _matmul(self, x: Traced, y: Traced) -> Traced | None:
        if y.rank < 2 or not (factors := self._factors(x, y, y.rank - 1, x.dims[-1])):
            return None
        zeros = (self.parameter(own.zero.ravel()) for own in factors)
        sums = self.apply(MATMUL, *(own.integers for own in factors), *zeros)
        return self._sums(sums, self._scale(*factors, [-1]), x.dims[-1] * _LARGEST_PRODUCT)

    def _linear(self, x: Traced, weight: Traced, bias: Traced | None) -> Traced | None:
        if weight.rank != 2 or not (factors := self._factors(x, weight, 0, x.dims[-1])):
            return None
        turned = self.apply("permute", factors[1].integers, [1, 0])
        sums = self._matmul(x, self.floats(factors[1].permuted(turned, [1, 0])))
        return sums and self._biased(sums, bias, bias and list(bias.dims))

    def _biased(self, sums: Traced, bias: Traced | None, shape: Any) -> Traced:
        """`shape` makes the bias broadcast along the filters."""
        if bias is None:
            return sums
        if steps := self.steps.get(bias.ssa):
            scale, zero = (
                x.reshape(shape if x.size > 1 else ()) for x in (steps.scale, steps.zero)
            )
            bias = self.floats(Steps.of(self.apply("view", steps.integers, shape), scale, zero))
        else:
            bias = self.first_result("view", bias, shape)
        return self._add(sums, bias, 1) or self.first_result("add.Tensor", sums, bias, 1)

    def _add(self, x: Traced, y: Any, alpha: Any) -> Traced | None:
        """A bias in the steps of a product's sums is added to them."""
        sums, bias = self.steps.get(x.ssa), isinstance(y, Traced) and self.steps.get(y.ssa)
        if not (sums and bias) or alpha != 1 or bias.zero.any() or y.rank > x.rank:
            return None
        target, arguments = self.source(bias.integers)
        numbers = self.elements(arguments[0] if target == "expand" else bias.integers)
        if numbers is None or numbers.dtype != np.int32:
            return None
        reach = sums.reach + np.abs(numbers.astype(np.int64)).max(initial=0)
        if reach > INT32.highest or not np.allclose(bias.scale, sums.scale, rtol=1e-6, atol=0):
            return None
        total = self.apply("add.Tensor", sums.integers, bias.integers, 1)
        _, (_, scale, _) = self.source(x)
        return self._sums(total, scale, reach)
