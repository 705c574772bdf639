"""How a command reports: `file: error: ...` and `file: note: ...`, and its exit status."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torchloom.errors import CompileError, TorchloomError

INTERRUPTED, BROKEN_PIPE = 130, 141  # the exit statuses that a shell gives for these signals


def printable(text: str) -> str:
    """Names come from files, and must not be able to steer a terminal."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def placed(file: object, error: BaseException) -> str:
    """The text of `error`, as one about `file` unless it names a place of its own."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or file}: error: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"{file}: error: there is not enough memory"
    if not isinstance(error, TorchloomError | OSError | ImportError):
        return f"{file}: error: internal error; please report it: {error!r}"
    faults = map(str, error.diagnostics if isinstance(error, CompileError) else [error])
    return "\n".join(f if ": error: " in f else f"{file}: error: {f}" for f in faults)


def say(line: str) -> None:
    from tqdm import tqdm

    tqdm.write(printable(line), sys.stderr)  # It keeps clear of a progress bar.


def report(file: object, error: BaseException) -> None:
    say(placed(file, error))


def note(message: str) -> None:
    """Tells of a guess or a loss. `Notes.about` adds the file."""
    warnings.warn(message, stacklevel=2)


class Notes:
    """Shows each note once, however many files it applies to."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    @contextmanager
    def about(self, file: object) -> Iterator[None]:
        """Makes `file` the subject of the errors and the warnings within."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                yield
            except Exception as error:
                raise TorchloomError(placed(file, error)) from None
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            self._counts[message] += 1
            if self._counts[message] == 1:
                say(f"{file}: note: {message}")

    def summarize(self) -> None:
        for message, count in self._counts.items():
            if count > 1:
                say(f"{counted(count, 'file')}: note: {message.partition(';')[0]}")
