"""Which cores a program may run on, and how many threads it uses by default."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from torchloom.runtime import cgroups

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_cpu_limit = cache(cgroups.cpu_limit)


def torch_threads() -> int | None:
    """torch's thread count, or None if torch has not been imported."""
    ask = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return ask() if ask else None


def quick_torch_threads() -> Callable[[], int | None]:
    """A faster `torch_threads`: torch's own function, if torch is already imported."""
    return getattr(sys.modules.get("torch"), "get_num_threads", torch_threads)


def default_threads() -> int:
    for_openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limits = (torch_threads(), _cpu_limit(), for_openmp.isdecimal() and int(for_openmp))
    return min([usable_cores(), *filter(None, limits)])


def usable_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return len(cores_before_binding() or os.sched_getaffinity(0))


def cores_before_binding() -> set[int]:
    """The cores that this thread could use before OpenMP pinned it, or none if it did not.

    OpenMP pins the main thread to its first place. It builds its places from the cores that the
    process started with, so they respect `taskset`. Any other affinity mask is the user's own.
    """
    if not any(name in os.environ for name in _BINDING_VARIABLES):
        return set()
    return {
        core
        for places in _openmp_places()
        if places and places[0] == os.sched_getaffinity(0)
        for place in places
        for core in place
    }


def _openmp_places() -> Iterator[list[set[int]]]:
    """The places of each loaded OpenMP runtime. Wheels bundle their own, and the first one pins."""
    with suppress(OSError):
        mapped = os.fsdecode(Path("/proc/self/maps").read_bytes())
        for path in set(re.findall(r" (/.*/lib[gi]?omp[^/\n]*\.so[.\d]*)$", mapped, re.MULTILINE)):
            with suppress(OSError, AttributeError):
                openmp = ctypes.CDLL(path, os.RTLD_NOLOAD)
                yield [_place(openmp, number) for number in range(openmp.omp_get_num_places())]


def _place(openmp: ctypes.CDLL, number: int) -> set[int]:
    cores = (ctypes.c_int * openmp.omp_get_place_num_procs(number))()
    openmp.omp_get_place_proc_ids(number, cores)
    return set(cores)
