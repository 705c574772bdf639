"""Decomposition: `aten.t` becomes `aten.permute`, `aten.stack` becomes `aten.cat`, and so on."""

from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.base.target import CUDA
from torchloom.dialects.functions import crosses_a_region, functions
from torchloom.dialects.locations import blaming
from torchloom.dialects.targets import target_of
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.torch_values import results_of, type_of
from torchloom.passes.decompositions import OPS
from torchloom.passes.folding_tracer import FoldingTracer
from torchloom.passes.inference import is_known
from torchloom.shape_lib.meta import TensorMeta, checked_when_lowered


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Rewrites ops that have no lowering of their own into ops that do."""

    name = "torch-decompose-complex-ops"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            _Decomposer(function, is_for_gpu=target_of(module) == CUDA).run()


class _Decomposer(FoldingTracer):
    def __init__(self, function: FuncOp, is_for_gpu: bool) -> None:
        super().__init__(function)
        self.is_for_gpu = is_for_gpu

    def apply(self, target: str, *arguments: Any) -> Any:
        if self.is_for_gpu and (decomposition := OPS[target].gpu_decomposition):
            with self.checking(target):
                result = decomposition(self.apply, *arguments)
            if result is not None:
                return result
        return super().apply(target, *arguments)

    def run(self) -> None:
        replaced = []
        for op in self.walk(self.function.body.block):
            if not isinstance(op, TorchOp):
                continue
            if OPS[op.target].decomposition and self._is_ready(op):
                self._replace(op)
                replaced.append(op)
            else:
                self.keep(op)
        for op in replaced:
            Rewriter.erase_op(op)
        self.function.update_function_type()

    def _is_ready(self, op: TorchOp) -> bool:
        """Whether enough is known. If not the op stays, and the contract check reports it."""
        arguments = self.known.arguments(op)
        flat = [x for a in arguments for x in (a if isinstance(a, list) else [a])]
        return is_known(arguments) and all(x.is_complete for x in flat if isinstance(x, TensorMeta))

    def _decomposed(self, op: TorchOp) -> Any:
        if not OPS[op.target].folds_constants:
            return self.apply(op.target, *self.known.arguments(op))
        with self.folding():
            return self.apply(op.target, *map(self.folded, self.known.arguments(op)))

    def _replace(self, op: TorchOp) -> None:
        with blaming(op):
            result = self._decomposed(op)
            with checked_when_lowered():  # By the cast below.
                declared = results_of(op, result)
        values = result if isinstance(result, tuple) else [result]
        for old, value, claim in zip(op.results, values, declared):
            if value is None and old.first_use is None:  # A gradient that is not asked for.
                continue
            new = self.builder.operand(value, "Tensor[]" if value == [] else "t")
            self.known[new] = value
            if isinstance(claim, TensorMeta) and type_of(claim) != type_of(value):
                # The text gave sizes that only the running program can confirm.
                new = self._cast(new, type_of(claim), claim)
            if new.type != old.type and any(crosses_a_region(x.operation) for x in old.uses):
                new = self._cast(new, old.type, claim)
            old.replace_all_uses_with(new)

    def _cast(self, x: SSAValue, type_: Attribute, known: Any) -> SSAValue:
        self.record(cast := self.builder.cast(x, type_), known)
        return cast
