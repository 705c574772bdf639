"""The backend contract: what a torch program must be like to be lowered."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.dialects import torch_types as types
from torchloom.dialects.functions import functions, has_torch, returned
from torchloom.dialects.locations import diagnostic, op_diagnostic
from torchloom.dialects.torch_ops import TorchOp
from torchloom.passes.decompositions import OPS
from torchloom.passes.inference import can_infer


@dataclass(frozen=True)
class CheckContract(ModulePass):
    """Reports every unsupported op, and every tensor whose rank or dtype is unknown."""

    name = "torch-verify-backend-contract"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        checked = list(filter(has_torch, functions(module)))
        faults = [
            op_diagnostic(op, "is not supported")
            for function in checked
            for op in function.body.ops
            if op.name != "func.return" and not _is_supported(op)
        ]
        for function in checked if not faults else ():
            for argument in function.body.block.args:
                faults += _check_type(function, argument, f"argument {argument.index}", True)
            for op in function.body.ops if not faults else ():
                for result in op.results:
                    faults += _check_type(
                        op, result, f"the result of '{op.name}'", result in returned(function)
                    )
                if isinstance(op, TorchOp) and not OPS[op.target].rule and not faults:
                    faults.append(op_diagnostic(op, "must be decomposed first"))
        if faults:
            raise CompileError(*dict.fromkeys(faults))


def _is_supported(op: Operation) -> bool:
    return isinstance(op, TorchOp) and can_infer(op.target)


def _check_type(op: Operation, value: SSAValue, what: str, in_signature: bool) -> list[Diagnostic]:
    if isinstance(value.type, types.ValueTensorType):
        unknown = [name for name, fact in zip(("rank", "dtype"), value.type.data) if fact is None]
        return [
            diagnostic(op, f"the {name} of {what} is unknown: {value.type}") for name in unknown
        ]
    if in_signature and value.type not in types.NUMBERS:
        return [diagnostic(op, f"{what} must be a tensor or a number, but is {value.type}")]
    return []
