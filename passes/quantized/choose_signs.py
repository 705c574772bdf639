"""Gives activations the sign that the target's dot products take.

Flipping a byte's top bit turns an int8 into the uint8 that is 128 greater, and back. If the zero
point is flipped too, it stands for the same float.
"""

from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from torchloom.dialects.shorthands import converted
from torchloom.dialects.targets import target_of
from torchloom.dialects.torch_builder import Traced
from torchloom.dialects.torch_ops import TorchOp
from torchloom.passes.constants import MOST_SMALL_ELEMENTS
from torchloom.passes.quantized.rewriter import (
    CONVOLUTION,
    DEQUANTIZE,
    MATMUL,
    QUANTIZE,
    Rewrites,
    functions_with,
)
from torchloom.shape_lib.dtypes import INT8, UINT8, DType
from torchloom.shape_lib.rules import OPS
from torchloom.shape_lib.symbolic import product, surely


@dataclass(frozen=True)
class ChooseSigns(ModulePass):
    """Makes the inputs of integer products uint8 or int8, from the ops that quantize them on."""

    name = "torch-choose-signs"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions_with(module, CONVOLUTION, MATMUL):
            _Signs(function, UINT8 if target_of(module).prefers_unsigned else INT8).run()


class _Signs(Rewrites):
    def __init__(self, function: FuncOp, wanted: DType) -> None:
        super().__init__(function)
        self.wanted, self.other = wanted, INT8 if wanted is UINT8 else UINT8
        self.shift = int(wanted.lowest - self.other.lowest)
        self.twins: dict[SSAValue, Traced] = {}
        """For a tensor of the other sign, the one of the wanted sign that it is made from."""

    def rewritten(self, op: TorchOp, *arguments: Any) -> Traced | None:
        if not arguments:
            return None
        first, *others = arguments
        if op.target in (CONVOLUTION, MATMUL):
            weight, zero, weight_zero, *window = others
            x, zeros = self._wanted(first), (self._wanted_zero(zero), self._folded(weight_zero))
            return self.first_result(op.target, x, weight, *zeros, *window)
        if op.target == QUANTIZE and others[1].dtype is self.other:
            scale, zero, lowest, highest, by_reciprocal = others
            limits = lowest + self.shift, highest + self.shift
            return self._restored(
                QUANTIZE, first, scale, self._wanted_zero(zero), *limits, by_reciprocal
            )
        if op.target == "cat" and all(x.dtype is self.other for x in first):
            return self._restored("cat", list(map(self._wanted, first)), *others)
        if not isinstance(first, Traced) or (twin := self.twins.get(first.ssa)) is None:
            return None
        if op.target == DEQUANTIZE:
            return self.first_result(DEQUANTIZE, twin, others[0], self._wanted_zero(others[1]))
        if op.target == "constant_pad_nd" and isinstance(others[1], int):
            return self._restored(op.target, twin, others[0], others[1] + self.shift)
        return self._restored(op.target, twin, *others) if OPS[op.target].picks_elements else None

    def _folded(self, x: Traced) -> Traced:
        """A literal if it can be. The lowering then leaves out the terms of a zero point of 0."""
        return x if (elements := self.elements(x)) is None else self.literal(elements)

    def _wanted(self, x: Traced) -> Traced:
        if x.dtype is self.wanted:
            return x
        return self.twins.get(x.ssa) or self._flipped(x, self.wanted)

    def _wanted_zero(self, zero: Traced) -> Traced:
        return self._folded(self._wanted(zero))

    def _flipped(self, x: Traced, dtype: DType) -> Traced:
        is_small = surely(product(x.dims) <= MOST_SMALL_ELEMENTS)
        if is_small and (elements := self.elements(x)) is not None:
            return self.literal((elements.view(UINT8.numpy) ^ 128).view(dtype.numpy))
        top_bit = 128 if dtype is UINT8 else -128
        return self.first_result("bitwise_xor.Scalar", converted(self.apply, x, dtype), top_bit)

    def _restored(self, target: str, *arguments: Any) -> Traced:
        """Computes the op with the wanted sign, and flips the result for whatever else reads it."""
        twin = self.first_result(target, *arguments)
        self.twins[(result := self._flipped(twin, self.other)).ssa] = twin
        return result
