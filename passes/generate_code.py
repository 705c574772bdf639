"""Code generation as a pass, so that `torchloom-opt` can replay a failure in it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from torchloom.dialects.dataflow import is_tensor
from torchloom.dialects.functions import entry_function, has_torch, returned
from torchloom.lowering.backends import backend_of


@dataclass(frozen=True)
class GenerateCode(ModulePass):
    """Generates machine code or PTX from loops and discards it. Other levels are left alone."""

    name = "loom-generate-code"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        entry = entry_function(module)
        if has_torch(entry) or any(map(is_tensor, (*entry.args, *returned(entry)))):
            return
        backend_of(module).generate(module)
