"""Times a forward and a backward pass under `torch.compile`, against eager and inductor."""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from checks import is_near, require_eagers_answer
from gradient_workloads import STEPS, UNet
from timing import median_times, peak_torch_bytes
from torch.utils._pytree import tree_leaves

Step = Callable[[], Any]
Wrapper = Callable[[Any], Any]

CONTENDERS: dict[str, Wrapper] = {
    "torchloom": partial(torch.compile, backend="torchloom", dynamic=False),
    "eager": lambda function: function,
    "inductor": partial(torch.compile, dynamic=False),
}
COLUMNS = ["ratio", "compile, s", "peak, MB", "eager's peak, MB"]


def gradient_step(name: str, wrap: Wrapper) -> Step:
    """Gives the results and the inputs' gradients, for fixed random gradients of the results."""
    torch.manual_seed(0)
    function, inputs = STEPS[name]()
    seeds = [torch.randn(y.shape) for y in tree_leaves(function(*inputs))]
    wanted, function = [x for x in inputs if x.requires_grad], wrap(function)
    return lambda: (ys := tree_leaves(function(*inputs)), torch.autograd.grad(ys, wanted, seeds))


def unet_step(wrap: Wrapper) -> Step:
    """Gives the loss, and the state after the optimizer's step."""
    torch.manual_seed(0)
    model, inputs = UNet(), (torch.randn(4, 3, 128, 128), torch.randint(8, (4, 128, 128)))
    optimizer, function = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), wrap(model)

    def step() -> Any:
        (loss := function(*inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss, [x for x in model.state_dict().values() if x.dim() > 1]

    return step


ROWS = {name: partial(gradient_step, name) for name in STEPS} | {"unet": unet_step}


def peak_megabytes(name: str, contender: str) -> str:
    """Of new programs, so that what they keep from one call to the next counts too."""
    torch.compiler.reset()
    step = ROWS[name](CONTENDERS[contender])
    return f"{peak_torch_bytes(lambda: any(step() is None for _ in range(3))) / 1e6:.1f}"


def measure(name: str, contenders: list[str]) -> float:
    """Prints one row, and gives our speed relative to the fastest correct other."""
    torch.compiler.reset()
    steps = {key: ROWS[name](CONTENDERS[key]) for key in contenders}
    expected, start = steps["eager"](), time.perf_counter()
    result = steps["torchloom"]()
    compile_time = time.perf_counter() - start
    require_eagers_answer(name, result, expected, is_network=name not in STEPS)
    if "inductor" in steps and not is_near(steps["inductor"](), expected):
        del steps["inductor"]
    del result, expected
    times = median_times(steps, rounds=0 if name in STEPS else 9)
    ratio = min(times[key] for key in steps if key != "torchloom") / times["torchloom"]
    cells = [f"{times[key] * 1e3:.3g}" if key in times else "wrong" for key in contenders]
    peaks = [peak_megabytes(name, key) for key in ("torchloom", "eager")]
    row = [name, *cells, f"{ratio:.2f}", f"{compile_time:.1f}", *peaks]
    print("|", " | ".join(row), "|", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(ROWS)}; default: all")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--no-inductor", action="store_true", help="it is slow to compile")
    options = parser.parse_args()
    if unknown := set(options.names).difference(ROWS):
        parser.error(f"no such rows: {', '.join(unknown)}")
    contenders = [key for key in CONTENDERS if key != "inductor" or not options.no_inductor]
    os.environ["TORCHLOOM_CACHE_BYTES"] = "0"  # Compile times are of real compiles.
    os.environ["KINETO_LOG_LEVEL"] = "6"  # The profiler would announce each start and stop.
    warnings.filterwarnings("ignore", "(?!torchloom)")
    CONTENDERS["torchloom"](torch.relu)(torch.ones(1))  # The first compile pays for imports.
    for threads in options.threads:
        torch.set_num_threads(threads)
        header = [f"{threads} thread{'s' * (threads > 1)}, ms", *contenders, *COLUMNS]
        print("\n|", " | ".join(header), "|\n|" + "---|" * len(header))
        ratios = {name: measure(name, contenders) for name in options.names or ROWS}
        if small := [ratio for name, ratio in ratios.items() if name in STEPS]:
            mean = statistics.geometric_mean(small)
            print(f"\nWithout the U-Net: geometric mean {mean:.2f}, least {min(small):.2f}.")


if __name__ == "__main__":
    main()
