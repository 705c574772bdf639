"""Loads the thread pool of `thread_pool.ll`."""

import os
import threading
from functools import cache
from importlib.resources import files

import llvmlite.binding as llvm

from torchloom.runtime.jit import Library, compile_object

_SPIN_HINTS = {"x86_64": ("llvm.x86.sse2.pause", ""), "aarch64": ("llvm.aarch64.hint", "i32 1")}
_loading = threading.Lock()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pool_source(triple: str) -> str:
    name, argument = _SPIN_HINTS.get(triple.partition("-")[0], ("llvm.donothing", ""))
    relax = f"define internal void @relax() {{\n  call void @{name}({argument})\n  ret void\n}}\n"
    declaration = f"declare void @{name}({argument.partition(' ')[0]})\n"
    return (
        files("torchloom.runtime").joinpath("thread_pool.ll").read_text("utf-8")
        + relax
        + declaration
    )


@cache
def _pool() -> Library:
    triple = llvm.get_process_triple()
    return Library(
        compile_object(pool_source(triple), triple, "", frozenset()), "torchloom_parallel_for"
    )


def parallel_for_address() -> int:
    with _loading:  # A second copy would be freed under its workers.
        return _pool().address
