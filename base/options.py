"""Checks the options that the public functions share."""

import math
import os
import platform
import sys
from numbers import Real

from torchloom.base.errors import CompileError

BACKENDS = ("native", "interpreter", "cuda")
_SYSTEMS = ("Linux", "Darwin")  # The thread pool needs pthreads.
_MACHINES = ("x86_64", "amd64", "aarch64", "arm64")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise CompileError(f"{name} must be one of {listed}, but is {value!r}")


def path_error(path: object) -> str | None:
    """The message that says why `path` cannot name a file, or None if it can."""
    if not isinstance(path, str | os.PathLike):
        is_in_memory = isinstance(path, bytes) or hasattr(path, "seek")
        advice = "; to keep a program in memory, use pickle" * is_in_memory
        return f"the path must be a str or a Path, but is {type(path).__name__}{advice}"
    text = os.fsdecode(path)
    return f"{text!r} is not a file's name" if not text or "\0" in text else None


def check_platform() -> None:
    system, machine, bits = platform.system(), platform.machine(), sys.maxsize.bit_length() + 1
    if system not in _SYSTEMS or machine.lower() not in _MACHINES or bits != 64:
        advice = "; on Windows, run it in WSL" * (system == "Windows")
        raise CompileError(
            "torchloom's native code needs a 64-bit Python for Linux or macOS on x86-64 or Arm, "
            f"but this is a {bits}-bit one for {system} on {machine}{advice}"
        )


def check_tune(seconds: object) -> None:
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and 0 <= seconds < math.inf):  # type: ignore[operator]
        raise CompileError(f"tune must be a number of seconds, 0 or more, but is {seconds!r}")


def check_options(backend: str, threads: int | None) -> None:
    check_choice("backend", backend, BACKENDS)
    if backend != "interpreter":
        check_platform()
    if threads is not None and (type(threads) is not int or not 1 <= threads <= 4096):
        raise CompileError(f"threads must be None or an integer from 1 to 4096, but is {threads!r}")
