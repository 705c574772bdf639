"""Looks for leaks over 100,000 calls, 500 compiles and 100,000 images. Run it as a script."""

import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from torchvision.transforms import v2

import torchloom

os.environ["TORCHLOOM_CACHE_BYTES"] = "0"


def resources() -> tuple[int, ...]:
    """Resident bytes, and how many objects, mappings, threads and open files there are."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    own = Path("/proc/self")
    # The system may drop the pages of mapped files at any time, which would hide a leak.
    pages, of_files = map(int, (own / "statm").read_text().split()[1:3])
    resident = (pages - of_files) * mmap.PAGESIZE
    entries = (len(list((own / name).iterdir())) for name in ("task", "fd"))
    return resident, len(gc.get_objects()), (own / "maps").read_text().count("\n"), *entries


def growth(title: str, count: int, step: Callable[[int], object], most_bytes: int) -> bool:
    """Whether `count` steps grew nothing by more than the allocators' noise, once warm."""
    readings = []
    # Each reading collects garbage, which Python itself puts off until there are megabytes of it.
    for _ in range(6):
        for n in range(count // 5):
            step(n)
        readings.append(resources())
    # A leak grows in every round. A rare program that is compiled late grows in only one.
    grown = [5 * median(b - a for a, b in pairwise(series)) for series in zip(*readings)]
    steadily = "{:,} bytes, {} objects, {} mappings, {} threads, {} files".format(*grown)
    print(f"{title} grew by {readings[-1][0] - readings[0][0]:,} bytes; steadily by {steadily}")
    return all(n <= most for n, most in zip(grown, (most_bytes, 500, 20, 0, 0)))


def shrink(x: torch.Tensor) -> torch.Tensor:
    return F.interpolate(F.avg_pool2d(x, 2), scale_factor=1.5, mode="bilinear")


def call(n: int) -> None:
    x = images[n % len(images)]
    try:
        program(x.numpy() if n % 3 else x)
    except torchloom.InputError:
        assert x.shape[2] == 1


def compile_(n: int) -> None:
    x = images[n % len(images)].tile(2, 1)
    torchloom.compile(shrink, (x,))(x)


def augment(n: int) -> None:
    height, width = torch.randint(120, 400, (2,)).tolist()
    x = photo[:height, :width].clone().permute(2, 0, 1)
    transform(x if n % 2 else v2.functional.to_pil_image(x))


torch.manual_seed(0)
photo = torch.randint(0, 256, (400, 400, 3), dtype=torch.uint8)
steps = v2.RandomResizedCrop(160, (0.5, 1)), v2.RandomHorizontalFlip(), v2.ToImage()
colours = v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.ToDtype(torch.float32, scale=True)
transform = torchloom.accelerate(v2.Compose([*steps, *colours]))
images = [torch.rand(1, 3, size, 50) for size in (1, 9, 9, 30, 130)]
any_size = ({2: torch.export.Dim.DYNAMIC},)
program = torchloom.compile(shrink, (images[1],), dynamic_shapes=any_size)
results = [
    growth("100,000 calls", 100_000, call, 1 << 20),
    # llvmlite leaks 1.5 kB for each of a compile's three modules, and export keeps another 2 kB.
    growth("500 compiles", 500, compile_, 4 << 20),
    growth("100,000 images", 100_000, augment, 1 << 20),
]
print(transform.report())
sys.exit(not all(results))
