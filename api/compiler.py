"""`compile` and `lower`: from whatever the user has to a program, or to text."""

from typing import Any

from xdsl.dialects.builtin import MemRefType, ModuleOp, StringAttr, TensorType

from torchloom import pipelines
from torchloom.collector import collector_paused
from torchloom.dialects.builtin_types import dtype_of, sizes_of
from torchloom.dialects.functions import (
    Attributes,
    argument_attributes,
    entry_function,
    functions,
    is_public,
    order_of,
    result_attributes,
)
from torchloom.dialects.locations import blaming
from torchloom.dialects.loom import SCALAR, UNSIGNED
from torchloom.dialects.printer import to_text
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.verifier import verify
from torchloom.errors import CompileError
from torchloom.frontend.sources import import_model
from torchloom.lowering.llvm.emitter import emit_llvm
from torchloom.lowering.target import Target, host
from torchloom.program import Executable, Program
from torchloom.progress import Announce, progress
from torchloom.runtime.interpreter import InterpretedExecutable
from torchloom.runtime.jit import compile_object
from torchloom.runtime.native import NativeExecutable
from torchloom.runtime.nesting import Calling, leaf_names
from torchloom.runtime.signature import Signature, TensorSpec
from torchloom.runtime.threads import usable_cores
from torchloom.shape_lib.dtypes import UINT8

BACKENDS = ("native", "interpreter")
LEVELS = ("torch", "linalg", "loops", "llvm")


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    backend: str = "native",
    threads: int | None = None,
) -> Program:
    """Compiles a module, a function, a traced or exported program, or a `.mlir` or `.pt2` file.

    `example_inputs` and `dynamic_shapes` are as for `torch.export.export`; files and exported
    programs need neither. `backend` is "native" or "interpreter". `threads` defaults to all the
    cores that this process may use. Raises `CompileError` if the model cannot be compiled.
    """
    _check_choice("backend", backend, BACKENDS)
    if threads is not None and (type(threads) is not int or not 1 <= threads <= 4096):
        raise CompileError(f"threads must be None or an integer from 1 to 4096, but is {threads!r}")
    with collector_paused(), progress() as announce:
        module, calling = _lowered(model, example_inputs, dynamic_shapes, "loops", announce)
        announce("generating code")
        return build_program(module, calling, backend, threads)


def lower(
    model: Any, example_inputs: Any = None, *, to: str = "linalg", dynamic_shapes: Any = None
) -> str:
    """The text of a model at one level: "torch", "linalg", "loops" or "llvm". See `compile`."""
    _check_choice("to", to, LEVELS)
    with collector_paused(), progress() as announce:
        module, _ = _lowered(model, example_inputs, dynamic_shapes, to, announce)
    return emit_llvm(module, host())[0] if to == "llvm" else to_text(module)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise CompileError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}"
        )


def import_entry(
    model: Any, example_inputs: Any, dynamic_shapes: Any
) -> tuple[ModuleOp, Calling | None]:
    module, calling = import_model(model, example_inputs, dynamic_shapes)
    entry = entry_function(module)
    for function in functions(module):
        if function is not entry and is_public(function):
            module.body.block.erase_op(function)
    entry.sym_name = StringAttr("main")
    return module, calling


def level_of(module: ModuleOp) -> str:
    entry = entry_function(module)
    types = [*entry.function_type.inputs, *entry.function_type.outputs]
    if any(isinstance(op, TorchOp) for op in entry.walk()) or any(
        "torch." in t.name for t in types
    ):
        return "torch"
    return "linalg" if any(isinstance(type_, TensorType) for type_ in types) else "loops"


def _lowered(
    model: Any, example_inputs: Any, dynamic_shapes: Any, to: str, announce: Announce
) -> tuple[ModuleOp, Calling | None]:
    announce("importing")
    module, calling = import_entry(model, example_inputs, dynamic_shapes)
    level = level_of(module)
    if LEVELS.index(to) < LEVELS.index(level):
        raise CompileError(f"the program is at the {level} level already, which is below {to}")
    rest = {"torch": [], "linalg": ["loom-expand", "dce"]}.get(to, [pipelines.TO_LOOPS])
    first = ["torch-refine-shapes" if to == "torch" else pipelines.TO_LOOM] * (level == "torch")
    for name in pipelines.passes_of(*first, *rest * (level != "loops")):
        announce(name)
        pipelines.PASSES[name](module)
    verify(module)
    return module, calling


def build_program(
    module: ModuleOp,
    calling: Calling | None,
    backend: str,
    threads: int | None = None,
    target: Target | None = None,
) -> Program:
    """A program from a module of loops; the interpreter also takes upstream linalg."""
    entry = entry_function(module)
    inputs, outputs = entry.function_type.inputs.data, entry.function_type.outputs.data
    calling = calling or Calling.flat([f"arg{n}" for n in range(len(inputs))], len(outputs))
    with blaming(entry):
        signature = Signature(
            tuple(map(_spec, leaf_names(calling.parameters), inputs, argument_attributes(entry))),
            tuple(map(_spec, ["result"] * len(outputs), outputs, result_attributes(entry))),
        )
    executable: Executable
    if backend == "interpreter":
        executable = InterpretedExecutable(module, signature)
    else:
        target = target or host()
        text, layout = emit_llvm(module, target)
        code = compile_object(text, target.triple, target.cpu, target.features)
        executable = NativeExecutable(code, layout, signature, threads or usable_cores())
    return Program(executable, calling)


def _spec(name: str, type_: Any, attributes: Attributes) -> TensorSpec:
    if not isinstance(type_, TensorType | MemRefType):
        raise CompileError(f"{name} must be a tensor or a memref, but is {type_}")
    sizes = sizes_of(type_)
    order = order_of(attributes, len(sizes))
    if isinstance(type_, MemRefType):
        sizes = tuple(sizes[order.index(axis)] for axis in range(len(sizes)))
    dtype = UINT8 if UNSIGNED in attributes else dtype_of(type_)
    return TensorSpec(name, dtype, sizes, order, SCALAR in attributes)
