"""A complex tensor as two real ones. There is no complex dtype: import leaves only real ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchloom.dialects.torch_builder import TorchBuilder, Traced
from torchloom.dialects.torch_ops import op_class
from torchloom.dialects.torch_values import type_of
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.rules import RULES
from torchloom.shape_lib.symbolic import Dim

Ops = Callable[..., Any]
"""`ops("neg", x)` adds an op, given all of its arguments, and gives its result."""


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


def converted(ops: Ops, x: Any, dtype: DType) -> Any:
    return ops("_to_copy", x, dtype, None, None, None, False, None)


def filled(ops: Ops, shape: Sequence[Dim], value: Any, dtype: DType | None) -> Any:
    return ops("full", list(shape), value, dtype, None, None, None)


def replaced_where(ops: Ops, x: Any, mask: Any, value: float) -> Any:
    return ops("where.self", mask, filled(ops, [], value, x.dtype), x)


def real_ops(b: TorchBuilder, own_result: Any) -> Ops:
    """Adds the ops that stand for a complex one. Export never saw them, so shape rules type them.

    Only that op itself may lack a rule. On parts, it gives `own_result`: a tensor, or a list.
    """

    def traced(value: Any, ssa: Any) -> Traced:
        b.offer(value, ssa)
        return Traced(value.shape, value.dtype, ssa)

    def apply(target: str, *arguments: Any) -> Any:
        codes = (x.code if isinstance(x, DType) else x for x in arguments)
        result = RULES[target](*codes) if target in RULES else own_result
        [ssa] = b.call(target, *arguments, results=[type_of(result)])
        if not isinstance(result, list):
            return traced(result, ssa)
        unpack = op_class("torch.prim.ListUnpack")
        pieces = b.add(unpack.create(operands=[ssa], result_types=list(map(type_of, result))))
        return list(map(traced, result, pieces))

    return apply
