"""LLVM IR to PTX, which the driver compiles for the device at hand."""

from functools import cache
from hashlib import sha256
from pathlib import Path

import llvmlite.binding as llvm

from torchloom.base.errors import CompileError
from torchloom.base.target import CUDA
from torchloom.runtime.interruptible import interruptible
from torchloom.runtime.jit import optimize, target_machine

ADVICE = "install torchloom with the extra 'cuda'"


@interruptible
def compile_ptx(text: str) -> str:
    machine = target_machine(CUDA)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        own = {function.name for function in module.functions if not function.is_declaration}
        if any(function.name.startswith("__nv_") for function in module.functions):
            library = llvm.parse_bitcode(_math_library(), context)
            library.triple, library.data_layout = module.triple, module.data_layout
            module.link_in(library)
        optimize(module, CUDA, machine, own)
        ptx: str = machine.emit_assembly(module)
    return ptx


@cache
def math_library_digest() -> str:
    """PTX depends on the release of libdevice, and on nothing else of NVIDIA's."""
    try:
        return sha256(_math_library()).hexdigest()
    except CompileError:
        return ""


def _math_library() -> bytes:
    try:
        from cuda.pathfinder import find_bitcode_lib

        return Path(find_bitcode_lib("device")).read_bytes()
    except (ImportError, RuntimeError) as error:
        raise CompileError(f"this program needs NVIDIA's libdevice; {ADVICE}") from error
