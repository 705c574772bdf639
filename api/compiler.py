"""`compile` and `lower`: from whatever the user has to a program, or to text."""

import warnings
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from torchloom.base.collector import collector_paused
from torchloom.base.errors import CompileError
from torchloom.base.options import check_choice, check_options, check_tune
from torchloom.base.progress import progress
from torchloom.base.target import CUDA
from torchloom.dialects.printer import to_text
from torchloom.dialects.targets import set_target
from torchloom.driver.compilation import (
    LEVELS,
    build_lowered,
    compile_module,
    import_entry,
    lower_module,
    source_of,
)
from torchloom.driver.examples import flat_examples, made_up_examples
from torchloom.driver.gradients import check_source, import_gradients
from torchloom.driver.reproducer import reproducible
from torchloom.driver.signatures import flat_calling
from torchloom.driver.tuning import Tuning
from torchloom.lowering.backends import backend_of
from torchloom.program import DifferentiableProgram, Program
from torchloom.runtime.calling import Calling
from torchloom.runtime.ptx import compile_ptx


@collector_paused()
def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    backend: str = "native",
    threads: int | None = None,
    tune: float | None = None,
    gradients: bool = False,
) -> Program:
    """Compiles a module, a function, a traced or exported program, or a .mlir, .pt2 or .onnx file.

    `example_inputs` and `dynamic_shapes` are as for `torch.export.export`; files and exported
    programs need neither, and examples must fit them. `backend` is "native", "interpreter" or
    "cuda"; examples on a GPU make "native" mean "cuda". `threads` defaults to as many as the
    process and PyTorch may use at the time of each call. `tune` is how many seconds to search for
    faster plans, by timing them on the examples. With `gradients`, the results carry gradients to
    the tensor arguments.
    Raises `CompileError` if the model cannot be compiled.
    """
    if type(gradients) is not bool:
        raise CompileError(f"gradients must be True or False, but is {gradients!r}")
    options = dynamic_shapes, threads, backend, tune, gradients
    program = compile_quietly(model, example_inputs, *options)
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
    tune: float | None = None,
    gradients: bool = False,
) -> Program:
    """`compile` for a graph that is not the user's own, so without advice on how to write it."""
    check_options(backend, threads)
    check_tune(tune)
    if gradients:
        check_source(model)
    with progress() as announce:
        announce("importing")
        module, calling = import_uncompiled(model, example_inputs, dynamic_shapes)
        calling, tuning = calling or flat_calling(module), None
        if tune and example_inputs is None:
            tuning = Tuning(tune, made_up_examples(module, calling), threads)
        elif tune:
            tuning = Tuning(tune, flat_examples(module, calling, example_inputs), threads)
        if not gradients:
            return Program(*compile_module(module, calling, backend, threads, announce, tuning))
        forward = module.clone()  # The model's own faults are reported first.
        build = compile_module(module, calling, backend, threads, announce, tuning)
        announce("importing the gradients")
        backward, likely, advice = import_gradients(
            model, example_inputs, dynamic_shapes, forward, calling
        )
    calling = replace(calling, advice=(*calling.advice, *advice))
    program = DifferentiableProgram(build._replace(calling=calling), backward, {})
    if likely.arguments:
        program._backward_program(likely)
    return program


@collector_paused()
def lower(
    model: Any, example_inputs: Any = None, *, to: str = "linalg", dynamic_shapes: Any = None
) -> str:
    """The text of a model at one level: "torch", "linalg", "plans", "loops", "llvm" or "ptx"."""
    check_choice("to", to, LEVELS)
    with progress() as announce:
        announce("importing")
        module, _ = import_uncompiled(model, example_inputs, dynamic_shapes)
        if to == "ptx":
            set_target(module, CUDA.name)
        with reproducible(source_of(module), announce) as announce:
            lower_module(module, to, announce)
            if to not in ("llvm", "ptx"):
                return to_text(module)
            text = backend_of(module).kernels_as_llvm(module)
            return text if to == "llvm" else compile_ptx(text)


def import_uncompiled(
    model: Any, example_inputs: Any, dynamic_shapes: Any
) -> tuple[ModuleOp, Calling | None]:
    if isinstance(model, Program):
        raise CompileError("the model is compiled already; pass what it was compiled from")
    return import_entry(model, example_inputs, dynamic_shapes)


def build_program(
    module: ModuleOp, calling: Calling | None, backend: str, threads: int | None = None
) -> Program:
    """A program from a module of loops. The interpreter also takes upstream linalg."""
    return Program(*build_lowered(module, calling, backend, threads))
