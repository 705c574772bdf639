"""torchloom compiles PyTorch programs to native code: see `accelerate`, `compile` and `load`."""

from typing import TYPE_CHECKING, Any

from torchloom.base.collector import collector_paused
from torchloom.base.errors import CompileError, InputError, LoadError, TorchloomError

if TYPE_CHECKING:
    from torchloom.accelerator import accelerate
    from torchloom.checker import check
    from torchloom.compiler import compile, lower
    from torchloom.loader import load
    from torchloom.program import Program

__all__ = [
    "CompileError",
    "InputError",
    "LoadError",
    "Program",
    "TorchloomError",
    "accelerate",
    "check",
    "compile",
    "load",
    "lower",
]

_MODULE_OF = {
    "accelerate": "accelerator",
    "check": "checker",
    "compile": "compiler",
    "load": "loader",
    "lower": "compiler",
    "Program": "program",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: running a program needs neither xDSL nor torch.
    from importlib import import_module

    if name not in _MODULE_OF:
        raise AttributeError(f"module 'torchloom' has no attribute '{name}'")
    with collector_paused():
        return getattr(import_module(f"torchloom.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
