"""`compile` and `lower`: from whatever the user has to a program, or to text."""

import os
import warnings
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr, TensorType

from torchloom import pipelines
from torchloom.cache import cached
from torchloom.collector import collector_paused
from torchloom.dialects.functions import (
    entry_function,
    functions,
    is_public,
)
from torchloom.dialects.locations import short_place
from torchloom.dialects.printer import to_text
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.verifier import verify
from torchloom.errors import CompileError
from torchloom.examples import apply_examples
from torchloom.frontend.mlir import parse_text
from torchloom.frontend.sources import import_model, is_traced
from torchloom.lowering.llvm.cpu import emit_llvm
from torchloom.lowering.llvm.grid import emit_grid
from torchloom.options import check_choice, check_options, path_fault
from torchloom.program import Executable, Program, native_program
from torchloom.progress import Announce, progress
from torchloom.reproducer import reproducible
from torchloom.runtime import abi, cuda
from torchloom.runtime.interpreter import InterpretedExecutable
from torchloom.runtime.jit import compile_object
from torchloom.runtime.nesting import Calling
from torchloom.runtime.ptx import compile_ptx
from torchloom.runtime.saved import MachineCode, Source
from torchloom.runtime.target import CUDA, host
from torchloom.runtime.targeting import set_target, target_of
from torchloom.signatures import flat_calling, signature_of, tensor_names, with_checks

LEVELS = ("torch", "linalg", "loops", "llvm", "ptx")


@collector_paused()
def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    backend: str = "native",
    threads: int | None = None,
) -> Program:
    """Compiles a module, a function, a traced or exported program, or a .mlir, .pt2 or .onnx file.

    `example_inputs` and `dynamic_shapes` are as for `torch.export.export`; files and exported
    programs need neither, and examples must fit them. `backend` is "native", "interpreter" or
    "cuda"; examples on a GPU make "native" mean "cuda". `threads` defaults to as many as the
    process and PyTorch may use at the time of each call.
    Raises `CompileError` if the model cannot be compiled.
    """
    program = compile_quietly(model, example_inputs, dynamic_shapes, threads, backend)
    for advice in program._calling.advice:
        warnings.warn(advice, stacklevel=3)  # past the decorator
    return program


@collector_paused()
def compile_quietly(
    model: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    threads: int | None,
    backend: str = "native",
) -> Program:
    """`compile` for a graph that is not the user's own, so without advice on how to write it."""
    check_options(backend, threads)
    with progress() as announce:
        announce("importing")
        module, calling = import_entry(model, example_inputs, dynamic_shapes)
        if backend == "native" and target_of(module).is_gpu:
            backend = "cuda"
        return _compile_module(module, calling, backend, threads, announce)


@collector_paused()
def compile_source(source: Source, calling: Calling, backend: str, threads: int | None) -> Program:
    with progress() as announce:
        set_target(module := parse_source(source), None)
        return _compile_module(module, calling, backend, threads, announce)


@collector_paused()
def lower(
    model: Any, example_inputs: Any = None, *, to: str = "linalg", dynamic_shapes: Any = None
) -> str:
    """The text of a model at one level: "torch", "linalg", "loops", "llvm" or "ptx"."""
    check_choice("to", to, LEVELS)
    with progress() as announce:
        announce("importing")
        module, _ = import_entry(model, example_inputs, dynamic_shapes)
        if to == "ptx":
            set_target(module, CUDA.name)
        with reproducible(source_of(module), announce) as announce:
            lower_module(module, to, announce)
            if to not in ("llvm", "ptx"):
                return to_text(module)
            if not target_of(module).is_gpu:
                return emit_llvm(module)[0]
            *_, kernels = emit_grid(module)
            return kernels if to == "llvm" else compile_ptx(kernels)


def source_of(module: ModuleOp) -> Source:
    weights: dict[str, bytes] = {}
    return Source(to_text(module, weights=weights), weights)


def parse_source(source: Source) -> ModuleOp:
    return parse_text(source.text, "program.mlir", source.weights)


def import_entry(
    model: Any, example_inputs: Any, dynamic_shapes: Any
) -> tuple[ModuleOp, Calling | None]:
    if isinstance(model, Program):
        raise CompileError("the model is compiled already; pass what it was compiled from")
    if isinstance(model, str | os.PathLike) and (fault := path_fault(model)):
        raise CompileError(fault)
    with reproducible():
        module, calling = import_model(model, example_inputs, dynamic_shapes)
    entry = entry_function(module)
    others = [f for f in functions(module) if f is not entry and is_public(f)]
    for function in others:
        function.sym_visibility = StringAttr("private")
    pipelines.run(module, "inline")
    for function in others:
        if function.parent is not None:
            module.body.block.erase_op(function)
    entry.sym_name = StringAttr("main")
    if example_inputs is not None and not is_traced(model):
        apply_examples(module, calling or flat_calling(module), example_inputs)
    return module, calling and with_checks(calling, module)


def level_of(module: ModuleOp) -> str:
    entry = entry_function(module)
    types = [*entry.function_type.inputs, *entry.function_type.outputs]
    if any(isinstance(op, TorchOp) for op in entry.walk()) or any(
        "torch." in t.name for t in types
    ):
        return "torch"
    return "linalg" if any(isinstance(type_, TensorType) for type_ in types) else "loops"


def lower_module(module: ModuleOp, to: str, announce: Announce) -> None:
    level = level_of(module)
    if LEVELS.index(to) < LEVELS.index(level):
        raise CompileError(f"the program is at the {level} level already, which is below {to}")
    rest = {"torch": [], "linalg": [pipelines.TO_UPSTREAM]}.get(to, [pipelines.TO_LOOPS])
    first = [pipelines.TO_TORCH if to == "torch" else pipelines.TO_LOOM] * (level == "torch")
    for name in pipelines.passes_of(*first, *rest * (level != "loops")):
        announce(name)
        pipelines.PASSES[name](module)
    verify(module)
    if to not in ("torch", "linalg"):
        announce(pipelines.GENERATE_CODE)  # The caller does.


def _compile_module(
    module: ModuleOp, calling: Calling | None, backend: str, threads: int | None, announce: Announce
) -> Program:
    if backend == "cuda":
        cuda.require_device()  # Without a device, say so at once.
        set_target(module, CUDA.name)
    source, calling = source_of(module), calling or flat_calling(module)
    if backend == "native":
        code = compile_code(module, source, calling, announce)
        return native_program(code, calling, threads, source)
    with reproducible(source, announce) as announce:
        lower_module(module, "loops", announce)
        return build_program(module, calling, backend, threads, source)


def compile_code(
    module: ModuleOp, source: Source, calling: Calling, announce: Announce
) -> MachineCode:
    """Lowers `module`, whose text is `source`, unless the cache has its code."""

    def make() -> MachineCode:
        with reproducible(source, announce) as record:
            lower_module(module, "loops", record)
            return _machine_code(module, calling)

    target = target_of(module)
    places = list(map(short_place, module.walk()))  # The messages of checks name them.
    settings = repr((target.name, target.triple, target.tuning, tensor_names(calling), places))
    return cached([settings.encode(), source.text.encode(), *source.weights.values()], make)


def build_program(
    module: ModuleOp,
    calling: Calling | None,
    backend: str,
    threads: int | None = None,
    source: Source | None = None,
) -> Program:
    """A program from a module of loops; the interpreter also takes upstream linalg."""
    calling = calling or flat_calling(module)
    if backend == "native":
        return native_program(_machine_code(module, calling), calling, threads, source)
    signature = signature_of(module, calling)
    executable: Executable
    if backend == "cuda":
        text, layout, kernels = emit_grid(module)
        code, ptx = compile_object(host(), [text], [abi.ENTRY]), compile_ptx(kernels)
        executable = cuda.CudaExecutable(code, ptx, layout, signature)
    else:
        executable = InterpretedExecutable(module, signature)
    return Program(executable, calling, source, backend=backend, threads=threads)


def _machine_code(module: ModuleOp, calling: Calling) -> MachineCode:
    signature, target = signature_of(module, calling), target_of(module)
    text, layout = emit_llvm(module)
    object_ = compile_object(target, [text], [abi.ENTRY])
    return MachineCode(target.triple, target.features, object_, layout, signature)
