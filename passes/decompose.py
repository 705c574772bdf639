"""Decomposition: `aten.t` becomes `aten.permute`, `aten.stack` becomes `aten.cat`, and so on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from torchloom.dialects.functions import functions
from torchloom.dialects.locations import blaming
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_ops import CastOp, TorchOp
from torchloom.dialects.torch_values import results_of, type_of
from torchloom.passes.decompositions import OPS
from torchloom.passes.inference import Inference, infer, is_known
from torchloom.shape_lib.meta import TensorMeta, deferred_requirements


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Rewrites ops that have no lowering of their own into ops that do."""

    name = "torch-decompose-complex-ops"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            _Decomposer(function).run()


class Tracer:
    """Applies ops to known values, and inserts what they decompose into before `current`."""

    def __init__(self, function: FuncOp) -> None:
        self.function, self.known = function, Inference(function)
        self.current: Operation = function
        self.builder = TorchBuilder(
            lambda op: function.body.block.insert_op_before(op, self.current)
        )
        for argument in function.body.block.args:
            self.record(argument, self.known[argument])

    def move_to(self, op: Operation) -> None:
        self.current, self.builder.location = op, op.location

    def keep(self, op: TorchOp) -> None:
        """Learns the results of an op that stays as it is."""
        for result, value in zip(op.results, self.known.visit(op)):
            self.record(result, value)

    def record(self, ssa: SSAValue, value: Any) -> Any:
        self.known[ssa] = self.builder.traced(value, ssa)
        return self.known[ssa]

    def apply(self, target: str, *arguments: Any) -> Any:
        if (decomposition := OPS[target].decomposition) is None:
            with deferred_requirements():  # The op checks for itself.
                result = infer(target, *arguments)
            return self.emit(target, arguments, result)
        with self.checking(target):
            return decomposition(self.apply, *arguments)

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Has the program check what `require` could not decide."""
        with deferred_requirements() as requirements:
            yield
        for condition, message in requirements:
            self.builder.check(condition, f"{name}: {message}")

    def emit(self, target: str, arguments: Sequence[Any], result: Any) -> Any:
        values = result if isinstance(result, tuple) else (result,)
        ssas = self.builder.call(target, *arguments, results=[type_of(value) for value in values])
        traced = tuple(map(self.record, ssas, values))
        return traced if isinstance(result, tuple) else traced[0]


class _Decomposer(Tracer):
    def run(self) -> None:
        for op in list(self.function.body.ops):
            if not isinstance(op, TorchOp):
                continue
            self.move_to(op)
            if OPS[op.target].decomposition and self._is_ready(op):
                self._replace(op)
            else:
                self.keep(op)
        self.function.update_function_type()

    def _is_ready(self, op: TorchOp) -> bool:
        """Whether enough is known. If not the op stays, and the contract check reports it."""
        arguments = self.known.arguments(op)
        flat = [x for a in arguments for x in (a if isinstance(a, list) else [a])]
        return is_known(arguments) and all(x.is_complete for x in flat if isinstance(x, TensorMeta))

    def _replace(self, op: TorchOp) -> None:
        with blaming(op):
            result = self.apply(op.target, *self.known.arguments(op))
            declared = results_of(op, result)
        values = result if isinstance(result, tuple) else [result]
        for old, value, claim in zip(op.results, values, declared):
            new = self.builder.operand(value, "Tensor[]" if value == [] else "t")
            self.known[new] = value
            if isinstance(claim, TensorMeta) and type_of(claim) != type_of(value):
                # The text gave sizes that only the running program can confirm.
                [new] = self.builder.add(
                    CastOp.create(operands=[new], result_types=[type_of(claim)])
                )
                self.record(new, claim)
            old.replace_all_uses_with(new)
        self.function.body.block.erase_op(op)
