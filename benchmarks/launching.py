"""What a call costs the host, against eager's ops. The tensors are tiny, so that is all it costs.

Without a GPU, programs for one launch through a driver that does nothing (`idle_driver.c`, which
needs a C compiler). Eager then runs on the CPU, where an op costs less than it does on a GPU.
"""

import argparse
import ctypes
import itertools
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import torchloom
from torchloom.runtime import cuda
from torchloom.runtime.arrays import TorchTensors

CALLS = 100  # in a row. So few do not fill a GPU's queue.
FURTHER_KERNELS = 8
ANY_SIZE = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)


def pool(x):
    return F.avg_pool2d(x, 2)


def resize(x):
    return F.interpolate(x, scale_factor=0.5, mode="bilinear")


def blend(x, y, z):
    return x * y + z, x - y


def scale(x, n):
    return x * n


def chain(x):
    for _ in range(FURTHER_KERNELS + 1):
        x = F.max_pool2d(x, 3, 1, 1)
    return x


def layers(count, device):
    """Each is a call of a library, and a kernel."""
    pairs = ((torch.nn.Linear(8, 8), torch.nn.ReLU()) for _ in range(count))
    return torch.nn.Sequential(*itertools.chain(*pairs)).requires_grad_(False).to(device)


class HostMemory(cuda.CudaTensors):
    PLACE = TorchTensors.PLACE

    def __init__(self, device=None):
        TorchTensors.__init__(self)
        self.device, self.index, self.current_stream = self.cpu, 0, abs


def use_idle_driver(stack):
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "libcuda.so.1")
    source = Path(__file__).with_name("idle_driver.c")
    options = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, source, "-o", path], check=True)
    stack.enter_context(mock.patch.object(cuda, "CudaTensors", HostMemory))
    stack.enter_context(mock.patch.object(cuda, "require_device", lambda: None))
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def workloads(backend, device):
    """For each row, a function and the arguments that its calls take in turn."""

    def image(height=8, width=8):
        return torch.randn(1, 2, height, width, device=device)

    def compiled(model, *inputs, sizes=None):
        return torchloom.compile(model, inputs, dynamic_shapes=sizes, backend=backend)

    x, three = image(), (image(), image(), image())
    few, many = ([(image(8 + n % 30, 8 + n // 30),) for n in range(count)] for count in (4, 900))
    any_pool, any_chain = (compiled(model, x, sizes=(ANY_SIZE,)) for model in (pool, chain))
    return {
        "eager add": (torch.add, [(x, x)]),
        "eager avg_pool2d": (pool, [(x,)]),
        "eager interpolate": (resize, [(x,)]),
        "one kernel": (compiled(pool, x), [(x,)]),
        "one kernel, dynamic": (any_pool, [(x,)]),
        "one kernel, 4 sizes in turn": (any_pool, few),
        "one kernel, always a new size": (compiled(pool, x, sizes=(ANY_SIZE,)), many),
        "a tensor and a number": (
            compiled(scale, x, 2, sizes=(None, torch.export.Dim.DYNAMIC)),
            [(x, 3), (x, 4)],
        ),
        "3 arguments, 2 results": (compiled(blend, *three), [three]),
        "chain": (compiled(chain, x), [(x,)]),
        "chain, dynamic": (any_chain, [(x,)]),
        "chain, 4 sizes in turn": (any_chain, few),
        "eager 8 layers": (network := layers(8, device), [(x,)]),
        "8 layers": (compiled(network, x), [(x,)]),
    }


def least_times(rows, rounds, wait):
    """Seconds of this thread's time for a call. The rows take turns."""
    least = dict.fromkeys(rows, float("inf"))
    turns = [(name, function, itertools.cycle(inputs)) for name, (function, inputs) in rows.items()]
    for name, function, inputs in turns * rounds:
        calls = list(itertools.islice(inputs, CALLS))
        wait()
        start = time.thread_time()
        for arguments in calls:
            function(*arguments)
        least[name] = min(least[name], (time.thread_time() - start) / CALLS)
    return least


def report(title, times):
    print(f"\n| {title} | µs | of eager avg_pool2d | of eager interpolate |\n|---|---|---|---|")
    for chained in ("chain", "chain, dynamic"):
        single = times[chained.replace("chain", "one kernel")]
        times[f"each further kernel of {chained}"] = (times[chained] - single) / FURTHER_KERNELS
    for name, seconds in times.items():
        ratios = (f"{seconds / times[f'eager {op}']:.2f}" for op in ("avg_pool2d", "interpolate"))
        print(f"| {name} | {seconds * 1e6:.2f} | {' | '.join(ratios)} |")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("cuda", "native"), default="cuda")
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args(argv)
    measure = partial(least_times, rounds=options.rounds, wait=lambda: None)
    torch.set_num_threads(1)
    if options.backend == "native":
        report("on the CPU", measure(workloads("native", "cpu")))
    elif torch.cuda.is_available():
        times = measure(workloads("cuda", "cuda"), wait=torch.cuda.synchronize)
        report(f"on {torch.cuda.get_device_name()}", times)
    else:
        with ExitStack() as stack:
            launches = ctypes.c_long.in_dll(use_idle_driver(stack), "launches")
            rows = workloads("cuda", "cpu")
            rows["chain"][0](*rows["chain"][1][0])
            assert launches.value == FURTHER_KERNELS + 1, f"{launches.value} kernels in the chain"
            report("with an idle driver", measure(rows))


if __name__ == "__main__":
    main()
