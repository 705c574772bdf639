"""A complex tensor as two real ones. There is no complex dtype: import leaves only real ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchloom.dialects.torch_builder import TorchBuilder, Traced
from torchloom.dialects.torch_ops import op_class
from torchloom.dialects.torch_values import type_of
from torchloom.passes.decompositions import Ops
from torchloom.passes.inference import infer
from torchloom.shape_lib.indices import Shape


@dataclass(frozen=True)
class Complex:
    real: Any
    imag: Any

    @property
    def dims(self) -> Shape:
        return tuple(self.real.dims)

    def map(self, function: Callable[[Any], Any]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


def multiplied(ops: Ops, times: Callable[[Any, Any], Any], a: Complex, b: Complex) -> Complex:
    """A product of any kind, from `times` for real tensors."""
    return Complex(
        ops("sub.Tensor", times(a.real, b.real), times(a.imag, b.imag), 1),
        ops("add.Tensor", times(a.real, b.imag), times(a.imag, b.real), 1),
    )


def real_ops(b: TorchBuilder) -> Ops:
    """Adds ops that export never saw, so that their types come from our own shape rules."""

    def traced(value: Any, ssa: Any) -> Traced:
        b.offer(value, ssa)
        return Traced(value.shape, value.dtype, ssa)

    def apply(target: str, *arguments: Any) -> Any:
        result = infer(target, *arguments)
        [ssa] = b.call(target, *arguments, results=[type_of(result)])
        if not isinstance(result, list):
            return traced(result, ssa)
        unpack = op_class("torch.prim.ListUnpack")
        pieces = b.add(unpack.create(operands=[ssa], result_types=list(map(type_of, result))))
        return list(map(traced, result, pieces))

    return apply
