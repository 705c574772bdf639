"""Finds the files of a folder, names their results, and keeps results from replacing them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from torchloom.runtime.files import atomic_write
from torchloom.tools.messages import refusal

_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}

Identity = tuple[int, int]


def identity(path: str | Path) -> Identity | None:
    """The device and inode, which all paths to a file share, or None if it does not exist."""
    try:
        status = os.stat(os.path.realpath(path))  # As a write would, this resolves 'missing/..'.
    except OSError:
        return None
    return status.st_dev, status.st_ino


def files_in(folder: Path, skipped: set[Identity | None]) -> Iterator[Path]:
    """Every file below `folder`. One that cannot be listed is given too, to be reported."""
    skipped = skipped | {identity(folder)}  # Links may form a cycle.
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        yield folder
        return
    for path in paths:
        is_hidden = path.name.startswith(".") or path.name.lower() in _SYSTEM_FILES
        if not is_hidden and identity(path) not in skipped - {None}:
            yield from files_in(path, skipped) if os.path.isdir(path) else [path]


def result_stems(files: Sequence[Path], root: str) -> dict[Path, str]:
    """Each file's path below `root`, without its suffix unless it needs that to stay distinct."""
    names = {file: os.path.relpath(file, root) for file in files}
    stems = {file: os.path.splitext(name)[0] for file, name in names.items()}
    while True:
        uses = Counter(stem.casefold() for stem in stems.values())
        longer = {f: names[f] for f, stem in stems.items() if uses[stem.casefold()] > 1}
        if longer.items() <= stems.items():
            return stems
        stems |= longer


class Writer:
    """Writes files atomically, but none over a file that is read or that it wrote before."""

    def __init__(self, sources: Iterable[str | Path]) -> None:
        self._kept = {identity(path): f"{path}, which is an input" for path in sources}

    def check(self, path: Path) -> None:
        if (found := identity(path)) and found in self._kept:
            raise refusal(path, f"writing it would overwrite {self._kept[found]}")

    def write(self, files: Mapping[Path, bytes]) -> None:
        for path in files:
            self.check(path)
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(data)
            self._kept[identity(path)] = "another result"
