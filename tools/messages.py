"""How a command reports: `file: error: ...` and `file: note: ...`, and its exit status."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torchloom.base.errors import Diagnostic, TorchloomError

INTERRUPTED, BROKEN_PIPE = 130, 141  # the exit statuses that a shell gives for these signals


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot control the terminal."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def placed(file: object, error: BaseException) -> list[Diagnostic]:
    """The diagnostics of `error`. Those without a location are attributed to `file`."""
    if isinstance(error, TorchloomError):
        return [d.or_at(str(file)) for d in error.diagnostics]
    if isinstance(error, OSError) and error.strerror:
        message, file = error.strerror, error.filename or file
    elif isinstance(error, OSError | ImportError):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = "there is not enough memory"
    else:
        message = f"internal error; please report it: {error!r}"
    return [Diagnostic(message, str(file))]


def refusal(file: object, message: str) -> TorchloomError:
    return TorchloomError(Diagnostic(message, str(file)))


def say(line: str) -> None:
    from tqdm import tqdm

    tqdm.write(printable(line), sys.stderr)  # It does not garble a progress bar.


def report(file: object, error: BaseException) -> None:
    for diagnostic in placed(file, error):
        say(str(diagnostic))


def remark(subject: object, message: object) -> None:
    say(Diagnostic(str(message), str(subject)).shown_as("note"))


def note(message: str) -> None:
    """Warns that something was guessed or lost. `Notes.about` adds the file."""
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
                raise TorchloomError(*placed(file, error)) from None
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            self._counts[message] += 1
            if self._counts[message] == 1:
                remark(file, message)

    def summarize(self) -> None:
        for message, count in self._counts.items():
            if count > 1:
                remark(counted(count, "file"), message.partition(";")[0])
