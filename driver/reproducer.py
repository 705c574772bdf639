"""Turns a failure of the compiler itself into an error that says how to replay it."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from torchloom.base.errors import CompileError, TorchloomError
from torchloom.base.progress import Announce
from torchloom.runtime.saved import Source


@contextmanager
def reproducible(
    source: Source | None = None, announce: Announce | None = None
) -> Iterator[Announce]:
    """Gives a function to call with the name of each pass that is about to run on `source`."""
    passes: list[str] = []

    def record(name: str) -> None:
        passes.append(name)
        if announce:
            announce(name)

    try:
        yield record
    except TorchloomError:
        raise
    except MemoryError:
        raise CompileError("there is not enough memory to compile the program") from None
    except RecursionError:
        raise CompileError("the program is nested too deeply to compile") from None
    except Exception as error:
        message = f"internal error in {passes[-1] if passes else 'the import'}: {error!r}"
        replay = f"\n{_replay(source, passes)}" if source else ""
        raise CompileError(
            f"{message}. This is a bug in torchloom; please report it.{replay}"
        ) from error


def _replay(source: Source, passes: list[str]) -> str:
    try:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="torchloom-reproducer-", suffix=".mlir", delete=False
        ) as file:
            file.write(source.text)
            file.writelines(_resources(source))
    except OSError as error:
        return f"No reproducer could be written: {error.strerror}"
    command = shlex.join(["torchloom-opt", file.name, f"--pass-pipeline={','.join(passes)}"])
    return f"This replays it, from a file that holds the model and its weights:\n  {command}"


def _resources(source: Source) -> Iterator[str]:
    if source.weights:
        yield "{-# dialect_resources: { builtin: {"
        for n, (name, data) in enumerate(source.weights.items()):
            # A resource starts with its alignment.
            yield f'{"," * bool(n)}\n  {name}: "0x08000000{data.hex().upper()}"'
        yield "\n} } #-}\n"
