"""Random convolutions. The interpreter checks every access that the schedules make."""

import os
import random

import pytest
import torch.nn.functional as F
from harness import Case, channels_last, randn, with_holes

PROGRAMS = 8 * int(os.environ.get("TORCHLOOM_EXAMPLES", 1))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_convolution(seed):
    rng = random.Random(seed)
    if seed % 2:  # large enough for Winograd's method
        groups, channels, filters = 1, rng.randint(24, 70), rng.randint(24, 70)
        kernel, options = (3, 3), {"padding": rng.choice([0, 1, (2, 1)])}
    else:
        groups, channels, filters = rng.choice([1, 3, 9]), rng.choice([2, 9]), rng.choice([1, 17])
        if seed % 4:  # depthwise
            groups, channels, filters = rng.randint(2, 40), 1, rng.choice([1, 1, 2])
        kernel = (rng.randint(1, 4), rng.randint(1, 4))
        options = {
            name: (rng.randint(1, 3), rng.randint(1, 3))
            for name in ("stride", "padding", "dilation")
        }
    x = randn(rng.randint(1, 2), groups * channels, rng.randint(10, 34), rng.randint(10, 34))
    weight, crop = randn(groups * filters, channels, *kernel), rng.randint(0, 1)

    def model(x):
        return F.conv2d(x, weight, groups=groups, **options)[..., crop:, :].relu()

    Case(
        model,
        (rng.choice([x, channels_last(x)]),),
        backends=("native", "interpreter"),
        layout=False,
    ).check()


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_transposed_convolution(seed):
    rng = random.Random(seed)
    groups, (stride, dilation) = rng.choice([1, 2]), [rng.choices(range(1, 5), k=2) for _ in "sd"]
    options = {
        "padding": rng.choices(range(3), k=2),
        "output_padding": [rng.randrange(max(pair)) for pair in zip(stride, dilation)],
    }
    x = with_holes(randn(1, 2 * groups, rng.randint(6, 9), rng.randint(6, 20)))
    weight = randn(2 * groups, rng.choice([1, 9]), rng.randint(1, 5), rng.randint(1, 5))

    def model(x):
        return F.conv_transpose2d(
            x, weight, stride=stride, dilation=dilation, groups=groups, **options
        )

    Case(model, (x,), layout=False).check()
