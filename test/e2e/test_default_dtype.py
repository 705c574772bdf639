"""Programs under `torch.set_default_dtype`."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, case, integers

import torchloom

BYTES, LONGS = integers(3, 7, low=1), integers(3, 7, low=1, high=9, dtype=torch.int64, seed=1)
FUNCTIONS = "sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf sigmoid sin atan tanh"


@pytest.fixture(params=[torch.float64, torch.float16, torch.bfloat16], ids=str)
def default(request):
    torch.set_default_dtype(request.param)
    yield request.param
    torch.set_default_dtype(torch.float32)


def functions(x, n):
    results = [getattr(torch, name)(n) for name in FUNCTIONS.split()]
    return *results, x.atan2(n), x.copysign(-n), x.copysign(-1), n.logsumexp(1), n[0, 0].sqrt()


def arithmetic(x, n):
    quotients = x / 255, x / n, 0.3 / x, x / n[0, 0], n[0, 0] / x, x.div(n, rounding_mode=None)
    whole = x // 0.7, x % 0.7, 99.1 % n, x.fmod(0.7), x.div(0.7, rounding_mode="trunc")
    sums = x + 0.1, 0.1 - x, x.add(0.1, alpha=2), x * 0.1, (x > 99) * 0.1, n[0, 0] * 0.1
    return *quotients, *whole, *sums, n**0.3, 1.1**n, x.clamp(9.1, 99.1), x.clamp_min(99.1)


def choices(x, n):
    mask = x > 99
    chosen = torch.where(mask, 0.1, 0.2), torch.where(mask, 1, 0.2), torch.where(mask, 0.1, n)
    near = n + 2**24, n + 2048, n + 256
    compared = [[y == y0 + 3.0, y > y0 + 4.5] for y, y0 in zip(near, (2**24, 2048, 256))]
    return *chosen, torch.where(mask, n, 0.1), compared


def factories(x, n):
    filled = torch.zeros(3), torch.ones(3), torch.full((3,), 0.1), torch.empty(3).fill_(0.1)
    ranges = torch.arange(0.5, 3), torch.arange(3.0), torch.linspace(0, 0.7, 5)
    return *filled, *ranges, torch.eye(3), torch.tensor([0.1]), torch.scalar_tensor(0.1)


def unaffected(x, n):
    return x.float() / 255, x.to(torch.float32) * n, torch.ones(2, dtype=torch.float32), x // n


@pytest.mark.parametrize("function", [functions, arithmetic, choices, factories, unaffected])
def test_as_eager(function, default):
    case(function, BYTES, LONGS, backends=("interpreter",)).check()


def test_sizes_as_floats(default):
    def function(x):
        return F.avg_pool2d(x / x.shape[2], 2), x * (x.shape[2] / 7), torch.arange(x.shape[2] / 2)

    dynamic, also = ({2: torch.export.Dim.DYNAMIC},), [(integers(1, 2, 9, 4),)]
    case(function, integers(1, 2, 6, 4), dynamic=dynamic, also=also).check()


@pytest.mark.parametrize("default", [torch.float64], indirect=True)
def test_complex_intermediates(default):
    def function(n):
        return torch.view_as_real(torch.fft.rfft(n)), (n * 0.1j + 0.3).abs()

    case(function, LONGS, backends=("interpreter",)).check()


def test_an_exported_program_keeps_the_default_that_it_had(default):
    class Scale(torch.nn.Module):
        def forward(self, x):
            return x / 255 + torch.ones(7)

    exported, expected = torch.export.export(Scale(), (BYTES,)), Scale()(BYTES)
    torch.set_default_dtype(torch.float32)
    assert_same(torchloom.compile(exported)(BYTES), expected)
