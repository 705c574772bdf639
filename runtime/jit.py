"""LLVM IR to machine code, and machine code into this process."""

from collections.abc import Container, Sequence
from ctypes import string_at
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from torchloom.base.errors import CompileError
from torchloom.base.target import Target
from torchloom.runtime.interruptible import interruptible

_BRIEF_PASSES = (
    *("simplify_cfg", "instruction_combine", "loop_rotate", "loop_unroll"),
    *("instruction_combine", "simplify_cfg"),
)


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def target_machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, opt=2, reloc="pic", codemodel="small"
    )


@interruptible
def compile_object(
    target: Target, texts: Sequence[str], exported: Container[str], is_brief: bool = False
) -> bytes:
    """Links modules of LLVM IR into an object file that exports only the `exported` symbols."""
    machine = target_machine(target)
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(texts[0], context) as module:
        for text in texts[1:]:
            module.link_in(llvm.parse_assembly(text, context))
        optimize(module, target, machine, exported, is_brief)
        return _emit_object(machine, module)


def _unlocked(name: str) -> Any:
    """A function of llvmlite's library, without the lock that lets one thread in at a time.

    LLVM itself allows a thread for each context, if the threads share no target machine.
    """
    return getattr(llvm.ffi.lib, f"LLVMPY_{name}")._cfn


def _emit_object(machine: Any, module: Any) -> bytes:
    library, is_object = llvm.ffi.lib, 1
    with llvm.ffi.OutputString() as error:
        if not (
            buffer := _unlocked("TargetMachineEmitToMemory")(machine, module, is_object, error)
        ):
            raise RuntimeError(str(error))
    try:
        return string_at(
            library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        )
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def optimize(
    module: Any, target: Target, machine: Any, exported: Container[str], is_brief: bool = False
) -> None:
    """Runs LLVM's `-O2` without its vectorizers, or else a brief list of passes."""
    for function in module.functions:
        if not function.is_declaration and function.name not in exported:
            function.linkage = "internal"
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    manager = llvm.create_new_module_pass_manager() if is_brief else passes.getModulePassManager()
    for name in _BRIEF_PASSES if is_brief else ():
        getattr(manager, f"add_{name}_pass")()
    _unlocked("RunNewModulePassManager")(manager, module, passes)
    llvm.NewPassManager._dispose(manager)  # llvmlite's `close` would leak the manager.
    manager.detach()


class Library:
    """Loaded code. It is freed with this object, which must therefore outlive any call."""

    def __init__(self, objects: Sequence[bytes], *symbols: str) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # JITLink keeps code and data close together, as the small code model needs. A linker never
        # frees a library, so each library has its own linker.
        self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        try:
            self._tracker = builder.link(self._linker, "program")
        except RuntimeError as error:
            raise CompileError(f"cannot load the generated code: {error}") from None
        self.addresses: dict[str, int] = {symbol: self._tracker[symbol] for symbol in symbols}
        self.address = self.addresses[symbols[0]]
