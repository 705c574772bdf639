"""Times the image functions of `torchvision.transforms.v2.functional` on one thread."""

import argparse
import os
from functools import partial
from typing import Any

import torch
import torchvision.transforms.v2.functional as F
from checks import is_near
from timing import median_times
from torch.export import Dim
from torchvision.transforms import InterpolationMode

import torchloom

HEIGHT, WIDTH = 375, 500
BILINEAR = InterpolationMode.BILINEAR
COEFFICIENTS = [1.1, 0.05, -34, -0.07, 1.25, -23, -4e-5, 1.6e-4]
DISPLACEMENT = torch.randn(1, HEIGHT, WIDTH, 2) / 100


def cropped_at(x: torch.Tensor, top: int, left: int, height: int, width: int) -> torch.Tensor:
    crop = x.narrow(1, top, height).narrow(2, left, width)
    return torch.nn.functional.interpolate(crop[None], (224, 224), mode="bilinear", antialias=True)


FUNCTIONS: dict[str, Any] = {
    "adjust_brightness": lambda x: F.adjust_brightness(x, 1.3),
    "adjust_contrast": lambda x: F.adjust_contrast(x, 1.3),
    "adjust_gamma": lambda x: F.adjust_gamma(x, 0.7),
    "adjust_hue": lambda x: F.adjust_hue(x, 0.1),
    "adjust_saturation": lambda x: F.adjust_saturation(x, 1.3),
    "adjust_sharpness": lambda x: F.adjust_sharpness(x, 1.3),
    "affine": lambda x: F.affine(x, 10, [20, 5], 1.1, [5, 0], BILINEAR),
    "affine_nearest": lambda x: F.affine(x, 10, [20, 5], 1.1, [5, 0]),
    "autocontrast": lambda x: F.autocontrast(x),
    "center_crop": lambda x: F.center_crop(x, [224, 224]).contiguous(),
    "elastic": lambda x: F.elastic(x, DISPLACEMENT),
    "equalize": lambda x: F.equalize(x),
    "erase": lambda x: F.erase(x, 10, 20, 100, 120, torch.zeros(3, 1, 1, dtype=x.dtype)),
    "gaussian_blur": lambda x: F.gaussian_blur(x, [9, 9], [1.5, 1.5]),
    "grayscale_to_rgb": lambda x: F.grayscale_to_rgb(x[:1]),
    "horizontal_flip": lambda x: F.horizontal_flip(x),
    "invert": lambda x: F.invert(x),
    "normalize": lambda x: F.normalize(F.to_dtype(x, scale=True), [0.4, 0.5, 0.6], [0.2, 0.3, 0.2]),
    "pad": lambda x: F.pad(x, [8, 8]),
    "pad_reflect": lambda x: F.pad(x, [8, 8], padding_mode="reflect"),
    "permute_channels": lambda x: F.permute_channels(x, [2, 0, 1]),
    "perspective": lambda x: F.perspective(x, None, None, coefficients=COEFFICIENTS),
    "posterize": lambda x: F.posterize(x, 4),
    "resize": lambda x: F.resize(x, [256, 341]),
    "resize_nearest": lambda x: F.resize(x, [256, 341], InterpolationMode.NEAREST_EXACT),
    "resized_crop": lambda x: F.resized_crop(x, 30, 40, 280, 350, [224, 224]),
    "resized_crop_anywhere": cropped_at,
    "rgb_to_grayscale": lambda x: F.rgb_to_grayscale(x),
    "rotate": lambda x: F.rotate(x, 17, BILINEAR),
    "rotate_nearest": lambda x: F.rotate(x, 17),
    "solarize": lambda x: F.solarize(x, 0.5 if x.is_floating_point() else 128),
    "to_dtype": lambda x: F.to_dtype(
        x, torch.uint8 if x.is_floating_point() else torch.float32, True
    ),
    "vertical_flip": lambda x: F.vertical_flip(x),
}
NUMBERS = {"resized_crop_anywhere": (30, 40, 280, 350)}


def images() -> dict[str, torch.Tensor]:
    """Interleaved is how a decoder lays an image out."""
    decoded = torch.randint(0, 256, (HEIGHT, WIDTH, 3), dtype=torch.uint8).permute(2, 0, 1)
    kinds = {"interleaved": decoded, "planar": decoded.contiguous()}
    return {f"uint8, {name}": x for name, x in kinds.items()} | {
        f"float32, {name}": x / 255 for name, x in kinds.items()
    }


def measure(name: str, x: torch.Tensor, is_dynamic: bool) -> str:
    function, inputs = FUNCTIONS[name], (x, *NUMBERS.get(name, ()))
    sizes = {1: Dim.AUTO, 2: Dim.AUTO} if is_dynamic else None
    dynamic = (sizes, *[Dim.DYNAMIC] * (len(inputs) - 1))
    try:
        program = torchloom.compile(function, inputs, dynamic_shapes=dynamic, threads=1)
    except torchloom.CompileError:
        return "refused"
    if not is_near(program(*inputs), function(*inputs), share=0.9999):
        raise SystemExit(f"torchloom is wrong on {name}")
    calls = {"ours": partial(program, *inputs), "eager": partial(function, *inputs)}
    times = median_times(calls, rounds=3, cuts=6)
    return f"{times['eager'] / times['ours']:.1f} ({times['ours'] * 1e6:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--dynamic", action="store_true", help="compile for any height and width")
    options = parser.parse_args()
    if unknown := set(options.names) - set(FUNCTIONS):
        parser.error(f"no such functions: {', '.join(unknown)}")
    os.environ["TORCHLOOM_CACHE_BYTES"] = "0"
    torch.set_num_threads(1)
    header = ["times eager's speed (our microseconds)", *(kinds := images())]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    for name in options.names or FUNCTIONS:
        cells = [measure(name, x, options.dynamic) for x in kinds.values()]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
