"""The errors that torchloom raises. Every layer may import this module; it imports none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Diagnostic(NamedTuple):
    """One error's message, and where in the user's source it is if that is known."""

    message: str
    file: str | None = None
    line: int = 0
    column: int = 0

    def or_at(self, file: str | None = None, line: int = 0, column: int = 0) -> "Diagnostic":
        """This diagnostic, with the given location unless it already has one."""
        return self if self.file else Diagnostic(self.message, file, line, column)

    def shown_as(self, severity: str) -> str:
        if self.file is None:
            return self.message
        position = ":".join(str(part) for part in (self.file, self.line, self.column) if part)
        return f"{position}: {severity}: {self.message}"

    def __str__(self) -> str:
        return self.shown_as("error")


class TorchloomError(Exception):
    """Base of every error that torchloom raises."""

    def __init__(self, *messages: Diagnostic | str) -> None:
        super().__init__(*messages)
        self.diagnostics = [Diagnostic(x) if isinstance(x, str) else x for x in messages]

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class CompileError(TorchloomError):
    """The program is malformed, invalid, or uses something that torchloom lacks."""


class InputError(TorchloomError):
    """The arguments of a call do not fit the compiled program."""


class DeviceError(TorchloomError):
    """The CUDA driver reported a failure."""


class LoadError(TorchloomError):
    """A saved program is unreadable, damaged, too new, or for another processor."""

    def __init__(self, file: str | None, reason: str) -> None:
        super().__init__(Diagnostic(f"cannot load it: {reason}", file))
        self.args = file, reason  # Unpickling passes these.


class MismatchError(TorchloomError):
    """`check` found results that differ from eager PyTorch's, first after the pass `stage`."""

    def __init__(self, stage: str, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.stage, self.diagnostic = self.args = stage, diagnostic


@contextmanager
def errors_at(file: str | None = None, line: int = 0) -> Iterator[None]:
    """Gives this location to each compile error that is raised inside without one."""
    try:
        yield
    except CompileError as error:
        error.diagnostics = [diagnostic.or_at(file, line) for diagnostic in error.diagnostics]
        error.args = tuple(error.diagnostics)
        raise
