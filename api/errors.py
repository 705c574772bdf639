"""The errors under the names that older pickles have for them."""

from torchloom.base.errors import (
    CompileError,
    DeviceError,
    Diagnostic,
    InputError,
    LoadError,
    MismatchError,
    TorchloomError,
)

__all__ = [
    "CompileError",
    "DeviceError",
    "Diagnostic",
    "InputError",
    "LoadError",
    "MismatchError",
    "TorchloomError",
]
