"""From planned kernels to loops. It decides nothing."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from torchloom.base.errors import CompileError
from torchloom.dialects.functions import preparation
from torchloom.dialects.kernels import functions_on_tensors
from torchloom.dialects.locations import blaming, op_diagnostic
from torchloom.lowering.backends import backend_of
from torchloom.lowering.loops.bufferize import Bufferizer
from torchloom.lowering.loops.outline import Outliner
from torchloom.lowering.loops.prepared import store_results_in_globals


@dataclass(frozen=True)
class EmitLoops(ModulePass):
    """Gives tensors their buffers, and turns each kernel into loops as its plan says."""

    name = "loom-emit-loops"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        outliner, constants = Outliner(backend_of(module).schedules), list[Operation]()
        on_tensors = functions_on_tensors(module)
        for function in (other for other in module.ops if other not in on_tensors):
            if op := next((op for op in function.walk() if op.dialect_name() == "linalg"), None):
                raise CompileError(op_diagnostic(op, "must be on tensors, not on memrefs"))
        for function in on_tensors:
            with blaming(function):
                Bufferizer(function, outliner, constants).run()
        if (once := preparation(module)) and once.function_type.outputs:
            constants += store_results_in_globals(once)
        module.body.block.add_ops([*outliner.functions.values(), *constants])
