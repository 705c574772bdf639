"""Code for the first x86-64 processors: narrow vectors, no FMA, and no float16 instructions."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, integers, randn, with_holes

from torchloom.base.target import host
from torchloom.compiler import build_program
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.frontend.sources import import_model

pytestmark = pytest.mark.skipif(not host().is_x86, reason="runs x86-64 code")
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def check(function, x, exact):
    module, calling = import_model(function, (x,), None)
    set_target(module, "x86-64")
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_LOOPS)
    assert_same(build_program(module, calling, "native")(x), function(x), exact)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@HALVES
def test_every_half_widens_exactly(dtype):
    check(lambda x: (x.float(), x.double()), every_value(dtype), exact=True)


@HALVES
@pytest.mark.parametrize("source", [torch.float32, torch.float64], ids=str)
def test_narrowing_rounds_to_nearest_even(source, dtype):
    values = every_value(dtype).to(source)
    ties = values[1:] / 2 + values[:-1] / 2
    extremes = torch.tensor([65519.9, 65520, 1e30, 3.4e38, 1e-30, 1e-45], dtype=source)
    x = torch.cat([values, ties, ties * (1 + 2**-20), ties * (1 - 2**-20), extremes, -extremes])
    # From 2.16 on, eager rounds a float64 once. Before that it went through float32, as we do.
    check(lambda x: x.to(dtype), x[x.float().to(dtype) == x.to(dtype)], exact=True)
    check(lambda x: x.to(dtype), x[x.isnan()], exact=True)


@pytest.mark.parametrize(
    "x",
    [randn(1, 3, 37, 45), randn(1, 3, 37, 45).half(), channels_last(integers(1, 3, 37, 45))],
    ids=["float32", "float16", "uint8"],
)
def test_resize(x):
    antialias = x.dtype is not torch.float16
    check(
        lambda x: F.interpolate(x, (20, 61), mode="bilinear", antialias=antialias), x, exact=False
    )


def test_pools_and_rounding():
    def function(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 1, 1), x.round()

    check(function, with_holes(randn(2, 3, 19, 21)), exact=False)
