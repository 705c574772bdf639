"""What the rewrites of quantized models share."""

from collections.abc import Iterable
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from torchloom.dialects.dataflow import producer
from torchloom.dialects.functions import functions, nested_ops
from torchloom.dialects.locations import blaming
from torchloom.dialects.torch_builder import Traced
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.torch_types import ListType, ValueTensorType
from torchloom.dialects.torch_values import type_of
from torchloom.passes.folding_tracer import FoldingTracer
from torchloom.passes.inference import is_known

QUANTIZE, DEQUANTIZE = "torchloom.quantize", "torchloom.dequantize"
CONVOLUTION, MATMUL = "torchloom.integer_convolution", "torchloom.integer_matmul"


def functions_with(module: ModuleOp, *targets: str) -> Iterable[FuncOp]:
    return (
        f for f in functions(module) if any(torch_name_of(op) in targets for op in nested_ops(f))
    )


def torch_name_of(op: object) -> str | None:
    return op.target if isinstance(op, TorchOp) else None


def derived_from_integers(function: FuncOp) -> set[SSAValue]:
    """The tensors, and lists of them, that are computed from the result of a `dequantize`."""
    derived: set[SSAValue] = set()
    for op in nested_ops(function):
        if torch_name_of(op) == DEQUANTIZE or not derived.isdisjoint(op.operands):
            derived.update(x for x in op.results if isinstance(x.type, ValueTensorType | ListType))
    return derived


class Rewrites(FoldingTracer):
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

    def evaluates(self, target: str) -> bool:
        return super().evaluates(target) or target in ("mul.Tensor", "div.Tensor")  # of scales

    def elements(self, x: Traced) -> Any:
        """The array of a constant. Else None."""
        return value.array if (value := self.constant(x)) and not value.is_symbolic else None
