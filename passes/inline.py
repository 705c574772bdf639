"""Inlining: a call becomes a copy of the function that it calls."""

from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.base.errors import CompileError
from torchloom.dialects.functions import functions, has_torch, is_public, preparation, returned
from torchloom.dialects.locations import op_diagnostic


@dataclass(frozen=True)
class InlineCalls(ModulePass):
    """Inlines the functions on tensors, and removes the private ones among them."""

    name = "inline"
    # Without a limit, functions that each call the next one twice would fill the memory.
    max_ops: int = field(
        default=1_000_000, metadata={"help": "the most ops to copy into one function"}
    )

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        callees = {f.sym_name.data: f for f in functions(module) if _works_on_values(f)}
        for function in callees.values():
            if is_public(function):
                _inline_into(function, callees, self.max_ops)
        for function in callees.values():
            if not is_public(function) and function is not preparation(module):
                module.body.block.erase_op(function)


def _works_on_values(function: FuncOp) -> bool:
    """False for a function on memrefs: that is a kernel, which several calls may share."""
    types = (*function.function_type.inputs, *function.function_type.outputs)
    return has_torch(function) or any(isinstance(type_, TensorType) for type_ in types)


def _inline_into(function: FuncOp, callees: dict[str, FuncOp], max_ops: int) -> None:
    calls = [(op, [function]) for op in function.walk() if isinstance(op, CallOp)]
    count = 0
    while calls:
        call, callers = calls.pop()
        if (callee := callees.get(call.callee.string_value())) is None:
            raise CompileError(op_diagnostic(call, f"needs a body for {call.callee}"))
        if callee in callers:
            raise CompileError(op_diagnostic(call, f"of {call.callee} is recursive"))
        *body, _ = callee.body.ops
        if (count := count + len(body) + 1) > max_ops:
            raise CompileError(op_diagnostic(call, f"makes over {max_ops} ops when inlined"))
        values: dict[SSAValue, SSAValue] = dict(zip(callee.body.block.args, call.operands))
        for op in body:
            Rewriter.insert_op(copy := op.clone(values), InsertPoint.before(call))
            for old, new in zip(op.walk(), copy.walk()):
                new.location = old.location
                calls += [(new, [*callers, callee])] if isinstance(new, CallOp) else []
        Rewriter.replace_op(call, [], [values[x] for x in returned(callee)])
