"""What the rewrites of quantized models share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import array_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.functions import functions, nested_ops
from torchloom.dialects.locations import blaming
from torchloom.dialects.torch_builder import Traced
from torchloom.dialects.torch_ops import LiteralOp, TorchOp
from torchloom.dialects.torch_types import ListType, ValueTensorType
from torchloom.dialects.torch_values import type_of
from torchloom.passes.inference import is_known
from torchloom.passes.tracer import Tracer
from torchloom.shape_lib.dtypes import BY_NAME
from torchloom.shape_lib.meta import TensorMeta

QUANTIZE, DEQUANTIZE = "torchloom.quantize", "torchloom.dequantize"
CONVOLUTION, MATMUL = "torchloom.integer_convolution", "torchloom.integer_matmul"
_RESHAPES = ("view", "reshape", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")


def functions_with(module: ModuleOp, *targets: str) -> Iterable[FuncOp]:
    return (f for f in functions(module) if any(target_of(op) in targets for op in nested_ops(f)))


def target_of(op: object) -> str | None:
    return op.target if isinstance(op, TorchOp) else None


def derived_from_integers(function: FuncOp) -> set[SSAValue]:
    """The tensors, and lists of them, that are computed from the result of a `dequantize`."""
    derived: set[SSAValue] = set()
    for op in nested_ops(function):
        if target_of(op) == DEQUANTIZE or not derived.isdisjoint(op.operands):
            derived.update(x for x in op.results if isinstance(x.type, ValueTensorType | ListType))
    return derived


class Rewrites(Tracer):
    """Gives each op's uses to what `rewritten` builds for it. The op stays, for `dce` to remove."""

    def run(self) -> None:
        for op in self.walk(self.function.body.block):
            if not isinstance(op, TorchOp):
                continue
            self.keep(op)
            has_one_result = op.results and not any(x.first_use for x in op.results[1:])
            if op.regions or not has_one_result or not is_known(self.known.arguments(op)):
                continue
            with blaming(op):
                new = self.rewritten(op, *self.known.arguments(op))
            if new is not None:
                old = op.results[0]
                if type_of(new) != old.type:  # The text says more of the sizes, or less.
                    new = self.record(self.builder.cast(new.ssa, old.type), self.known[old])
                old.replace_all_uses_with(new.ssa)

    def rewritten(self, op: TorchOp, *arguments: Any) -> Traced | None:
        raise NotImplementedError

    def first_result(self, target: str, *arguments: Any) -> Traced:
        result = self.apply(target, *arguments)
        first: Traced = result[0] if isinstance(result, tuple) else result
        return first

    def source(self, x: Traced) -> tuple[str | None, list[Any]]:
        """The target and the arguments of the op that gives `x`."""
        op = producer(x.ssa)
        return (op.target, self.known.arguments(op)) if isinstance(op, TorchOp) else (None, [])

    def elements(self, x: Traced) -> Any:
        """The array of a constant, in the forms that scales and zero points have. Else None."""
        (target, arguments), shape = self.source(x), [n for n in x.dims if isinstance(n, int)]
        if x.dtype is None or len(shape) < x.rank:
            return None
        if isinstance(op := producer(x.ssa), LiteralOp):
            return np.broadcast_to(array_of(op.value).view(x.dtype.numpy), shape)
        if target == "full" and isinstance(arguments[1], int | float):
            return np.full(shape, arguments[1]).astype(x.dtype.numpy)
        if target in _RESHAPES and (inner := self.elements(arguments[0])) is not None:
            return inner.reshape(shape)
        if target == "mul.Tensor":
            first, second = map(self.elements, arguments)
            is_alike = first is not None and second is not None and first.dtype == second.dtype
            return first * second if is_alike else None
        return None

    def literal(self, elements: ArrayLike, dtype: Any = None) -> Traced:
        array = np.asarray(elements, dtype)
        meta = TensorMeta(array.shape, BY_NAME[array.dtype.name])
        result: Traced = self.record(self.builder.literal(array), meta)
        return result
