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
from xdsl.ir import Operation, SSAValue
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
    Rewrites,
    functions_with,
    target_of,
)
from torchloom.shape_lib.dtypes import FLOAT32, INT32
from torchloom.shape_lib.rules import OPS
from torchloom.shape_lib.rules.quantization import BYTES
from torchloom.shape_lib.symbolic import Dim, product

_LARGEST_PRODUCT = 255 * 255  # of two bytes, each less its zero point


@dataclass(frozen=True)
class KeepIntegers(ModulePass):
    """Turns the products, views and pools of dequantized tensors into ops on their integers."""

    name = "torch-keep-integers"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in list(functions_with(module, DEQUANTIZE)):
            _Integers(function).run()
            EliminateDeadCode().apply(ctx, module)
            for op in nested_ops(function):
                if target_of(op) == QUANTIZE:
                    _sink_sums(op)


@dataclass(frozen=True)
class _Steps:
    """The floats `(integers - zero) * scale`. The two arrays have the rank of the integers."""

    integers: Traced
    scale: Any
    zero: Any
    reach: float = math.inf
    """If they are sums: how far from 0 they may be."""

    @property
    def are_bytes(self) -> bool:
        return self.integers.dtype in BYTES

    def vary_only_along(self, *axes: int) -> bool:
        """Whether the scale and the zero point are the same along all other axes."""
        sizes = enumerate(np.broadcast_shapes(self.scale.shape, self.zero.shape))
        return all(size == 1 or axis in axes for axis, size in sizes)

    def permuted(self, integers: Traced, axes: Any) -> "_Steps":
        return _Steps(integers, self.scale.transpose(axes), self.zero.transpose(axes))


class _Integers(Rewrites):
    def __init__(self, function: FuncOp) -> None:
        super().__init__(function)
        self.steps: dict[SSAValue, _Steps] = {}
        self.derived: set[SSAValue] = set()
        """The floats that are computed from dequantized ones."""

    def rewritten(self, op: TorchOp, *arguments: Any) -> Traced | None:
        if op.target == QUANTIZE:
            return self._quantized(*arguments) if arguments[0].ssa in self.derived else None
        listed = (x for a in arguments for x in (a if isinstance(a, list) else [a]))
        tensors = [x.ssa for x in listed if isinstance(x, Traced)]
        if op.target == DEQUANTIZE or not self.derived.isdisjoint(tensors):
            self.derived.add(op.results[0])
        if op.target == DEQUANTIZE:
            if steps := self._given(*arguments):
                self.steps[op.results[0]] = steps
            return None
        if self.steps.keys().isdisjoint(tensors):
            return None
        rules: dict[str, Callable[..., Traced | None]] = {
            "convolution": self._convolution,
            "linear": self._linear,
            "matmul": self._matmul,
            "add.Tensor": self._add,
            "mean.dim": self._mean,
            "adaptive_avg_pool2d": self._global_pool,
            "_adaptive_avg_pool2d": self._global_pool,
            "constant_pad_nd": self._pad,
        }
        if OPS[op.target].picks_elements:
            return self._picked(op, *arguments)
        return rules[op.target](*arguments) if op.target in rules else None

    def _given(self, x: Traced, scale: Traced, zero: Traced) -> _Steps | None:
        arrays = [self.elements(scale), self.elements(zero)]
        if scale.dtype is not FLOAT32 or any(a is None or not a.size for a in arrays):
            return None
        if not (np.isfinite(arrays[0]) & (arrays[0] > 0)).all():
            return None
        return _Steps(x, *(_compact(array, x.rank) for array in arrays))

    def _floats(self, steps: _Steps) -> Traced:
        scale, zero = (self._parameter(x) for x in (steps.scale, steps.zero))
        floats: Traced = self.apply(DEQUANTIZE, steps.integers, scale, zero)
        self.steps[floats.ssa] = steps
        self.derived.add(floats.ssa)
        return floats

    def _parameter(self, array: Any, *shape: int) -> Traced:
        return self.literal(
            array.reshape(()) if array.size == 1 else array.reshape(shape or array.shape)
        )

    # Views and pools

    def _picked(self, op: TorchOp, x: Traced, *arguments: Any) -> Traced | None:
        if (steps := self.steps.get(x.ssa)) is None or not math.isinf(steps.reach):
            return None
        # A window outside the input gives -inf, which is the lowest integer only once quantized.
        users = {target_of(use.operation) for use in op.results[0].uses}
        if OPS[op.target].picks_elements == "greatest" and users != {QUANTIZE}:
            return None
        if not steps.vary_only_along() and op.target not in ("permute", "expand"):
            return None
        picked = self.first_result(op.target, steps.integers, *arguments)
        if op.target == "permute":
            return self._floats(steps.permuted(picked, *arguments))
        scale, zero = (_compact(array, picked.rank) for array in (steps.scale, steps.zero))
        return self._floats(_Steps(picked, scale, zero))

    def _pad(self, x: Traced, pad: Any, value: Any) -> Traced | None:
        if not (steps := self.steps[x.ssa]).vary_only_along() or value != 0:
            return None
        padded = self.apply("constant_pad_nd", steps.integers, pad, steps.zero.item())
        return self._floats(replace(steps, integers=padded))

    def _mean(self, x: Traced, dims: Any, keepdim: bool, dtype: Any = None) -> Traced | None:
        steps, count = self.steps[x.ssa], product(x.dims[dim] for dim in dims or ())
        if not (dims and dtype is None and steps.are_bytes and steps.vary_only_along()):
            return None
        if not isinstance(count, int) or not 0 < count * 255 <= INT32.highest:
            return None
        sums = self.apply("sum.dim_IntList", steps.integers, dims, keepdim, INT32)
        zero = self.literal(steps.zero.item() * count, np.int32)
        return self._sums(
            self.apply("sub.Tensor", sums, zero, 1), steps.scale.flat[0] / count, 255 * count
        )

    def _global_pool(self, x: Traced, sizes: Any) -> Traced | None:
        return self._mean(x, [-2, -1], True) if set(sizes) == {1} else None

    # Products

    def _factors(
        self, x: Traced, weight: Traced, filter_axis: int, terms: Dim
    ) -> tuple[_Steps, _Steps] | None:
        """The two operands of a product, if they are bytes whose sums have one scale and fit."""
        first, second = self.steps.get(x.ssa), self.steps.get(weight.ssa)
        if not (first and second and first.are_bytes and second.are_bytes):
            return None
        fit = isinstance(terms, int) and terms * _LARGEST_PRODUCT <= INT32.highest
        have_one_scale = first.vary_only_along() and second.vary_only_along(filter_axis)
        return (first, second) if fit and have_one_scale else None

    def _sums(self, sums: Traced, scale: Any, reach: Any) -> Traced:
        zero = _compact(np.int32(0), sums.rank)
        return self._floats(_Steps(sums, _compact(scale, sums.rank), zero, reach))

    def _convolution(
        self, x: Traced, weight: Traced, bias: Traced | None, *others: Any
    ) -> Traced | None:
        *window, is_transposed, _, groups = others
        terms = product(weight.dims[1:])
        if is_transposed or not (factors := self._factors(x, weight, 0, terms)):
            return None
        zeros = (self._parameter(own.zero, -1) for own in factors)
        sums = self.apply(CONVOLUTION, *(own.integers for own in factors), *zeros, *window, groups)
        by_filter = [-1, *[1] * (x.rank - 2)]
        scale = (factors[0].scale * factors[1].scale).reshape(by_filter)
        return self._biased(self._sums(sums, scale, terms * _LARGEST_PRODUCT), bias, by_filter)

    def _matmul(self, x: Traced, y: Traced) -> Traced | None:
        if y.rank < 2 or not (factors := self._factors(x, y, y.rank - 1, x.dims[-1])):
            return None
        zeros = (self._parameter(own.zero, -1) for own in factors)
        sums = self.apply(MATMUL, *(own.integers for own in factors), *zeros)
        scale = (factors[0].scale * factors[1].scale).ravel()
        return self._sums(sums, scale, x.dims[-1] * _LARGEST_PRODUCT)

    def _linear(self, x: Traced, weight: Traced, bias: Traced | None) -> Traced | None:
        if weight.rank != 2 or not (factors := self._factors(x, weight, 0, x.dims[-1])):
            return None
        turned = self.apply("permute", factors[1].integers, [1, 0])
        sums = self._matmul(x, self._floats(factors[1].permuted(turned, [1, 0])))
        return sums and self._biased(sums, bias, bias and bias.dims)

    def _biased(self, sums: Traced, bias: Traced | None, shape: Any) -> Traced:
        if bias is None:
            return sums
        shaped = self.apply("view", bias, list(shape))
        if steps := self.steps.get(bias.ssa):
            arrays = (
                array.reshape(shape if array.size > 1 else ())
                for array in (steps.scale, steps.zero)
            )
            integers = self.apply("view", steps.integers, list(shape))
            shaped = self._floats(_Steps(integers, *(_compact(a, len(shape)) for a in arrays)))
        total: Traced = self._add(sums, shaped, 1) or self.apply("add.Tensor", sums, shaped, 1)
        self.derived.add(total.ssa)
        return total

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
        return self._floats(replace(sums, integers=total, reach=reach))

    # Requantization

    def _quantized(
        self, x: Traced, scale: Traced, zero: Traced, lowest: int, highest: int, by_reciprocal: bool
    ) -> Traced | None:
        """`x` comes from integers, so a result that is a step off near a tie is as good."""
        step, origin = self.elements(scale), self.elements(zero)
        if step is None or origin is None or (step.size, origin.size) != (1, 1):
            return None
        if not x.dtype is scale.dtype is FLOAT32 or not 0 < step.item() < math.inf:
            return None
        step, origin = step.reshape(()), origin.reshape(())

        def quantized_number(number: float) -> int:
            with np.errstate(over="ignore"):
                steps = (
                    np.float32(number) * (1 / step) if by_reciprocal else np.float32(number) / step
                )
            return int(np.clip(np.rint(steps) + np.float64(origin), lowest, highest))

        def requantized(x: Traced, lowest: int, highest: int) -> Traced:
            (target, arguments), factor = self.source(x), step
            if limits := _limits(target, *arguments):
                low, high = (min(max(quantized_number(n), lowest), highest) for n in limits)
                return requantized(arguments[0], low, high)
            if target == "cat" and all(piece.dtype is FLOAT32 for piece in arguments[0]):
                pieces = [requantized(piece, lowest, highest) for piece in arguments[0]]
                return self.first_result("cat", pieces, arguments[1])
            if steps := self.steps.get(x.ssa):
                dtype = steps.integers.dtype
                assert dtype is not None
                is_same = dtype is zero.dtype and (steps.scale == step).all()
                if is_same and (steps.zero == origin).all():
                    is_whole = (lowest, highest) == (dtype.lowest, dtype.highest)
                    clamp = ("clamp", steps.integers, lowest, highest)
                    return steps.integers if is_whole else self.first_result(*clamp)
                if dtype is INT32:  # One multiplier, as integer kernels elsewhere have it.
                    x, factor = (
                        self._floats(replace(steps, scale=steps.scale / step)),
                        np.float32(1),
                    )
            parameters = self.literal(factor), self.literal(origin)
            is_quick = by_reciprocal or x.ssa in self.derived
            return self.first_result(QUANTIZE, x, *parameters, lowest, highest, is_quick)

        return requantized(x, lowest, highest)


def _compact(array: Any, rank: int) -> Any:
    """With ones before its sizes, up to `rank`. Just one element, if all are equal."""
    array = np.asarray(array)
    if (array == array.flat[0]).all():
        return array.flat[0].reshape([1] * rank)
    return array.reshape(*[1] * (rank - array.ndim), *array.shape)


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
        and target_of(source) in (DEQUANTIZE, "add.Tensor", CONVOLUTION, MATMUL)
        and source.parent is op.parent
        and source.results[0].has_one_use()
    ):
        source.detach()
        Rewriter.insert_op(source, InsertPoint.before(op))
        op = source
