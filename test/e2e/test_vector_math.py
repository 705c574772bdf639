import numpy as np
import pytest
import torch

import torchloom

# Every 4099th float32, so some of each exponent and sign, and the values at which cases change.
SPREAD = np.arange(0, 2**32, 4099, dtype=np.uint32).view(np.float32)
EDGES = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.72283, 88.72284, -103.97, -103.98, 1e-45]
X = torch.from_numpy(np.concatenate([SPREAD, np.array(EDGES, np.float32)]))


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "erf", "log", "log1p"])
def test_within_three_units_in_the_last_place(name):
    function = getattr(torch, name)
    actual, exact = torchloom.compile(lambda x: function(x), (X,))(X), function(X.double())
    finite = exact.float().isfinite()
    torch.testing.assert_close(actual[~finite], exact.float()[~finite], equal_nan=True)
    unit = np.spacing(exact[finite].float().abs().clamp(max=3e38).numpy())
    assert ((actual - exact)[finite].abs().numpy() / unit).max() <= 3


def units_off(actual, exact, beside):
    """The largest error, in units in the last place of `beside`."""
    assert torch.equal(actual.isnan(), exact.isnan())
    finite = exact.float().isfinite()
    unit = np.spacing(beside[finite].float().abs().clamp(max=3e38).numpy())
    return ((actual - exact)[finite].abs().numpy() / unit).max()


def test_softmax_keeps_its_digits_down_to_the_least_subnormal():
    pairs = torch.stack([-X.abs(), torch.zeros_like(X)])
    actual = torchloom.compile(lambda x: x.softmax(0), (pairs,))(pairs)[0]
    exact = pairs.double().softmax(0)[0]
    assert units_off(actual, exact, exact) <= 4
    assert not actual[pairs[0] < -104].any()


def test_sigmoid_keeps_its_digits_while_they_are_normal():
    x = X[~(X < -87)]
    actual, exact = torchloom.compile(lambda x: x.sigmoid(), (x,))(x), x.double().sigmoid()
    assert units_off(actual, exact, exact) <= 4


def test_gelu_is_within_three_units_of_its_input():
    x = X[X.abs() < 1e38]
    gelu = torch.nn.GELU()
    assert units_off(torchloom.compile(gelu, (x,))(x), gelu(x.double()), x) <= 3


def test_pow_is_within_one_unit_in_the_last_place():
    special = torch.tensor([*EDGES, 0.5, -0.5, 2, -2, 3, -3, 0.7, 2.0**24, -(2.0**24) + 1])
    x = torch.cat([X[::37], special])[:, None]
    actual = torchloom.compile(lambda x, y: x**y, (x, special))(x, special)
    exact = x.double() ** special.double()
    finite = exact.float().isfinite()
    torch.testing.assert_close(actual[~finite], exact.float()[~finite], equal_nan=True)
    unit = np.spacing(exact[finite].float().abs().clamp(max=3e38).numpy())
    assert ((actual - exact)[finite].abs().numpy() / unit).max() <= 1
    assert torch.equal(actual[finite].signbit(), exact[finite].signbit())


@pytest.mark.parametrize("divisor", [1, 2, 1024, 0.5, 6])
def test_remainders_are_exact(divisor):
    actual = torchloom.compile(lambda x: x.fmod(divisor), (X,))(X)
    with np.errstate(invalid="ignore"):
        exact = torch.from_numpy(np.fmod(X.numpy(), np.float32(divisor)))
    torch.testing.assert_close(actual, exact, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual[X.isfinite()].signbit(), exact[X.isfinite()].signbit())
