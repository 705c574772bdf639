"""A complex tensor as two real ones. There is no complex dtype: import leaves only real ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchloom.dialects.shorthands import Ops, filled
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_values import type_of
from torchloom.passes.inference import infer
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import checked_when_lowered
from torchloom.shape_lib.rules import OPS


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


def replaced_where(ops: Ops, x: Any, mask: Any, value: float) -> Any:
    return ops("where.self", mask, filled(ops, [], value, x.dtype), x)


def real_ops(b: TorchBuilder, own_result: Any) -> Ops:
    """A builder for the real ops that replace a complex one. Shape rules infer their types.

    Only the complex op itself may lack a rule. Applied to a part, it then has the type
    `own_result`.
    """

    def apply(target: str, *arguments: Any) -> Any:
        with checked_when_lowered():
            result = infer(target, *arguments) if OPS[target].rule else own_result
        [ssa] = b.call(target, *arguments, results=[type_of(result)])
        if not isinstance(result, list):
            return b.traced(result, ssa)
        return list(map(b.traced, result, b.unpack(ssa, list(map(type_of, result)))))

    return apply
