"""The rewrites for work on images: channels together, tables, two passes, margins and runs."""

import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as T
from harness import ANY_SIZE, case, channels_last, checked, integers, randn, with_holes

import torchloom

PHOTO, FLOATS = channels_last(integers(1, 3, 45, 70)), randn(1, 3, 45, 70)
BINOMIAL = torch.tensor([1.0, 4, 6, 4, 1]) / 16
# Its taps are fractions of powers of two, so the sums of bytes are exact, and many are ties.
BLUR = torch.outer(BINOMIAL, BINOMIAL)
SCALED_BLURS = BLUR * randn(3, 1, 1, 1)
SIZES = [(integers(1, 3, *size),) for size in [(5, 5), (6, 13), (9, 37), (7, 150)]]


def filtered(weights, **options):
    return lambda x: F.conv2d(x, weights.expand(3, 1, -1, -1), groups=3, **options)


def erased(x):
    x = x.clone()
    x[..., 2:4, 1:4] = 7
    return x


def for_any_size(function):
    return case(function, PHOTO.contiguous(), dynamic=(ANY_SIZE,), also=SIZES)


def plans(example):
    return torchloom.lower(example.function, example.inputs, to="plans")


CHANNELS = {
    "hue": case(lambda x: T.adjust_hue(x, 0.1), PHOTO),
    "hue_of_floats": case(lambda x: T.adjust_hue(x, -0.3), FLOATS.sigmoid()),
    "saturation": case(lambda x: T.adjust_saturation(x, 1.3), PHOTO),
    "chosen_channel": case(lambda x: x - x.gather(1, x.argmax(1, True)), with_holes(FLOATS)),
    "stacked": case(lambda x: torch.stack([x[:, 0] + 1, x[:, 1] * x[:, 0]], -1), FLOATS),
    "warp": case(
        lambda x: T.affine(x, 10, [2, 5], 1.1, [5, 0], 2), FLOATS.sigmoid(), tolerance=1e-4
    ),
}
TABLES = {
    "gamma": case(lambda x: T.adjust_gamma(x, 0.7), PHOTO),
    "signed": case(lambda x: (x / 50).tanh().exp(), PHOTO.to(torch.int8)),
    "factor_at_run_time": case(lambda x, g: (x / 255) ** g, PHOTO, torch.tensor(2.2)),
    "used_on_the_way": case(lambda x: ((y := (x / 9).sin()).cos(), y), PHOTO),
}
TWO_PASSES = {
    "constant": case(filtered(BLUR, padding=2), with_holes(FLOATS)),
    "wide_padding": case(filtered(BLUR, padding=(7, 30)), channels_last(FLOATS)),
    "wide_padding_any_size": case(filtered(BLUR, padding=19), FLOATS, dynamic=(ANY_SIZE,)),
    "strided": case(filtered(BLUR, stride=2, dilation=(1, 2)), channels_last(FLOATS)),
    "multiplied": case(lambda x, k: filtered(k[:, None] * k)(x), FLOATS, randn(7)),
    "gaussian": case(lambda x: T.gaussian_blur(x, [7, 9], [1.5, 2.0]), channels_last(FLOATS)),
    "ties_of_bytes": case(lambda x: filtered(BLUR, padding=1)(x.float()).round().byte(), PHOTO),
}
ONE_PASS = {
    "rank_two": case(filtered(BLUR + torch.eye(5) / 1000), FLOATS),
    "other_channels": case(lambda x: F.conv2d(x, SCALED_BLURS, groups=3), FLOATS),
    "truncated": case(lambda x: filtered(BLUR)(x.float()).byte(), PHOTO),
}
MARGINS = {
    "constant": for_any_size(lambda x: F.pad(x, (3, 9, 1, 2), value=5)),
    "reflect": for_any_size(lambda x: F.pad(x, (4, 2, 1, 2), "reflect")),
    "replicate": case(lambda x: F.pad(x, (0, 11, 1, 2), "replicate"), channels_last(FLOATS)),
    "erased": case(erased, PHOTO),
}
GRID = randn(1, 9, 20, 2)
RUNS = {
    f"{name}_{padding}": case(
        lambda x, grid, padding=padding: F.grid_sample(x.float(), grid, "bilinear", padding, False),
        x,
        GRID,
    )
    for name, x in {
        "pixels": PHOTO,
        "planes": with_holes(FLOATS),
        "one_column": FLOATS[..., :1].clone(),
        "two_by_two": channels_last(PHOTO[..., :2, :2]),
    }.items()
    for padding in ("zeros", "border")
}

test_channels = checked(CHANNELS)
test_tables = checked(TABLES)
test_two_passes = checked(TWO_PASSES)
test_one_pass = checked(ONE_PASS)
test_margins = checked(MARGINS)
test_runs = checked(RUNS)


@pytest.mark.parametrize("name", CHANNELS)
def test_channels_are_computed_together(name):
    text = plans(CHANNELS[name])
    assert text.count("#loom.plan") == 1
    assert "unrolled = [" in text


@pytest.mark.parametrize("name", TABLES)
def test_a_costly_function_of_a_byte_is_a_table(name):
    assert "tensor<256x" in plans(TABLES[name])


def test_a_cheap_one_is_not():
    assert "tensor<256x" not in plans(case(lambda x: (x / 255 - 0.5) * 2, PHOTO))


@pytest.mark.parametrize("name", TWO_PASSES | ONE_PASS)
def test_only_rank_one_is_split(name):
    assert ("loom.convolution" in plans((TWO_PASSES | ONE_PASS)[name])) == (name in ONE_PASS)


@pytest.mark.parametrize(
    ("name", "margins"),
    [("constant", [3, 9]), ("replicate", [0, 12]), ("erased", [4, 0])],
)
def test_the_margins(name, margins):
    assert f"margins = {margins}" in plans(MARGINS[name])


def test_a_pixels_taps_are_gathered_in_runs():
    example = RUNS["pixels_zeros"]
    text = torchloom.lower(example.function, example.inputs, to="loops")
    assert "loom.gather_runs" in text
    assert "vector.gather" not in text
