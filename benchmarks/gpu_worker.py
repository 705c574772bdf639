"""Compiles some rows for `device.py`, and times each when that has stopped all else."""

import json
import math
import statistics
import sys
import time
import traceback
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from checks import is_near
from device import ASKS, TELLS
from gpu_rows import ROWS, Function, Row
from torch.utils._pytree import tree_leaves

_CACHES_OF_INPUTS = 3  # Replays read at least this many times as much as the L2 cache holds.
_MOST_REPLAYED = 256


@dataclass
class Clock:
    rounds: int = 5
    most_queued: int = 50
    turn_seconds: float = 0.03
    least_replayed: int = 10

    def queued(self, row: Row) -> dict[str, float]:
        """Seconds for one of many queued calls of each, by the slower of host and device."""

        def turn(function: Function, count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                function(*row.inputs)
            torch.cuda.synchronize()
            return (time.perf_counter() - start) / count

        counts, samples = {}, {name: list[float]() for name in row.contenders}
        for name, function in row.contenders.items():
            fitting = math.ceil(self.turn_seconds / min(turn(function, 1), turn(function, 1)))
            counts[name] = min(max(fitting, 5), self.most_queued)
        for _ in range(self.rounds):
            for name, function in row.contenders.items():
                samples[name].append(turn(function, counts[name]))
        return {name: statistics.median(times) for name, times in samples.items()}

    def replayed(self, function: Function, inputs: Any, count: int) -> float:
        """Seconds that a call keeps the GPU busy. No two calls share an input or a result."""
        copies = [[x.clone() for x in inputs] for _ in range(count)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = [function(*own) for own in copies]
        samples = []
        for _ in range(self.rounds):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) / 1e3 / count)
        if not is_near(results[-1], function(*inputs), share=0.999):
            raise AssertionError("the replay of a CUDA graph gives another answer")
        return statistics.median(samples)

    def measure(self, row: Row) -> dict[str, float]:
        found, ours = self.queued(row), row.contenders["torchloom"]
        if row.is_like_a_copy:
            size = sum(x.nbytes for x in tree_leaves((row.inputs, ours(*row.inputs))))
            cache = torch.cuda.get_device_properties(0).L2_cache_size
            needed = math.ceil(_CACHES_OF_INPUTS * cache / sum(x.nbytes for x in row.inputs))
            count = max(min(needed, _MOST_REPLAYED), self.least_replayed)
            found |= {"replayed": self.replayed(ours, row.inputs, count), "bytes": size}
            if count * size >= _CACHES_OF_INPUTS * cache:
                block = torch.ones(size // 16, dtype=torch.int64, device="cuda")
                found["copy"] = self.replayed(torch.clone, [block], count)
        elif row.is_replayed:
            found["replayed"] = self.replayed(ours, row.inputs, self.least_replayed)
        return found


def main(device: str, *names: str) -> None:
    warnings.filterwarnings("ignore", "(?!torchloom)")
    clock, peer = Clock(), partial(torch.compile, dynamic=False)
    if device == "simulated":
        sys.path.append(str(Path(__file__).parents[1] / "test" / "cuda"))
        import simulation

        simulation.start()
        clock, peer = Clock(1, 1, least_replayed=1), partial(peer, backend="aot_eager")
    from torch._inductor import config

    config.freezing, config.compile_threads = True, 1
    torch.set_grad_enabled(False)
    for name in names:
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            row = ROWS[name](peer)
            torch.cuda.synchronize()
            print(ASKS, flush=True)
            sys.stdin.readline()
            found: dict[str, Any] = clock.measure(row)
            del row
        except (Exception, SystemExit):
            found = {"error": traceback.format_exc(-4)}
        print(TELLS + json.dumps({"name": name, **found}), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
