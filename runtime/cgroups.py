"""The container's CPU and memory limits, from Linux cgroups (version 1 or 2)."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def cpu_limit() -> int | None:
    """In whole cores, rounded down: a thread that is throttled holds up all the others."""
    limits = []
    for group in _groups("cpu"):
        words = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        with suppress(ValueError, ZeroDivisionError):  # Unlimited is "max" or -1.
            quota, period = map(int, words)
            if quota > 0:
                limits.append(max(quota // period, 1))
    return min(limits, default=None)


def memory_limit() -> int | None:
    """In bytes."""
    words = []
    for group in _groups("memory"):
        words += [_read(group / name) for name in ("memory.max", "memory.limit_in_bytes")]
        # Version 1 also reports the limit of parent groups that the container cannot see.
        words += re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
    return min((int(word) for word in words if word.isdecimal()), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folder of our group and of each above it, since all their limits apply."""
    for line in _read(PROCESS / "cgroup").splitlines():
        with suppress(ValueError):
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # Version 2 names none.
                yield from _folders(PurePosixPath(path), controller if controllers else None)


def _folders(group: PurePosixPath, controller: str | None) -> Iterator[Path]:
    """A container often has only its own part of the tree mounted, from `root` down."""
    for line in _read(PROCESS / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind == ("cgroup" if controller else "cgroup2"):
            root, mount_point = map(_unescaped, mount.split(" ")[3:5])
            if controller in (None, *options.split(",")) and group.is_relative_to(root):
                inner = group.relative_to(root)
                if ".." not in inner.parts:  # Such a group lies outside our namespace.
                    yield from (Path(mount_point, folder) for folder in (inner, *inner.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
