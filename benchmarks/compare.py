"""Times torchloom against eager PyTorch and, if asked, against its peers, all in one run."""

import argparse
import contextlib
import math
import os
import statistics
import time
import warnings
from functools import partial
from typing import Any

import contenders
import torch
from checks import is_near, require_eagers_answer
from timing import median_gpu_times, median_times, replayed_time, with_peak_bytes
from torch.utils._pytree import tree_leaves, tree_map
from variations import VARIATIONS
from workloads import KERNELS, MODELS

GROUPS = {"kernels": KERNELS, "variations": VARIATIONS, "models": MODELS}
GPU_COLUMNS = ["torchloom", "eager", "inductor", "ratio", "replayed", "moved, MB", "of copy speed"]


def measure(name: str, workload: Any, peers: list[str], is_dynamic: bool) -> float:
    """Prints one row, and gives our speed relative to the fastest correct other."""
    torch.manual_seed(0)
    module, inputs = workload()
    expected, start = module(*inputs), time.perf_counter()
    calls = {"torchloom": contenders.loom(module, inputs, is_dynamic)}
    compile_time = time.perf_counter() - start
    result, memory = with_peak_bytes(calls["torchloom"])
    require_eagers_answer(name, result, expected)
    calls["eager"], cells = contenders.eager(module, inputs), {}
    for peer in peers:
        try:
            call = contenders.PEERS[peer](module, inputs)
            calls |= {peer: call} if is_near(call(), expected) else {}
            cells[peer] = "wrong"
        except ImportError:
            cells[peer] = "absent"
        except Exception:
            cells[peer] = "fails"
    floor = {} if name in MODELS else {"floor": contenders.memory_floor(inputs, expected)}
    times = median_times(calls | floor)
    cells |= {key: f"{seconds * 1e3:.3g}" for key, seconds in times.items()}
    ratio = min(times[key] for key in calls if key != "torchloom") / times["torchloom"]
    row = [name, *(cells[key] for key in ("torchloom", "eager", *peers, *floor))]
    print(
        "|",
        " | ".join([*row, f"{ratio:.2f}", f"{compile_time:.1f}", f"{memory / 1e6:.0f}"]),
        "|",
        flush=True,
    )
    return ratio


def measure_on_gpu(name: str, workload: Any) -> float:
    """As `measure`. The copy moves as many bytes as the inputs and results hold."""
    torch.manual_seed(0)
    module, inputs = workload()
    expected = module(*inputs)
    inputs = tuple(x.cuda() for x in inputs)
    calls = {"torchloom": contenders.loom(module.cuda(), inputs)}
    require_eagers_answer(name, tree_map(torch.Tensor.cpu, calls["torchloom"]()), expected)
    for peer in (contenders.eager, contenders.inductor):
        with contextlib.suppress(Exception):  # such as a dtype that its kernel lacks
            call = peer(module, inputs)
            if is_near(tree_map(torch.Tensor.cpu, call()), expected):
                calls[peer.__name__] = call
    moved = sum(x.nbytes for x in tree_leaves((inputs, expected)))
    block = torch.empty(moved // 2, dtype=torch.uint8, device="cuda")
    times = median_gpu_times(calls)
    replayed, copy = replayed_time(calls["torchloom"]), replayed_time(block.clone)
    best = min(times.get(peer, math.inf) for peer in ("eager", "inductor")) / times["torchloom"]
    cells = [f"{times[key] * 1e3:.3g}" if key in times else "fails" for key in GPU_COLUMNS[:3]]
    cells += [
        f"{best:.2f}",
        f"{replayed * 1e3:.3g}",
        f"{moved / 1e6:.0f}",
        f"{copy / replayed:.0%}",
    ]
    print("|", " | ".join([name, *cells]), "|", flush=True)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"rows, or the groups {', '.join(GROUPS)}; default: all"
    )
    parser.add_argument("--peers", nargs="*", choices=contenders.PEERS, help="without names: all")
    parser.add_argument("--dynamic", action="store_true", help="for any image size; not the peers")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if (on_gpu := options.device == "cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    if unknown := set(options.names).difference(GROUPS, *GROUPS.values()):
        parser.error(f"no such rows: {', '.join(unknown)}")
    peers = [] if options.peers is None else options.peers or list(contenders.PEERS)
    os.environ["TORCHLOOM_CACHE_BYTES"] = "0"  # Compile times are of real compiles.
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    contenders.loom(torch.nn.ReLU(), (torch.ones(1),))  # The first compile pays for imports.
    for group, rows in GROUPS.items():
        chosen = [name for name in rows if not options.names or {name, group} & set(options.names)]
        if chosen and not (on_gpu and group == "models"):
            floor = ["floor"] * (group != "models")
            columns = ["torchloom", "eager", *peers, *floor, "ratio", "compile, s", "call, MB"]
            header = [f"{group}, ms", *(GPU_COLUMNS if on_gpu else columns)]
            print("\n|", " | ".join(header), "|\n|" + "---|" * len(header))
            row = (
                measure_on_gpu
                if on_gpu
                else partial(measure, peers=peers, is_dynamic=options.dynamic)
            )
            ratios = [ratio for name in chosen if (ratio := row(name, rows[name])) < math.inf]
            mean = statistics.geometric_mean(ratios)
            print(f"\nGeometric mean {mean:.2f}, least {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
