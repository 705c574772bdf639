"""Compiles a model into files for another machine: a `.loom` file, or a library for C."""

import ctypes.util
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from torchloom.base.collector import collector_paused
from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.progress import progress
from torchloom.base.target import NATIVE, Target, host
from torchloom.dialects.functions import entry_function, set_row_major
from torchloom.dialects.targets import required_target, set_target
from torchloom.driver import compilation
from torchloom.driver.reproducer import reproducible
from torchloom.driver.signatures import flat_calling, signature_of
from torchloom.driver.tuning import Tuning
from torchloom.lowering.backends import backend_of
from torchloom.lowering.c_library.functions import emit_functions
from torchloom.lowering.c_library.header import MARK, emit_header
from torchloom.lowering.c_library.interface import FUNCTIONS, Interface
from torchloom.lowering.llvm.cpu import emit_llvm
from torchloom.runtime import saved
from torchloom.runtime.calling import Calling
from torchloom.runtime.files import atomic_write
from torchloom.runtime.jit import compile_object
from torchloom.runtime.saved import read_saved
from torchloom.runtime.threads import pool_source

TuningFor = Callable[[ModuleOp, Calling], Tuning | None]
"""The arguments to tune with can be made only once the model is imported."""


def write_program(
    model: Path, output: Path, target: str | None, tuning_for: TuningFor | None = None
) -> None:
    with collector_paused(), progress() as announce:
        module, calling = _import(model, target)
        source, tuning = compilation.source_of(module), tuning_for and tuning_for(module, calling)
        code = compilation.compile_code(module, source, calling, announce, tuning)
    with atomic_write(output) as file:
        saved.write(file, saved.Saved(source, calling, code))


def write_library(
    model: Path,
    output: Path,
    target: str | None,
    name: str | None,
    tuning_for: TuningFor | None = None,
) -> Path:
    """Writes an object file, or a shared library if it ends in `.so`. Gives the header's path."""
    stem = output.stem.removeprefix("lib") if output.suffix == ".so" else output.stem
    name, header = _prefix(name, stem), output.with_name(f"{stem or output.stem}.h")
    if header.is_file() and not header.read_bytes().startswith(MARK.encode()):
        raise CompileError(Diagnostic("it exists, and torchloom did not write it", str(header)))
    with collector_paused(), progress() as announce:
        module, calling = _import(model, target)
        if compilation.level_of(module) == "loops":
            raise CompileError("loops have their layout already; give torch or linalg text")
        set_row_major(entry_function(module))
        tuner = compilation.tuner(calling, tuning_for and tuning_for(module, calling), announce)
        with reproducible(compilation.source_of(module), announce) as announce:
            compilation.lower_module(module, "loops", announce, tuner)
            text, layout = emit_llvm(module, processor := required_target(module))
            interface = Interface(name, signature_of(module, calling), layout, processor)
            texts = [emit_functions(interface), text, pool_source(processor)]
            code = compile_object(processor, texts, [f"{name}_{f}" for f in FUNCTIONS])
    if output.suffix == ".so":
        code = _linked(code, processor)
    with atomic_write(output) as file, atomic_write(header) as declarations:
        declarations.write(emit_header(interface).encode())
        file.write(code)
    return header


def _import(model: Path, target: str | None) -> tuple[ModuleOp, Calling]:
    """Imports the model for `target`. Without one, a CPU target in the model's text is kept."""
    calling: Calling | None
    if model.suffix.lower() == ".loom":
        source, calling, *_ = read_saved(model)
        module = compilation.parse_source(source)
    else:
        module, calling = compilation.import_entry(model, None, None)
    if target or backend_of(module).name != "native":
        set_target(module, None if target == NATIVE else target)
    return module, calling or flat_calling(module)


def _prefix(name: str | None, stem: str) -> str:
    if name is None:
        name = re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_")
        name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    if not (name.isascii() and name.isidentifier()):
        raise CompileError(f"--name must be a C identifier, but is {name!r}")
    if any(hasattr(ctypes.CDLL(ctypes.util.find_library("c")), f"{name}_{f}") for f in FUNCTIONS):
        raise CompileError(f"the C library has functions named {name}_...; give another --name")
    return name


def _linked(code: bytes, target: Target) -> bytes:
    is_native = target.architecture == host().architecture
    default = "cc" if is_native else f"{target.architecture}-linux-gnu-gcc"
    command = shlex.split(os.environ.get("CC") or default)
    with tempfile.TemporaryDirectory() as folder:
        (object_ := Path(folder, "model.o")).write_bytes(code)
        library = Path(folder, "model.so")
        # `nodelete`, because unloading would unmap code that the pool's threads are running.
        options = ["-shared", "-pthread", "-lm", "-Wl,-z,nodelete"]
        try:
            done = subprocess.run(
                [*command, object_, "-o", library, *options], capture_output=True, text=True
            )
        except OSError as error:
            advice = "install it, name another in CC, or write an object file (.o)"
            message = f"linking needs the C compiler {command[0]}: {error.strerror}"
            raise CompileError(f"{message}; {advice}") from None
        if done.returncode:
            raise CompileError(f"{command[0]} could not link the library: {done.stderr.strip()}")
        return library.read_bytes()
