"""Loads the thread pool of `thread_pool.ll`, and the loop on OpenMP's threads of `openmp.ll`."""

import ctypes
import hashlib
import os
import threading
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from torchloom.base.target import Target, host
from torchloom.runtime.jit import Library, compile_object

PARALLEL_FOR = "torchloom_parallel_for"
_SET_ATTRIBUTES = "torchloom_set_worker_attributes"
_SYMBOLS = PARALLEL_FOR, _SET_ATTRIBUTES
_SPIN_HINTS = {"x86_64": ("llvm.x86.sse2.pause", ""), "aarch64": ("llvm.aarch64.hint", "i32 1")}
_offered: dict[str, "PoolCode"] = {}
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


class PoolCode(NamedTuple):
    """A saved program brings the pool along, as compiling it takes longer than loading."""

    source: str  # a hash of it
    code: bytes


def _digest(target: Target) -> str:
    return hashlib.sha256(pool_source(target).encode()).hexdigest()


@cache
def pool_code(target: Target) -> PoolCode:
    return PoolCode(_digest(target), compile_object(target, [pool_source(target)], _SYMBOLS))


def offer_pool(code: PoolCode) -> None:
    """`code` must be able to run here. It is used only if it is of this release's source."""
    _offered[code.source] = code


@cache
def _pool() -> Library:
    return Library([(_offered.get(_digest(host())) or pool_code(host())).code], *_SYMBOLS)


def parallel_for_address() -> int:
    with _loading:  # A race would load a second copy, and free it while its workers run.
        return _pool().address


def openmp_parallel_for_address(start_team: int) -> int:
    """`start_team` is the address of `GOMP_parallel`."""
    with _loading:
        return _openmp_loop(start_team).address


@cache
def _openmp_loop(start_team: int) -> Library:
    source = files("torchloom.runtime").joinpath("openmp.ll").read_text("utf-8")
    symbols = PARALLEL_FOR, "torchloom_set_team_starter"
    library = Library([compile_object(host(), [source], symbols)], *symbols)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.addresses[symbols[1]])(start_team)
    return library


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
