"""Loads the thread pool of `thread_pool.ll`."""

import ctypes
import os
import threading
from functools import cache
from importlib.resources import files

from torchloom.base.target import Target, host
from torchloom.runtime.jit import Library, compile_object

PARALLEL_FOR = "torchloom_parallel_for"
_SET_ATTRIBUTES = "torchloom_set_worker_attributes"
_SPIN_HINTS = {"x86_64": ("llvm.x86.sse2.pause", ""), "aarch64": ("llvm.aarch64.hint", "i32 1")}
_loading = threading.Lock()
# Without this, a forked child could inherit the lock while another thread holds it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


def pool_source(target: Target) -> str:
    name, argument = _SPIN_HINTS[target.architecture]
    relax = f"define internal void @relax() {{\n  call void @{name}({argument})\n  ret void\n}}\n"
    declaration = f"declare void @{name}({argument.partition(' ')[0]})\n"
    pool = files("torchloom.runtime").joinpath("thread_pool.ll").read_text("utf-8")
    return pool + relax + declaration


@cache
def _pool() -> Library:
    symbols = PARALLEL_FOR, _SET_ATTRIBUTES
    return Library([compile_object(host(), [pool_source(host())], symbols)], *symbols)


def parallel_for_address() -> int:
    with _loading:  # A race would load a second copy, and free it while its workers run.
        return _pool().address


def start_workers_on(cores: set[int]) -> None:
    """Sets the affinity of workers that start later. With no cores, they inherit their caller's."""
    with _loading:
        set_attributes = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_pool().addresses[_SET_ATTRIBUTES])
        set_attributes(_attributes(frozenset(cores)) if cores else None)


@cache  # The pool may read them at any time.
def _attributes(cores: frozenset[int]) -> ctypes.Array[ctypes.c_int64]:
    libc, attributes = ctypes.CDLL(None), (ctypes.c_int64 * 16)()  # fits any pthread_attr_t
    mask = sum(1 << core for core in cores).to_bytes(max(cores) // 64 * 8 + 8, "little")
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setaffinity_np(attributes, ctypes.c_size_t(len(mask)), mask)
    return attributes
