"""Times uint8 resizes on one thread, with dynamic sizes, against eager and image libraries."""

import argparse
import contextlib
import os
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F
from image_libraries import LIBRARIES, Resize
from timing import median_times
from torch.export import Dim

import torchloom

RESIZES = [
    Resize((375, 500), (256, 341), "bilinear", True),
    Resize((1080, 1920), (224, 224), "bicubic", True),
    Resize((3000, 4000), (868, 1148), "bicubic", True),
    Resize((720, 1280), (360, 640), "bilinear", False),
    Resize((1080, 1920), (384, 683), "bilinear", False),
    Resize((480, 640), (1024, 1365), "bicubic", False),
]


def measure(resize: Resize, channels: int, is_planar: bool) -> float:
    def resized(x: torch.Tensor) -> torch.Tensor:
        return F.interpolate(x, resize.after, mode=resize.mode, antialias=resize.antialias)

    pixels = torch.randint(0, 256, (*resize.before, channels), dtype=torch.uint8)
    x = pixels[None].permute(0, 3, 1, 2)
    x, start = x.contiguous() if is_planar else x, time.perf_counter()
    any_size = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    program = torchloom.compile(resized, (x,), dynamic_shapes=any_size, threads=1)
    compile_time = time.perf_counter() - start
    if not torch.equal(program(x), resized(x)):
        raise SystemExit(f"torchloom is wrong on {resize}")
    calls = {"torchloom": partial(program, x), "eager": partial(resized, x)}
    for name, library in LIBRARIES.items():
        with contextlib.suppress(ImportError):
            calls |= {name: call} if (call := library(pixels.numpy(), resize)) else {}
    times = median_times(calls, rounds=6, cuts=3)
    cells = [
        f"{times[key] * 1e3:.3g}" if key in times else ""
        for key in ("torchloom", "eager", *LIBRARIES)
    ]
    ours = times.pop("torchloom")
    ratio = min(times.values()) / ours
    print(
        "|",
        " | ".join([str(resize), *cells, f"{ratio:.2f}", f"{compile_time:.1f}"]),
        "|",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, choices=(1, 3, 4), default=3)
    parser.add_argument("--planar", action="store_true", help="libraries still get it interleaved")
    options = parser.parse_args()
    os.environ["TORCHLOOM_CACHE_BYTES"] = "0"  # Compile times are of real compiles.
    torch.set_num_threads(1)
    torchloom.compile(torch.nn.ReLU(), (torch.ones(1),))  # The first compile pays for imports.
    header = ["resize, ms", "torchloom", "eager", *LIBRARIES, "ratio", "compile, s"]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    ratios = [measure(resize, options.channels, options.planar) for resize in RESIZES]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
