"""How times change with dynamic sizes, with ten times the pixels or ops, and with threads."""

import os
import tempfile
import timeit
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from timing import median_times, with_peak_bytes
from torch.export import Dim
from variations import VARIATIONS
from workloads import KERNELS, MODELS, Lambda

import torchloom

ROWS = KERNELS | VARIATIONS | MODELS
# These hold one resize or pool.
DYNAMIC = [
    name
    for name in KERNELS | VARIATIONS
    if name not in ("imagenet_input", "vlm_patches") and "into" not in name
]
COMPUTE_BOUND = ["antialias_uint8", "bilinear_argmax", "bicubic_up", "grid_sample", *MODELS]
GROWING = {
    "antialias": lambda x: F.interpolate(x, scale_factor=0.7, mode="bicubic", antialias=True),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "convolution": torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.Conv2d(16, 3, 3)),
}


def ratio(first: partial, second: partial) -> float:
    times = median_times({"first": first, "second": second}, cuts=8)
    return times["second"] / times["first"]


def call(module: torch.nn.Module, inputs: tuple, **options: object) -> partial:
    return partial(torchloom.compile(module, inputs, **options), *inputs)


def compile_seconds(count: int) -> dict[str, float]:
    """For a chain of ops whose kernels all differ."""

    def chain(x: torch.Tensor) -> torch.Tensor:
        for n in range(count // 4):
            x = (F.avg_pool2d(x, 3, 1, 1) * (1 + n / count) + n).flip(3)
        return x

    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TORCHLOOM_CACHE_BYTES="0"):
        path = Path(folder, "chain.mlir")
        path.write_text(torchloom.lower(chain, (torch.rand(1, 3, 16, 16),), to="torch"))
        steps = {"parse": partial(torchloom.lower, to="torch"), "compile": torchloom.compile}
        return {name: timeit.timeit(partial(step, path), number=1) for name, step in steps.items()}


print("Time with a dynamic batch and image size, over the static time:")
for name in DYNAMIC:
    module, inputs = ROWS[name]()
    axes = [
        {axis: Dim.AUTO for axis in range(x.dim()) if axis != 1 and x.shape[axis] > 2}
        for x in inputs
    ]
    print(
        f"  {name}: {ratio(call(module, inputs), call(module, inputs, dynamic_shapes=axes)):.2f}",
        flush=True,
    )

print("At ten times the pixels:")
for name, function in GROWING.items():
    module = function if isinstance(function, torch.nn.Module) else Lambda(function)
    small, large = (
        call(module, (torch.rand(1, 3, *size),)) for size in ((1200, 1600), (3795, 5060))
    )
    memory = with_peak_bytes(large)[1] / with_peak_bytes(small)[1]
    print(f"  {name}: {ratio(small, large):.1f}x the time, {memory:.1f}x the memory", flush=True)

print("Compile time at ten times the ops, from text:")
short, long = map(compile_seconds, (200, 2000))
for step in short:
    print(f"  {step}: {long[step] / short[step]:.1f}x, {long[step]:.1f} s", flush=True)

print("Speed with two threads, over one:")
for name in COMPUTE_BOUND:
    module, inputs = ROWS[name]()
    print(
        f"  {name}: {ratio(call(module, inputs, threads=2), call(module, inputs, threads=1)):.2f}",
        flush=True,
    )
