"""Times the compile of each network against an ONNX export with an ONNX Runtime session.

Each contender compiles in a new process, after a tiny model has paid for its imports. Memory is
the process's peak above its size at that point, so the model's own weights count too.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import contenders
import torch
from workloads import MODELS

COLUMNS = [
    *("models", "torchloom, s", "onnxruntime, s", "ratio"),
    *("weights, MB", "torchloom, MB", "onnxruntime, MB", "times the weights"),
]


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    weight_bytes: int


def resident_bytes(field: str) -> int:
    """`VmRSS` is the process's size now, and `VmHWM` is its peak."""
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def compile_here(contender: str, name: str) -> Cost:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    compile_model = getattr(contenders, contender)
    with torch.device("meta"):
        MODELS[name]()  # for the imports of its library
    compile_model(torch.nn.Conv2d(1, 1, 1), (torch.ones(1, 1, 1, 1),))
    imports = resident_bytes("VmRSS")
    module, inputs = MODELS[name]()
    start = time.perf_counter()
    compile_model(module, inputs)
    seconds, peak = time.perf_counter() - start, resident_bytes("VmHWM") - imports
    return Cost(seconds, peak, sum(x.nbytes for x in module.state_dict().values()))


def compile_in_new_process(contender: str, name: str) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(compile_here, contender, name).result()


def measure(name: str) -> float:
    """Prints one row, and gives our time relative to the peer's."""
    ours, theirs = (compile_in_new_process(x, name) for x in ("loom", "onnxruntime"))
    ratio = ours.seconds / theirs.seconds
    cells = [name, f"{ours.seconds:.1f}", f"{theirs.seconds:.1f}", f"{ratio:.2f}"]
    cells += [f"{n / 1e6:.0f}" for n in (ours.weight_bytes, ours.peak_bytes, theirs.peak_bytes)]
    print("|", " | ".join([*cells, f"{ours.peak_bytes / ours.weight_bytes:.1f}"]), "|", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="rows; default: all")
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names).difference(MODELS):
        parser.error(f"no such rows: {', '.join(unknown)}")
    os.environ["TORCHLOOM_CACHE_BYTES"] = "0"
    print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
    ratios = list(map(measure, names))
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, most {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
