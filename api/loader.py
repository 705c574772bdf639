"""`load`: a saved program, ready to run. The compiler is imported only if it has work to do."""

import io
import os
import warnings

from torchloom.errors import CompileError, LoadError
from torchloom.options import check_options, path_fault
from torchloom.program import Program, native_program
from torchloom.runtime import abi, saved
from torchloom.runtime.saved import Saved
from torchloom.runtime.target import obstacle_to_running
from torchloom.runtime.templates import Classes


def load(
    path: str | os.PathLike[str], *, backend: str = "native", threads: int | None = None
) -> Program:
    """Loads what `Program.save` or `torchloom compile` wrote. `backend`, `threads`: see `compile`.

    The file holds native code: load only one that you would trust as a program. If this processor
    cannot run that code, the program is compiled anew. Raises `LoadError` if it cannot be loaded.
    """
    check_options(backend, threads)
    if fault := path_fault(path):
        raise LoadError(None, fault)
    try:
        stored = read_saved(path)
    except LoadError as error:
        if os.path.isfile(path) and os.path.splitext(path)[1] in (".pt2", ".onnx", ".mlir"):
            file, reason = error.args
            raise LoadError(file, f"{reason}; a model goes to torchloom.compile") from None
        raise
    return _revive(stored, os.fspath(path), backend, threads)


def read_saved(path: str | os.PathLike[str]) -> Saved:
    try:
        with open(os.fspath(path), "rb") as file:
            return saved.read(file, os.fspath(path))
    except OSError as error:
        raise LoadError(os.fspath(path), error.strerror or str(error)) from None


def unpickle(data: bytes, classes: Classes, backend: str, threads: int | None) -> Program:
    """Pickles name this function, so it stays as it is."""
    name = "the pickled program"
    return _revive(saved.read(io.BytesIO(data), name, classes), name, backend, threads)


def obstacle_to_loading(stored: Saved) -> str | None:
    if stored.code.abi_version != abi.VERSION:
        return "its code is from another release of torchloom"
    return obstacle_to_running(stored.code.triple, stored.code.features)


def _revive(stored: Saved, name: str, backend: str, threads: int | None) -> Program:
    obstacle = obstacle_to_loading(stored)
    if backend == "native" and obstacle is None:
        return native_program(stored.code, stored.calling, threads, stored.source)
    reason = obstacle if backend == "native" else f"the {backend} back end was asked for"
    try:
        from torchloom.compiler import compile_source
    except ImportError as error:
        advice = f"compiling it anew needs {error.name}, which is not installed"
        raise LoadError(name, f"{reason}; {advice}") from error
    if backend == "native":
        warnings.warn(f"{name}: {reason}; compiling it anew", stacklevel=3)
    try:
        return compile_source(stored.source, stored.calling, backend, threads)
    except CompileError as error:
        raise LoadError(name, f"{reason}; compiling it anew failed: {error}") from error
