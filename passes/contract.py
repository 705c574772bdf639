"""The backend contract: what a torch program must be like to be lowered."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.dialects import torch_types as types
from torchloom.dialects.functions import functions, has_torch, nested_ops, returned
from torchloom.dialects.locations import diagnostic, once_each, op_diagnostic
from torchloom.dialects.torch_control import ControlOp
from torchloom.dialects.torch_ops import TorchOp
from torchloom.passes.decompositions import OPS
from torchloom.passes.inference import can_infer


@dataclass(frozen=True)
class CheckContract(ModulePass):
    """Reports every unsupported op, and every tensor whose rank or dtype is unknown."""

    name = "torch-verify-backend-contract"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        checked = list(filter(has_torch, functions(module)))
        if unsupported := [op for function in checked for op in _unsupported_ops(function)]:
            raise CompileError(*once_each((op, "is not supported") for op in unsupported))
        for function in checked:
            if errors := _argument_errors(function) or _op_errors(function):
                raise CompileError(*dict.fromkeys(errors))


def _unsupported_ops(function: FuncOp) -> list[Operation]:
    return [
        op
        for op in nested_ops(function)
        if op.name not in ("func.return", "scf.yield") and not _is_supported(op)
    ]


def _is_supported(op: Operation) -> bool:
    return isinstance(op, ControlOp) or (isinstance(op, TorchOp) and can_infer(op.target))


def _argument_errors(function: FuncOp) -> list[Diagnostic]:
    return [
        error
        for x in function.args
        for error in _type_errors(function, x, f"argument {x.index}", is_passed=True)
    ]


def _op_errors(function: FuncOp) -> list[Diagnostic]:
    errors, results = [], returned(function)
    for op in nested_ops(function):
        for x in op.results:
            is_passed = x in results or isinstance(op, ControlOp)
            errors += _type_errors(op, x, f"the result of '{op.name}'", is_passed)
        # An unknown type is the likely reason why a later op was not decomposed.
        if isinstance(op, TorchOp) and OPS[op.target].decomposition and not errors:
            errors.append(op_diagnostic(op, "must be decomposed first"))
    return errors


def _type_errors(op: Operation, value: SSAValue, what: str, is_passed: bool) -> list[Diagnostic]:
    if isinstance(value.type, types.ValueTensorType):
        unknown = [name for name, fact in zip(("rank", "dtype"), value.type.data) if fact is None]
        return [
            diagnostic(op, f"the {name} of {what} is unknown: {value.type}") for name in unknown
        ]
    if is_passed and value.type not in types.NUMBERS:
        return [diagnostic(op, f"{what} must be a tensor or a number, but is {value.type}")]
    return []
