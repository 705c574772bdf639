"""Loads the thread pool of `thread_pool.ll`."""

import os
import threading
from functools import cache
from importlib.resources import files

from torchloom.runtime.jit import Library, compile_object
from torchloom.runtime.target import Target, host

PARALLEL_FOR = "torchloom_parallel_for"
_SPIN_HINTS = {"x86_64": ("llvm.x86.sse2.pause", ""), "aarch64": ("llvm.aarch64.hint", "i32 1")}
_loading = threading.Lock()
# A child must not inherit the lock from a thread that it does not have.
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pool_source(target: Target) -> str:
    name, argument = _SPIN_HINTS[target.architecture]
    relax = f"define internal void @relax() {{\n  call void @{name}({argument})\n  ret void\n}}\n"
    declaration = f"declare void @{name}({argument.partition(' ')[0]})\n"
    pool = files("torchloom.runtime").joinpath("thread_pool.ll").read_text("utf-8")
    return pool + relax + declaration


@cache
def _pool() -> Library:
    return Library(compile_object(host(), [pool_source(host())], [PARALLEL_FOR]), PARALLEL_FOR)


def parallel_for_address() -> int:
    with _loading:  # A second copy would be freed under its workers.
        return _pool().address
