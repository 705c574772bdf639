"""Medians, `kthvalue` and quantiles, along axes that are short, long and dynamic."""

import math

import pytest
import torch
from harness import assert_same, case, checked, integers, randn

import torchloom

ANY = torch.export.Dim.DYNAMIC
SHARES = torch.tensor([0, 0.1, 0.25, 0.7, 1])


def with_ties(*shape, dtype=torch.float32):
    values = torch.cat([torch.tensor([math.inf, -math.inf, 0.0, -0.0]), randn(12)])
    return values[integers(*shape, high=len(values), dtype=torch.int64)].to(dtype)


def with_nans(x):
    x = x.clone()
    x[0, 1::3] = math.nan
    return x


def medians(x):
    return *x.median(1), *x.nanmedian(1, keepdim=True)


def kth(k, x, **options):
    """Of equal elements, eager may give any."""

    def stable(x):
        return tuple(y[:, k - 1] for y in x.sort(stable=True, dim=1))

    return case(lambda x: tuple(x.kthvalue(k, 1)), x, reference=stable, exact=True, **options)


def quantiles(x):
    return [x.quantile(SHARES, 1, interpolation=how) for how in ("lower", "higher", "nearest")]


test_ranks = checked(
    {
        "short": case(medians, with_nans(with_ties(3, 9, 11)), exact=True),
        "long": case(medians, with_nans(with_ties(2, 300)), exact=True),
        "dynamic": case(
            medians,
            with_nans(with_ties(3, 8, dtype=torch.float16)),
            dynamic=({0: ANY, 1: ANY},),
            also=[(with_ties(n, m, dtype=torch.float16),) for n, m in ((0, 3), (9, 1), (2, 70))],
            exact=True,
        ),
        "whole": case(
            lambda x: (x.median(), x.nanmedian()),
            randn(4, 5),
            dynamic=({0: ANY},),
            also=[(randn(0, 5),), (with_nans(randn(3, 5)),), (randn(2, 5) * math.nan,)],
            exact=True,
        ),
        "integers": case(
            lambda *xs: [x.median() for x in xs],
            integers(13, 21),
            integers(200, low=-128, high=128, dtype=torch.int8),
            integers(200, low=-(2**62), high=2**62, dtype=torch.int64),
            integers(0, dtype=torch.int32),
            torch.tensor(7),
        ),
        "kthvalue": kth(8, with_nans(with_ties(2, 10, 3))),
        "kthvalue of many": kth(150, with_nans(with_ties(2, 200, dtype=torch.float64))),
        "quantiles that pick": case(quantiles, with_nans(randn(3, 11)), exact=True),
        "quantiles that mix": case(
            lambda x: (x.nanquantile(0.3), x.quantile(0.45, 0, True, interpolation="midpoint")),
            with_nans(randn(3, 7)),
            dynamic=({1: ANY},),
            also=[(randn(3, 1),), (randn(3, 50),), (randn(3, 2) * math.nan,)],
        ),
        "many quantiles": case(lambda x, q: x.quantile(q, 0), randn(150, 2), randn(20).sigmoid()),
    }
)


@pytest.mark.parametrize(
    ("function", "other", "message"),
    [
        (lambda x: x.median(0), randn(0), "dimension 0 is empty"),
        (lambda x: x.kthvalue(3), randn(2), "at least 3"),
        (lambda x: x.quantile(0.5), randn(0), "empty"),
        (lambda x: SHARES.quantile(x), torch.tensor([0.5, -0.01]), "q must be from 0 to 1"),
    ],
)
def test_a_call_that_eager_rejects_is_refused(function, other, message):
    program = torchloom.compile(function, (SHARES.clone(),), dynamic_shapes=({0: ANY},))
    with pytest.raises(torchloom.InputError, match=message):
        program(other)


def test_autocast_widens_a_quantile():
    def model(x):
        with torch.autocast("cpu"):
            return x.bfloat16().quantile(0.3, 1)

    x = randn(3, 9)
    assert_same(torchloom.compile(model, (x,), backend="interpreter")(x), model(x))
