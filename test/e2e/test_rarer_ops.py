"""Fractional pools, and a few ops that have no family of their own."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, randn, with_holes

import torchloom

ANY = torch.export.Dim.DYNAMIC
ODD = torch.tensor([0, -0.0, 3, 1e-30, -2e38, math.inf, -math.inf, math.nan])


def uniform(*shape, dtype=torch.float32):
    return randn(*shape).abs().frac().to(dtype)


def fractional(*args, function=F.fractional_max_pool2d, **kwargs):
    return lambda x, samples: function(x, *args, **kwargs, _random_samples=samples)


test_fractional_pools = checked(
    {
        "ties, NaN and indices": case(
            fractional((2, 3), (5, 9), return_indices=True),
            channels_last(with_holes(randn(2, 3, 9, 21).round())),
            uniform(3, 3, 2),
            exact=True,
        ),
        "a volume in 16 bits": case(
            fractional(2, (1, 4, 17), function=F.fractional_max_pool3d),
            randn(2, 4, 7, 45, dtype=torch.bfloat16),
            uniform(1, 2, 3, dtype=torch.bfloat16),
            exact=True,
        ),
        "a ratio of any size": case(
            fractional(2, output_ratio=(0.5, 0.7), return_indices=True),
            randn(1, 2, 9, 11),
            uniform(1, 2, 2),
            dynamic=(ANY_SIZE, None),
            also=[(randn(1, 2, *size), uniform(1, 2, 2)) for size in ((2, 2), (16, 30))],
            exact=True,
        ),
    }
)

test_others = checked(
    {
        "hypot": case(
            lambda x: [x.hypot(x[:, None]).log(), (x.double() * 1e200).hypot(x[:, None]).log()], ODD
        ),
        "round": case(
            lambda x: [
                x.round(decimals=2),
                (x * 999).round(decimals=-2),
                x.half().round(decimals=1),
            ],
            torch.cat([ODD, randn(50), torch.arange(20) / 200]),
            exact=True,
        ),
        "logcumsumexp": case(
            lambda x: x.logcumsumexp(1),
            with_holes(randn(3, 40) * 30).flip(1),
            dynamic=({1: ANY},),
            also=[(randn(3, 0),), (randn(3, 100),)],
        ),
        "addbmm": case(
            lambda x, a, b: x.addbmm(a, b, beta=0.5, alpha=2),
            randn(6),
            randn(3, 4, 5),
            randn(3, 5, 6),
            dynamic=(None, {0: ANY}, {0: ANY}),
            also=[(randn(6), randn(0, 4, 5), randn(0, 5, 6))],
        ),
        "indices of triangles": case(
            lambda x: [
                torch.tril_indices(*x.shape, -1),
                torch.triu_indices(*x.shape, offset=2, dtype=torch.int32),
                torch.tril_indices(3, 2, 9),
            ],
            randn(4, 6),
            dynamic=({0: ANY, 1: ANY},),
            also=[(randn(*size),) for size in ((0, 3), (1, 1), (7, 2), (2, 0))],
        ),
    }
)


def test_samples_that_lead_outside_are_refused():
    x, samples = randn(1, 1, 9, 9), uniform(1, 1, 2)
    program = torchloom.compile(fractional(2, 4), (x, samples))
    with pytest.raises(torchloom.InputError, match="outside the input"):
        program(x, samples * math.nan)


def test_a_pool_without_samples_is_refused():
    with pytest.raises(torchloom.CompileError, match="unless it gets _random_samples"):
        torchloom.compile(torch.nn.FractionalMaxPool2d(2, 4).eval(), (randn(1, 1, 9, 9),))
