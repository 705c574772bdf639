"""Times whole calls from Python. Contenders take turns, because a machine's speed drifts."""

import itertools
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping

import torch
from torch.utils._pytree import tree_leaves

_ROUNDS = 3
_TURN_SECONDS = 0.12
_PAUSE_SECONDS = 0.15  # for the last contender's spinning threads to go idle


def median_times(
    contenders: Mapping[str, Callable[[], object]], cuts: int = 1, rounds: int = 0
) -> dict[str, float]:
    """Seconds for a call of each. Every call makes its results anew.

    Contenders that share one thread pool need no long pause, and may have each turn cut shorter.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds or _ROUNDS * cuts):
        for name, call in contenders.items():
            time.sleep(_PAUSE_SECONDS / cuts)
            call()
            end = time.perf_counter() + _TURN_SECONDS / cuts
            while (start := time.perf_counter()) < end:
                call()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def with_peak_bytes(first_call: Callable[[], object]) -> tuple[object, int]:
    """A new program's result, and the most that it held for results and intermediates.

    Intermediates come from NumPy, which reports to `tracemalloc`. Results come from torch.
    """
    tracemalloc.start()
    try:
        result = first_call()
        result_bytes = sum(x.nbytes for x in tree_leaves(result))
        return result, tracemalloc.get_traced_memory()[1] + result_bytes
    finally:
        tracemalloc.stop()


def peak_torch_bytes(call: Callable[[], object]) -> int:
    """The most that torch's allocator had lent at once, beyond what it had before the call."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)
