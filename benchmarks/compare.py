"""Times torchloom against eager PyTorch and, if asked, against its peers, all in one run."""

import argparse
import os
import statistics
import time
import warnings
from typing import Any

import contenders
import device
import torch
from checks import is_near, require_eagers_answer
from timing import median_times, with_peak_bytes
from variations import VARIATIONS
from workloads import KERNELS, MODELS

GROUPS = {"kernels": KERNELS, "variations": VARIATIONS, "models": MODELS}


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


def rows_on_gpu(names: list[str]) -> list[str]:
    """The names that `device.py` has for them."""
    wanted = set(names or ["kernels", "variations"])
    return [
        f"{'float32' if group == 'models' else group}/{name}"
        for group, rows in GROUPS.items()
        for name in rows
        if {name, group} & wanted
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"rows, or the groups {', '.join(GROUPS)}; default: all"
    )
    parser.add_argument("--peers", nargs="*", choices=contenders.PEERS, help="without names: all")
    parser.add_argument("--dynamic", action="store_true", help="for any image size; not the peers")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="see device.py")
    options = parser.parse_args()
    if unknown := set(options.names).difference(GROUPS, *GROUPS.values()):
        parser.error(f"no such rows: {', '.join(unknown)}")
    if options.device == "cuda":
        return device.main(rows_on_gpu(options.names))
    peers = [] if options.peers is None else options.peers or list(contenders.PEERS)
    os.environ["TORCHLOOM_CACHE_BYTES"] = "0"  # Compile times are of real compiles.
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    contenders.loom(torch.nn.ReLU(), (torch.ones(1),))  # The first compile pays for imports.
    for group, rows in GROUPS.items():
        chosen = [name for name in rows if not options.names or {name, group} & set(options.names)]
        if chosen:
            floor = ["floor"] * (group != "models")
            columns = ["torchloom", "eager", *peers, *floor, "ratio", "compile, s", "call, MB"]
            header = [f"{group}, ms", *columns]
            print("\n|", " | ".join(header), "|\n|" + "---|" * len(header))
            ratios = [measure(name, rows[name], peers, options.dynamic) for name in chosen]
            mean = statistics.geometric_mean(ratios)
            print(f"\nGeometric mean {mean:.2f}, least {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
