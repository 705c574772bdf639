"""The gradients of resizes, pools, pads and patches."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from eager_faults import corrected
from gradient_cases import gradient_case, vector_jacobian_product
from harness import ANY_SIZE, assert_same, case, channels_last, checked, integers, randn

import torchloom

ATEN = torch.ops.aten
IMAGE = randn(2, 3, 11, 21)
VOLUME = randn(1, 2, 5, 6, 9)
TIES = integers(2, 3, 11, 21, high=3, dtype=torch.float32)


def resized(*size, **options):
    return partial(F.interpolate, size=size or None, **options)


def any_size(function):
    others = [(randn(2, 3, 4, 70),), (randn(2, 3, 33, 5),)]
    return gradient_case(function, IMAGE, dynamic=(ANY_SIZE,), also=others)


def in_bfloat16(function):
    """The sum is rounded once."""
    return gradient_case(
        function, IMAGE.bfloat16(), reference=lambda x: function(x.float()).bfloat16()
    )


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)


def fractional(x):
    samples = torch.linspace(0, 0.9, 12).view(2, 3, 2)
    return F.fractional_max_pool2d(x, 3, (7, 12), _random_samples=samples)


test_resizes = checked(
    {
        "nearest": gradient_case(resized(25, 8), IMAGE),
        "nearest by two": gradient_case(resized(scale_factor=2), channels_last(IMAGE)),
        "nearest-exact volume": gradient_case(resized(7, 3, 20, mode="nearest-exact"), VOLUME),
        "linear, long": gradient_case(resized(1333, mode="linear"), randn(1, 2, 1920)),
        "bilinear from few pixels": gradient_case(
            resized(60, 60, mode="bilinear"), randn(1, 2, 1, 3)
        ),
        "bilinear, most pixels unread": gradient_case(resized(2, 3, mode="bilinear"), IMAGE),
        "bicubic, long": gradient_case(resized(3, 1333, mode="bicubic"), randn(1, 1, 2, 1920)),
        "trilinear": gradient_case(resized(7, 1, 20, mode="trilinear", align_corners=True), VOLUME),
        "antialiased": gradient_case(resized(4, 50, mode="bicubic", antialias=True), IMAGE),
        "antialiased, any size": any_size(resized(9, 9, mode="bilinear", antialias=True)),
        "bicubic, any size": any_size(resized(scale_factor=1.7, mode="bicubic")),
        "bfloat16": in_bfloat16(resized(40, 70, mode="bilinear")),
        "an empty batch": gradient_case(resized(5, 5, mode="bilinear"), randn(0, 3, 4, 4)),
        "too small a scale": case(
            lambda g: ATEN.upsample_bilinear2d_backward(g, [11, 21], [2, 3, 4, 4], False, 0.5, 1.5),
            IMAGE,
        ),
    }
)

test_pools = checked(
    {
        "average": gradient_case(lambda x: F.avg_pool2d(x, 3, 1, 1, False, False), IMAGE),
        "average by two": gradient_case(lambda x: F.avg_pool2d(x, 2), IMAGE),
        "average with gaps": gradient_case(
            lambda x: F.avg_pool2d(x, 2, 5, 1, True, True, 3), IMAGE
        ),
        "average of a volume": gradient_case(lambda x: F.avg_pool3d(x, 3, 2, 1, True), VOLUME),
        "average of a dynamic window": any_size(lambda x: F.avg_pool2d(x, (2, x.shape[3] // 2), 1)),
        "average in bfloat16": in_bfloat16(lambda x: F.avg_pool2d(x, 5, 1, 2)),
        "adaptive": any_size(lambda x: F.adaptive_avg_pool2d(x, (7, 9))),
        "adaptive, even": gradient_case(lambda x: F.adaptive_avg_pool3d(x, (1, 3, 3)), VOLUME),
        "global, channels last": gradient_case(
            lambda x: F.adaptive_avg_pool2d(x, 1), channels_last(IMAGE)
        ),
        "global, a volume with channels last": gradient_case(
            lambda x: F.adaptive_avg_pool3d(x, 1), channels_last(VOLUME)
        ),
        "maximum with ties": gradient_case(lambda x: F.max_pool2d(x, 3, 2, 1), TIES),
        "maximum, dilated": gradient_case(lambda x: F.max_pool2d(x, 2, 1, 1, 2, True), TIES),
        "maximum of wide windows": gradient_case(lambda x: F.max_pool2d(x, 5, 1, 2), TIES),
        "maximum, any size": any_size(lambda x: F.max_pool2d(x, 3, 2, 1)),
        "maximum of a volume": gradient_case(lambda x: F.max_pool3d(x, 2), channels_last(VOLUME)),
        "adaptive maximum": gradient_case(lambda x: F.adaptive_max_pool2d(x, (4, 30)), TIES),
        "fractional": gradient_case(fractional, IMAGE),
        "unpooling": gradient_case(unpooled, IMAGE),
    }
)

test_pads_and_patches = checked(
    {
        "reflection": any_size(lambda x: F.pad(x, (4, 1, 3, -1), "reflect")),
        "replication": any_size(lambda x: F.pad(x, (30, 1, -2, 2), "replicate")),
        "a margin that is cropped": gradient_case(
            lambda x: F.pad(x, (9, -25), "reflect"), IMAGE[0]
        ),
        "a volume": gradient_case(lambda x: F.pad(x, (1, 2, 3, 4, 0, 2), "reflect"), VOLUME),
        "circular": any_size(lambda x: F.pad(x, (2, 3, -1, 1), "circular")),
        "unfold": any_size(lambda x: F.unfold(x, 3, 1, 1, 2)),
        "fold": gradient_case(lambda x: F.fold(x, (4, 8), 2), randn(2, 12, 21)),
        "windows_of_nothing": gradient_case(
            lambda x: [x.unfold(3, 0, 2), x.sum().unfold(0, 1, 1)], IMAGE
        ),
        "Tensor.unfold": gradient_case(lambda x: x.unfold(2, 4, 3).unfold(3, 11, 1), IMAGE),
    }
)


@pytest.mark.parametrize("antialias", [False, True])
def test_a_scale_that_keeps_the_size_gives_the_true_gradient(antialias):
    resize = resized(scale_factor=(1.05, 1.02), mode="bicubic", antialias=antialias)
    x, seed = IMAGE.double(), randn(*IMAGE.shape, dtype=torch.float64)
    product = vector_jacobian_product(resize)
    [gradient] = torchloom.compile(product, (x, [seed]))(x, [seed])
    assert_same(gradient, corrected(product)(x, [seed])[0])
    torch.testing.assert_close((gradient * x).sum(), (resize(x) * seed).sum())


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_nan_reaches_the_pixels_that_it_reaches_in_eager(mode):
    seed = randn(2, 3, 17, 19)
    seed[0, 0, 0, 0] = seed[0, 1, 8, 9] = seed[1, 2, -1, -1] = torch.nan
    case(vector_jacobian_product(resized(17, 19, mode=mode)), IMAGE, [seed]).check()


def test_a_gradient_of_another_shape_is_refused(tmp_path):
    def backward(gradient, x):
        return ATEN.avg_pool2d_backward(gradient, x, [2, 2], [2, 2], [0, 0], False, True, None)

    text = torchloom.lower(backward, (randn(2, 3, 5, 10), IMAGE), to="torch")
    (path := tmp_path / "pool.mlir").write_text(text.replace("[2,3,5,10]", "[2,3,5,11]"))
    with pytest.raises(torchloom.CompileError, match=r"grad_output must have shape \[2, 3, 5, 10"):
        torchloom.compile(path)
