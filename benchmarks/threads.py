"""What it costs to start and join a parallel loop: our pool, against the obvious alternatives."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

from timing import median_times

from torchloom.runtime.cores import usable_cores
from torchloom.runtime.threads import parallel_for_address

libc, count = ctypes.CDLL(None), usable_cores()
nothing = ctypes.cast(libc.sched_getcpu, ctypes.c_void_p)  # It ignores its arguments.
signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
parallel_for, executor = signature(parallel_for_address()), ThreadPoolExecutor(count)


def new_pthreads() -> None:
    handles = [ctypes.c_void_p() for _ in range(count - 1)]
    for handle in handles:
        libc.pthread_create(ctypes.byref(handle), None, nothing, None)
    for handle in handles:
        libc.pthread_join(handle, None)


times = median_times(
    {
        "no threads": lambda: parallel_for(nothing, None, count, 1),
        "torchloom's pool": lambda: parallel_for(nothing, None, count, count),
        "new pthreads": new_pthreads,
        "Python's thread pool": lambda: list(
            executor.map(lambda _: libc.sched_getcpu(), range(count))
        ),
    }
)
for name, seconds in times.items():
    print(f"{name}: {seconds * 1e6:.1f} us")
