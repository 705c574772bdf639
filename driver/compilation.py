"""The steps from a model to an executable: import, lower, and generate code."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr, TensorType

from torchloom.base.collector import collector_paused
from torchloom.base.errors import CompileError
from torchloom.base.options import path_error
from torchloom.base.progress import Announce, progress
from torchloom.base.target import CUDA, host
from torchloom.dialects.functions import (
    entry_function,
    functions,
    is_public,
)
from torchloom.dialects.locations import short_place
from torchloom.dialects.printer import to_text
from torchloom.dialects.targets import set_target, target_of
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.verifier import verify
from torchloom.driver import pipelines
from torchloom.driver.cache import cached, cached_object
from torchloom.driver.examples import apply_examples
from torchloom.driver.reproducer import reproducible
from torchloom.driver.signatures import flat_calling, signature_of, tensor_names, with_checks
from torchloom.driver.tuning import Tuning, tune
from torchloom.frontend.mlir.parser import parse_text
from torchloom.frontend.sources import import_model, is_traced
from torchloom.interpreter import InterpretedExecutable
from torchloom.lowering.backends import backend_of
from torchloom.lowering.llvm.objects import ObjectCache, no_cache
from torchloom.runtime import cuda
from torchloom.runtime.builds import Build, native_build
from torchloom.runtime.calling import Calling
from torchloom.runtime.ptx import math_library_digest
from torchloom.runtime.saved import MachineCode, Source
from torchloom.runtime.threads import pool_code

LEVELS = ("torch", "linalg", "plans", "loops", "llvm", "ptx")

_BUILDERS = {"native": native_build, "cuda": cuda.cuda_build}

Tuner = Callable[[ModuleOp], None]


def source_of(module: ModuleOp) -> Source:
    weights: dict[str, bytes] = {}
    return Source(to_text(module, weights=weights), weights)


def parse_source(source: Source) -> ModuleOp:
    weights = {name: bytes(data) for name, data in source.weights.items()}
    return parse_text(source.text, "program.mlir", weights)


def import_entry(
    model: Any, example_inputs: Any, dynamic_shapes: Any
) -> tuple[ModuleOp, Calling | None]:
    if isinstance(model, str | os.PathLike) and (message := path_error(model)):
        raise CompileError(message)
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


def lower_module(
    module: ModuleOp, to: str, announce: Announce, tuner: Tuner | None = None, verifies: bool = True
) -> None:
    """A `tuner` may change the plans before they are followed."""
    level = level_of(module)
    if LEVELS.index(to) < LEVELS.index(level):
        raise CompileError(f"the program is at the {level} level already, which is below {to}")
    early = {"torch": [], "linalg": [pipelines.TO_UPSTREAM], "plans": [pipelines.TO_PLANS]}
    steps = early.get(to, [pipelines.TO_LOOPS]) * (level != "loops")
    if level == "torch":
        whole = {"torch": [pipelines.TO_TORCH], "linalg": [pipelines.TO_LINALG]}
        steps = whole.get(to, [pipelines.TO_LOOM, *steps])
    for name in pipelines.passes_of(*steps):
        if tuner and name == pipelines.AFTER_PLANS[0]:
            tuner(module)
        announce(name)
        pipelines.run(module, name)
    if verifies:
        verify(module)
    if to not in early:
        announce(pipelines.GENERATE_CODE)  # That is the caller's next step.


def tuner(calling: Calling, tuning: Tuning | None, announce: Announce) -> Tuner | None:
    return partial(tune, calling=calling, tuning=tuning, announce=announce) if tuning else None


def compile_module(
    module: ModuleOp,
    calling: Calling | None,
    backend: str,
    threads: int | None,
    announce: Announce,
    tuning: Tuning | None = None,
) -> Build:
    if backend == "native":
        backend = backend_of(module).name  # The module may be for a GPU.
    if tuning and backend != "native":
        raise CompileError(f"tune is for native code on a CPU, and not for the {backend} back end")
    if backend == "cuda":
        cuda.require_device()  # Without a device, say so at once.
        set_target(module, CUDA.name)
    source, calling = source_of(module), calling or flat_calling(module)
    if backend in _BUILDERS:
        code = compile_code(module, source, calling, announce, tuning)
        return _BUILDERS[backend](code, calling, threads, source)
    with reproducible(source, announce) as announce:
        lower_module(module, "loops", announce)
        return build_lowered(module, calling, backend, threads, source)


@collector_paused()
def compile_source(source: Source, calling: Calling, backend: str, threads: int | None) -> Build:
    """Compiles the text of a saved program again, for this machine."""
    with progress() as announce:
        set_target(module := parse_source(source), None)
        return compile_module(module, calling, backend, threads, announce)


def compile_code(
    module: ModuleOp,
    source: Source,
    calling: Calling,
    announce: Announce,
    tuning: Tuning | None = None,
) -> MachineCode:
    """Lowers `module`, whose text is `source`, unless the cache has its code."""

    def make() -> MachineCode:
        with reproducible(source, announce) as record:
            # LLVM verifies what it is given, and takes far less time for that.
            lower_module(module, "loops", record, tuner(calling, tuning, announce), verifies=False)
            return _machine_code(module, calling, cached_object)

    target = target_of(module)
    locations = list(map(short_place, module.walk()))  # Error messages contain them.
    settings = repr((target.name, target.triple, target.tuning, tensor_names(calling), locations))
    settings += repr((host().name, host().triple, math_library_digest())) if target == CUDA else ""
    settings += tuning.key if tuning else ""
    return cached([settings.encode(), source.text.encode()], source.weights.values(), make)


def build_lowered(
    module: ModuleOp,
    calling: Calling | None,
    backend: str,
    threads: int | None = None,
    source: Source | None = None,
) -> Build:
    """Builds a module of loops. The interpreter also takes upstream linalg."""
    calling = calling or flat_calling(module)
    if backend in _BUILDERS:
        return _BUILDERS[backend](_machine_code(module, calling), calling, threads, source)
    executable = InterpretedExecutable(module, signature_of(module, calling))
    return Build(executable, calling, source, None, backend, threads)


def _machine_code(module: ModuleOp, calling: Calling, cache: ObjectCache = no_cache) -> MachineCode:
    code = backend_of(module).generate(module, cache)
    signature, target = signature_of(module, calling), code.processor
    parts = target.triple, target.features, code.objects, code.layout, signature
    return MachineCode(*parts, pool=None if code.ptx else pool_code(target), ptx=code.ptx)
