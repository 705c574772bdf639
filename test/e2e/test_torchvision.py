import subprocess
import sys

import pytest
import torch
from harness import case, channels_last, checked, integers, randn
from torch.export import Dim
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.functional import center_crop

import torchloom

# These are about capture, and the ops have tests of their own: most need no native code.
QUICK = ("interpreter",)
PIXELS, IMAGES = integers(3, 20, 30), randn(2, 3, 21, 16)
BILINEAR = InterpolationMode.BILINEAR
CORNERS = [[0, 0], [9, 0], [9, 9], [0, 9]], [[1, 2], [8, 1], [9, 7], [2, 10]]
SIZES = [(41, 17), (12, 12), (12, 19), (9, 14), (8, 9), (5, 60), (15, 15), (3, 4)]


def from_pixels(function):
    return lambda hwc: function(hwc.permute(2, 0, 1))


def at_any_size(
    function, make=lambda *size: integers(3, *size), axes=(1, 2), sizes=SIZES, **options
):
    dynamic = (dict.fromkeys(axes, Dim.DYNAMIC),)
    others = [(make(*size),) for size in sizes]
    return case(
        function, make(20, 30), dynamic=dynamic, also=others, **{"backends": QUICK, **options}
    )


def floats(*size):
    return randn(2, 3, *size)


def warp(function):
    """In float64, where the order of the sums in a grid's matrix product does not show."""
    return at_any_size(function, lambda *size: randn(3, *size).double(), backends=("native",))


def static(T):
    F = T.functional
    table = {
        "resize": (T.Resize(12), PIXELS),
        "resize_bicubic": (lambda x: F.resize(x, [9, 33], InterpolationMode.BICUBIC), IMAGES),
        "resize_nearest": (T.Resize(31, InterpolationMode.NEAREST_EXACT, 40), PIXELS),
        "resize_half": (T.Resize((9, 11), antialias=False), IMAGES.half()),
        "resize_nothing": (T.Resize(20), PIXELS),
        "resize_hwc": (from_pixels(T.Resize(13)), integers(20, 30, 3)),
        "resize_channels_last": (T.Resize(13), channels_last(IMAGES)),
        "center_crop": (lambda x: [T.CenterCrop(n)(x) for n in (7, (25, 9), 33)], PIXELS),
        "resized_crop": (lambda x: F.resized_crop(x, -2, 3, 15, 11, [8, 8]), IMAGES),
        "resized_crop_hwc": (
            from_pixels(lambda x: F.resized_crop(x, 2, 3, 15, 11, [9, 9])),
            integers(20, 30, 3),
        ),
        "pad": (
            lambda x: [
                T.Pad([1, 2, 3, 4], 7, mode)(x)
                for mode in ("constant", "edge", "reflect", "symmetric")
            ],
            PIXELS,
        ),
        "normalize": (T.Normalize([0.1, 0.2, 0.3], [0.5, 2, 3]), IMAGES),
    }
    return {name: case(*entry, backends=QUICK) for name, entry in table.items()}


def dynamic(T):
    F = T.functional
    return {
        "resize_and_crop": at_any_size(T.Compose([T.Resize(12), T.CenterCrop(9)]), floats, (2, 3)),
        "resize_to_size": at_any_size(T.Resize((12, 12)), floats, (2, 3)),
        "resize_at_most": at_any_size(T.Resize(12, InterpolationMode.NEAREST, 18)),
        "center_crop": at_any_size(T.CenterCrop((8, 9))),
        "central_square": at_any_size(lambda x: F.center_crop(x, min(x.shape[1:]))),
        "computed_margin": at_any_size(lambda x: F.pad(x, x.shape[1] // 4)),
        "computed_short_side": at_any_size(
            lambda x: F.resize(x, min(x.shape[1:]) // 2 + 1, InterpolationMode.NEAREST)
        ),
        "resized_crop": at_any_size(
            lambda x: F.resized_crop(x, -1, 2, 9, 10, [5, 6]), floats, (2, 3)
        ),
        "pad": at_any_size(lambda x: [F.pad(x, [1, 2], 0, mode) for mode in ("edge", "symmetric")]),
        "affine": warp(lambda x: F.affine(x, 10, [2, 1], 1.1, [5, 0], BILINEAR, fill=[0.5])),
        "rotate": warp(lambda x: F.rotate(x, 17, BILINEAR)),
        "rotate_about": warp(lambda x: F.rotate(x, 90, BILINEAR, center=[4, 5])),
        "perspective": warp(lambda x: F.perspective(x, *CORNERS)),
    }


OTHERS = {
    "imported_by_name": at_any_size(lambda x: center_crop(x, output_size=3) + 1),
    "hwc_any_size": at_any_size(
        from_pixels(v2.Compose([v2.Resize(12), v2.CenterCrop(9), v2.ToDtype(torch.float32, True)])),
        lambda *size: integers(*size, 3),
        (0, 1),
        backends=("native",),
    ),
    "linspace": at_any_size(lambda x: torch.linspace(-1, x.shape[1] / 2, x.shape[2]) + x),
    "expanded_as_in_eager": case(
        lambda x: v2.functional.rotate(x, 180, expand=True, center=[112, 32]),
        integers(1, 64, 224),
        backends=QUICK,
    ),
    "longest_side": at_any_size(v2.Resize(None, max_size=24)),
    "lanczos": case(lambda x: v2.Resize(9, InterpolationMode.LANCZOS)(x), PIXELS, backends=QUICK),
    "pad_with_colour": case(v2.Pad(2, (1, 2, 3)), PIXELS, backends=QUICK),
    "weights_transforms": at_any_size(
        ResNet18_Weights.DEFAULT.transforms(),
        lambda *size: randn(3, *size),
        sizes=[(300, 256), (256, 256)],
    ),
}

test_v1, test_v2 = checked(static(v1)), checked(static(v2))
test_v1_dynamic, test_v2_dynamic = checked(dynamic(v1)), checked(dynamic(v2))
test_others = checked(OTHERS)


def test_torchvision_is_as_before_after_a_failed_capture():
    before = center_crop.__code__
    with pytest.raises(torchloom.CompileError, match="max_size"):
        torchloom.compile(v1.Resize(12, max_size=5), PIXELS, dynamic_shapes=({1: Dim.DYNAMIC},))
    assert center_crop.__code__ is before


def test_torchvision_is_optional():
    script = "import sys, torch, torchloom; torchloom.lower(torch.neg, torch.ones(1), to='torch')"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'torchvision' not in sys.modules"], check=True
    )
