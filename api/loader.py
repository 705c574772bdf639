"""`load`: a saved program, ready to run. The compiler is imported only if it has work to do."""

import os

from torchloom.base.errors import LoadError
from torchloom.base.options import check_options, path_error
from torchloom.program import Program, revive, unpickle
from torchloom.runtime.saved import read_saved

__all__ = ["load", "unpickle"]  # Pickles of version 1 name `unpickle` here.


def load(
    path: str | os.PathLike[str], *, backend: str = "native", threads: int | None = None
) -> Program:
    """Loads what `Program.save` or `torchloom compile` wrote. `backend`, `threads`: see `compile`.

    The file holds native code: load only one that you would trust as a program. If this processor
    cannot run that code, the program is compiled anew. Raises `LoadError` if it cannot be loaded.
    """
    check_options(backend, threads)
    if message := path_error(path):
        raise LoadError(None, message)
    try:
        stored = read_saved(path)
    except LoadError as error:
        if os.path.isfile(path) and os.path.splitext(path)[1] in (".pt2", ".onnx", ".mlir"):
            file, reason = error.args
            raise LoadError(file, f"{reason}; a model goes to torchloom.compile") from None
        raise
    return revive(stored, os.fspath(path), backend, threads)
