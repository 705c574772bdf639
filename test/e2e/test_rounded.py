"""Floats that end up as integers are eager's to the last bit."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, integers, randn
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as v1

import torchloom

X, Y, Z = (randn(2, 4, 8, 16, seed=seed) for seed in range(3))
IMAGE, CHANNELS = randn(1, 3, 20, 30), randn(1, 11, 9, 14)
PLANES, INTERLEAVED = integers(3, 64, 64), integers(64, 64, 3).permute(2, 0, 1)
PADDINGS = ("zeros", "border", "reflection")
# From 2.16 on, `arange` rounds otherwise after its last whole vector.
COUNTED = 100 if torch.__version__ < "2.16" else 96


def to_the_bit(function, *inputs, **options):
    """Scales the results until every bit counts in an integer."""

    def scaled(*args):
        return [(x.double() * 2.0**48).long() for x in function(*args)]

    return case(scaled, *inputs, **options)


def sums(x, y, z):
    scaled = x.add(y, alpha=0.3), x.sub(y, alpha=0.3), torch.rsub(x, 1.7, alpha=0.3)
    products = x.lerp(y, 0.3), x.lerp(y, z), x.addcmul(y, z, value=0.3), x.addcdiv(y, z, value=0.3)
    return *scaled, *products, x + 0.3, 0.3 - x


def products(x):
    third = torch.tensor(0.3)
    powers = [(x.abs() + 1) ** n for n in (2, 3, -1, -2)]
    return x * 0.3, x / 0.3, 0.3 / x, x * third, third * x, x / third, x // third, *powers


def means(x):
    blocks = x.view(2, 4, 4, 2, 4, 4)
    return x.mean(1), x[:, :3].mean(1), blocks.mean(-1), blocks.mean((3, 5))


def pools(x):
    windows = F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, (2, 9), 1, (1, 4), True, False)
    return *windows, F.adaptive_avg_pool2d(x, (7, 9))


def sampled(mode, x, grid):
    return [F.grid_sample(x, grid, mode, padding, padding == "border") for padding in PADDINGS]


def bilinear(size, x):
    return [F.interpolate(x, size, mode="bilinear", align_corners=c) for c in (False, True)]


OPS = {
    **{
        f"{function.__name__}_{dtype}": to_the_bit(function, *(x.to(dtype) for x in inputs))
        for function, inputs in ((sums, (X, Y, Z)), (products, (X,)))
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    },
    "powers_in_16_bits": to_the_bit(lambda x: (x**2.2, x**4, 2.2**x), X.abs().bfloat16()),
    "means": to_the_bit(means, X),
    "sums_of_rows": to_the_bit(
        lambda x: [*(x[..., :n].sum(2) for n in (5, 7, 8, 13, 43)), x.view(-1, 5, 9).mean((1, 2))],
        randn(3, 7, 45),
    ),
    "means_of_blocks": to_the_bit(lambda x: [x.view(2, 2, 8, 4, 8).mean((2, 4))], X),
    "means_of_channels_last": to_the_bit(lambda x: [x.mean(1)], channels_last(CHANNELS)),
    "batch_norm": to_the_bit(
        lambda x, p: [F.batch_norm(x, *p)], X, randn(4, 4).abs().add(0.1).unbind()
    ),
    "arange": to_the_bit(lambda x: [torch.arange(0.1, 30, 0.3)[:COUNTED] + x], torch.zeros(1)),
    "pools": to_the_bit(pools, IMAGE),
    "pools_of_any_size": to_the_bit(
        pools, IMAGE, dynamic=(ANY_SIZE,), also=[(randn(1, 3, 33, 17),)]
    ),
    "pools_of_other_ranks": to_the_bit(
        lambda x: (F.avg_pool1d(x[0], 9, 2), F.avg_pool3d(x, 3), F.adaptive_avg_pool3d(x, 3)), X
    ),
    "sample_bilinear": to_the_bit(partial(sampled, "bilinear"), X, randn(2, 9, 11, 2)),
    "sample_bicubic": to_the_bit(partial(sampled, "bicubic"), X[..., :3], randn(2, 9, 11, 2)),
    "sample_volume": to_the_bit(partial(sampled, "bilinear"), X[None], randn(1, 3, 9, 5, 3)),
    "resize_small": to_the_bit(partial(bilinear, (13, 23)), CHANNELS),
    "resize_channels_last": to_the_bit(partial(bilinear, (7, 130)), channels_last(CHANNELS)),
    "resize_by_either_kernel": to_the_bit(
        lambda x: bilinear((x.shape[2] + 3, x.shape[3] + 5), x)[:1],
        CHANNELS[:, :2].clone(),
        dynamic=(ANY_SIZE,),
        also=[(randn(1, 2, 9, 131),)],
    ),
    "depthwise": to_the_bit(
        lambda x, weight: [F.conv2d(x, weight, groups=3)], IMAGE, randn(3, 1, 5, 5)
    ),
}


def colours(T, x):
    names = ("brightness", "saturation", "contrast", "sharpness", "gamma")
    adjusted = [getattr(T, f"adjust_{name}")(x, factor) for name in names for factor in (0.3, 1.3)]
    return *adjusted, T.adjust_hue(x, 0.1), T.rgb_to_grayscale(x), T.autocontrast(x // 2)


def warps(T, x):
    """Scales by powers of two, since other matrix products depend on the processor's maker."""
    mode = InterpolationMode.BILINEAR
    return [T.affine(x, 0, [0.3, 0.5], 2, [0, 0], mode, fill) for fill in (None, [9, 99, 200])]


TRANSFORMS = {
    f"{function.__name__}_{name}": case(partial(function, T), image)
    for function in (colours, warps)
    for name, T, image in (("v1", v1, INTERLEAVED), ("v2", v2.functional, PLANES))
}

test_ops, test_transforms = checked(OPS), checked(TRANSFORMS)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.float64], ids=str)
def test_only_integers_pay_for_the_order(dtype):
    text = torchloom.lower(lambda x: F.avg_pool2d(x, 3).to(dtype), (IMAGE,), to="loops")
    assert ("math.fma" in text) == (dtype is torch.uint8)
