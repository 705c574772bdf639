"""The errors that torchloom raises. Every layer may import this module; it imports none."""

from typing import NamedTuple


class TorchloomError(Exception):
    """Base of every error that torchloom raises."""


class Diagnostic(NamedTuple):
    """One fault, and where in the user's source it is if that is known."""

    message: str
    file: str | None = None
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        if self.file is None:
            return self.message
        position = ":".join(str(part) for part in (self.file, self.line, self.column) if part)
        return f"{position}: error: {self.message}"


class CompileError(TorchloomError):
    """The program is malformed, invalid, or uses something that torchloom lacks."""

    def __init__(self, *faults: Diagnostic | str) -> None:
        super().__init__(*faults)
        self.diagnostics = [Diagnostic(f) if isinstance(f, str) else f for f in faults]

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class InputError(TorchloomError):
    """The arguments of a call do not fit the compiled program."""


class DeviceError(TorchloomError):
    """The CUDA driver reported a failure."""


class LoadError(TorchloomError):
    """A saved program is unreadable, damaged, too new, or for another processor."""

    def __init__(self, file: str, reason: str) -> None:
        super().__init__(file, reason)

    def __str__(self) -> str:
        return f"{self.args[0]}: error: cannot load it: {self.args[1]}"


class MismatchError(TorchloomError):
    """`check` found results that differ from eager PyTorch's, first after the pass `stage`."""

    def __init__(self, stage: str, diagnostic: Diagnostic) -> None:
        super().__init__(stage, diagnostic)
        self.stage, self.diagnostic = stage, diagnostic

    def __str__(self) -> str:
        return str(self.diagnostic)
