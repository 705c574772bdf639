"""Reads the `.pt2` files of `torch.export.save`."""

import logging
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.export import ExportedProgram

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.torch_quantization import registers_quantized_ops

_IMPORT_FIRST = "import the module that defines it, and then call torchloom.compile"
_CAUSES = {
    r"resolve torch\.ops\.(\w+)\.(\w+)": rf"it needs the op \1::\2; {_IMPORT_FIRST}",
    r"Deserializing (\S+) in pytree": rf"it needs the class \1; {_IMPORT_FIRST}",
    r"GLOBAL (\S+) was not an allowed|No module named '(\S+)'": rf"it needs \1\2; {_IMPORT_FIRST}",
}


def load_export(path: Path) -> ExportedProgram:
    causes: list[BaseException | None] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """Keeps the cause, which torch logs before it raises a generic error."""
        causes.append(record.exc_info[1] if record.exc_info else None)
        return not record.exc_info

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep_cause)
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise CompileError(Diagnostic(f"cannot read it: {error.strerror}", str(path))) from error
    except Exception as error:
        reason = _reason([*causes, error]) or "not a program from torch.export.save"
        if "torchvision::" in reason and _imports_torchvision():
            return load_export(path)
        if "quantized_decomposed::" in reason and registers_quantized_ops():
            return load_export(path)
        raise CompileError(Diagnostic(f"cannot read it: {reason}", str(path))) from error
    finally:
        logger.removeFilter(keep_cause)


def _imports_torchvision() -> bool:
    """Registers torchvision's ops, unless that is done already or it is not installed."""
    is_new = "torchvision" not in sys.modules and find_spec("torchvision") is not None
    if is_new:
        import_module("torchvision")
    return is_new


def _reason(errors: list[BaseException | None]) -> str | None:
    for error in filter(None, errors):
        errors.append(error.__cause__ or error.__context__)
        for pattern, wording in _CAUSES.items():
            if match := re.search(pattern, str(error)):
                return match.expand(wording)
    return None
