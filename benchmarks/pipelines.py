"""Times `accelerate` on input pipelines, on one thread, against eager and other libraries."""

import argparse
import contextlib
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from augmentation_libraries import LIBRARIES as PEERS
from recipes import LIBRARIES, OTHERS, PIPELINES
from torch.utils._pytree import tree_leaves

import torchloom

GROUPS = {"pipelines": PIPELINES, "others": OTHERS, "libraries": LIBRARIES}
RECIPES = PIPELINES | OTHERS | LIBRARIES
_ROUNDS = 15
_SETTLED_CALLS = 200

Samples = list[tuple[Any, ...]]


def seed(number: int) -> None:
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def epoch(transform: Callable[..., Any], samples: Samples, number: int) -> float:
    """Seconds for an average call."""
    seed(number)
    start = time.perf_counter()
    for sample in samples:
        transform(*sample)
    return (time.perf_counter() - start) / len(samples)


def programs_of(fast: Any) -> int:
    found = re.search(r"Compiled programs: (\d+)", fast.report())
    return int(found[1]) if found else 0


def compile_seconds(fast: Any) -> float:
    return float(re.search(r"Compiling took another ([\d.]+) s", fast.report())[1])


def warm_up(fast: Any, samples: Samples) -> None:
    """Calls it until many calls in a row have needed no new program."""
    number = settled = 0
    while settled < min(_SETTLED_CALLS, 8 * len(samples)):
        known, number = programs_of(fast), number - 1
        epoch(fast, samples, number % 2**32)
        settled = settled + len(samples) if programs_of(fast) == known else 0


def check(fast: Any, transform: Any, samples: Samples) -> None:
    def run(fn: Any, number: int) -> list[Any]:
        seed(number)
        result = fn(*samples[number])
        return tree_leaves(dict(result) if isinstance(result, Mapping) else result)

    for number in range(len(samples)):
        torch.testing.assert_close(run(fast, number), run(transform, number))


def measure(name: str, with_peers: bool) -> tuple[list[str], float]:
    transform, samples = RECIPES[name]()
    warm_up(fast := torchloom.accelerate(transform), samples)
    check(fast, transform, samples)
    contenders = {"torchloom": (fast, samples), "eager": (transform, samples)}
    for peer, make in PEERS.items() if with_peers else ():
        with contextlib.suppress(ImportError):
            if call := make(name):
                contenders[peer] = call, [(x.permute(1, 2, 0).numpy(),) for (x,) in samples]
    # In each round, all get the same seed, which no earlier round had.
    rounds = [{key: epoch(*x, n) for key, x in contenders.items()} for n in range(_ROUNDS)]
    ratio = statistics.median(times["eager"] / times["torchloom"] for times in rounds)
    cells = [
        f"{statistics.median(times[key] for times in rounds) * 1e3:.3g}"
        if key in contenders
        else ""
        for key in ("torchloom", "eager", *(PEERS if with_peers else ()))
    ]
    return [*cells, f"{ratio:.2f}", str(programs_of(fast))], ratio


def start_times(name: str) -> list[str]:
    """Seconds that a new process spends on compiling, with a cold cache and then a warm one."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, name, "--only-warm-up"]
        environment = os.environ | {"TORCHLOOM_CACHE_DIR": folder}
        return [subprocess.check_output(command, env=environment, text=True).strip() for _ in "12"]


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"recipes, or of {', '.join(GROUPS)}")
    parser.add_argument("--peers", action="store_true", help="also Albumentations and DALI")
    parser.add_argument("--start", action="store_true", help="also the time spent on compiling")
    parser.add_argument("--only-warm-up", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - {*RECIPES, *GROUPS}:
        parser.error(f"there is no {', '.join(unknown)}; choose from {', '.join(RECIPES)}")
    torch.set_num_threads(1)
    if options.only_warm_up:
        transform, samples = RECIPES[options.names[0]]()
        warm_up(fast := torchloom.accelerate(transform), samples)
        print(compile_seconds(fast))
        return
    header = ["torchloom", "eager", *(PEERS if options.peers else ()), "ratio", "programs"]
    header += ["cold, s", "warm, s"] * options.start
    for title, group in GROUPS.items():
        names = [x for x in group if not options.names or {x, title} & set(options.names)]
        if not names:
            continue
        print_row([f"{title}, ms", *header])
        print("|" + "---|" * (len(header) + 1))
        ratios = []
        for name in names:
            cells, ratio = measure(name, options.peers)
            print_row([name, *cells, *(start_times(name) if options.start else ())])
            ratios.append(ratio)
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean {mean:.2f}, least {min(ratios):.2f}.\n")


if __name__ == "__main__":
    main()
