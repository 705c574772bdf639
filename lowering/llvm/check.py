"""Code generation as a pass, so that `torchloom-opt` can replay a failure in it."""

from xdsl.dialects.builtin import ModuleOp

from torchloom.dialects.dataflow import is_tensor
from torchloom.dialects.functions import entry_function, has_torch, returned
from torchloom.lowering.llvm.cpu import emit_llvm
from torchloom.lowering.llvm.grid import emit_grid
from torchloom.runtime import abi
from torchloom.runtime.jit import compile_object
from torchloom.runtime.ptx import compile_ptx
from torchloom.runtime.targeting import target_of


def check_code_generation(module: ModuleOp) -> None:
    """Generates machine code or PTX from loops and discards it. Other levels are left alone."""
    entry, target = entry_function(module), target_of(module)
    if has_torch(entry) or any(map(is_tensor, (*entry.args, *returned(entry)))):
        return
    if target.is_gpu:
        compile_ptx(emit_grid(module)[2])
    else:
        compile_object(target, [emit_llvm(module)[0]], [abi.ENTRY])
