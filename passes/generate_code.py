"""Code generation as a pass, so that `torchloom-opt` can replay a failure in it."""

from xdsl.dialects.builtin import ModuleOp

from torchloom.dialects.dataflow import is_tensor
from torchloom.dialects.functions import entry_function, has_torch, returned
from torchloom.lowering.backends import backend_of


def check_code_generation(module: ModuleOp) -> None:
    """Generates machine code or PTX from loops and discards it. Other levels are left alone."""
    entry = entry_function(module)
    if has_torch(entry) or any(map(is_tensor, (*entry.args, *returned(entry)))):
        return
    backend_of(module).generate(module)
