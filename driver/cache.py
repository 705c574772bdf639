"""Keeps compiled programs and kernels on disk. If the cache fails, they are compiled again."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import platformdirs

from torchloom.base.errors import CompileError, TorchloomError
from torchloom.runtime import saved
from torchloom.runtime.archives import Data
from torchloom.runtime.calling import Calling
from torchloom.runtime.files import atomic_write
from torchloom.runtime.saved import MachineCode, Saved, Source

_DEFAULT_BYTES = 2 << 30
_PACKAGES = (
    "base",
    "shape_lib",
    "runtime",
    "dialects",
    "interpreter",
    "lowering",
    "passes",
    "driver",
)
_LIBRARIES = ("llvmlite", "ml_dtypes", "numpy", "xdsl")
# Eviction deletes only these: entries, and the temporary files that a killed writer leaves.
_OUR_FILES = (
    *("[0-9a-f]" * 64 + suffix for suffix in (".loom", ".kernel")),
    "." + "[0-9a-f]" * 32 + ".part",
)
_LOCKS = ".torchloom-locks"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached(
    key: Iterable[bytes], weights: Iterable[Data], make: Callable[[], MachineCode]
) -> MachineCode:
    """The code for `key` and `weights`, which must cover all it depends on except the compiler.

    An entry does not hold the weights, since whoever asks for it has them.
    """
    if not (limit := _limit()):
        return make()
    named = [(saved.name_of(data), data) for data in weights]
    path, omitted = _path([*key, *(name.encode() for name, _ in named)], ".loom"), dict(named)
    if code := _read(path, omitted):
        return code
    with _turn_to_compile(path):
        if not (code := _read(path, omitted)):
            _write(path, code := make(), omitted, limit)
        return code


def _read(path: Path, omitted: Mapping[str, Data]) -> MachineCode | None:
    with suppress(OSError, TorchloomError), path.open("rb") as file:
        code = saved.read(file, str(path), omitted=omitted).code
        with suppress(OSError):
            os.utime(path)
        return code
    return None


def _write(path: Path, code: MachineCode, omitted: Mapping[str, Data], limit: int) -> None:
    with suppress(OSError, TorchloomError):
        calling = Calling.flat(list(map(str, range(len(code.signature.inputs)))), 0)
        saved.write(entry := io.BytesIO(), Saved(Source("", {}), calling, code), omitted)
        if entry.tell() < limit:
            with atomic_write(path, is_durable=False) as file:
                file.write(entry.getbuffer())
        _evict(path.parent, limit)


@contextmanager
def _turn_to_compile(path: Path) -> Iterator[None]:
    """Waits for any other process that compiles this entry, such as a `DataLoader`'s worker.

    Each entry has one byte of a file. Such a lock ends with its process, and no fork inherits it.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            locks = stack.enter_context((path.parent / _LOCKS).open("ab", 0))
            locks.seek(int(path.stem[:7], 16))
            os.lockf(locks.fileno(), os.F_LOCK, 1)
        yield


def cached_object(key: Iterable[bytes], make: Callable[[], bytes]) -> bytes:
    """As `cached`, for one kernel's object file. `cached` evicts these too."""
    if not _limit():
        return make()
    path = _path(key, ".kernel")
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == hashlib.sha256(code := entry[_CHECKSUM_BYTES:]).digest():
            with suppress(OSError):
                os.utime(path)
            return code
    code = make()
    with suppress(OSError, TorchloomError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with atomic_write(path, is_durable=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
    return code


def _path(key: Iterable[bytes], suffix: str) -> Path:
    folder = Path(os.environ.get("TORCHLOOM_CACHE_DIR") or platformdirs.user_cache_dir("torchloom"))
    return folder / (_digest([_compiler_digest().encode(), *key]) + suffix)


def _limit() -> int:
    text = os.environ.get("TORCHLOOM_CACHE_BYTES") or str(_DEFAULT_BYTES)
    if not text.strip().isdecimal():
        raise CompileError(f"TORCHLOOM_CACHE_BYTES must be a number of bytes, but is {text!r}")
    return int(text)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


@cache
def _compiler_digest() -> str:
    """A hash of the compiler's source, because a checkout changes while its version stays."""
    folders = (Path(import_module(f"torchloom.{name}").__path__[0]) for name in _PACKAGES)
    files = {file for folder in folders for file in folder.rglob("*.*")}
    sources = (file.read_bytes() for file in sorted(files) if file.suffix in (".py", ".txt", ".ll"))
    versions = (metadata.version(name).encode() for name in _LIBRARIES)
    return _digest([*sources, *versions])


def _evict(folder: Path, limit: int) -> None:
    """Deletes the least recently used entries, until the rest fit in `limit` bytes."""
    entries = []
    for path in (path for pattern in _OUR_FILES for path in folder.glob(pattern)):
        with suppress(FileNotFoundError):  # Another process evicts too.
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (limit := limit - status.st_size) < 0:
            path.unlink(missing_ok=True)
