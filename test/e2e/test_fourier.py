import math

import pytest
import torch
from harness import ANY_SIZE, case, checked, randn
from torch import fft, nn

import torchloom

X = randn(2, 3, 6, 7)
parts = torch.view_as_real


def global_filter(x, weight):
    """GFNet."""
    spectrum = fft.rfft2(x, dim=(1, 2), norm="ortho") * torch.view_as_complex(weight)
    return fft.irfft2(spectrum, s=x.shape[1:3], dim=(1, 2), norm="ortho")


def fourier_unit(x, weight):
    """LaMa."""
    spectrum = fft.rfftn(x, dim=(-2, -1), norm="ortho")
    stacked = torch.stack((spectrum.real, spectrum.imag), 2).flatten(1, 2)
    mixed = torch.conv2d(stacked, weight).relu().unflatten(1, (-1, 2))
    spectrum = torch.complex(mixed[:, :, 0], mixed[:, :, 1])
    return fft.irfftn(spectrum, s=x.shape[-2:], dim=(-2, -1), norm="ortho")


def damped_centre(x):
    """FreeU."""
    spectrum = fft.fftshift(fft.fftn(x, dim=(-2, -1)), dim=(-2, -1))
    mask = torch.ones(x.shape)
    mask[..., 2:4, 2:4] = 0.2
    return fft.ifftn(fft.ifftshift(spectrum * mask, dim=(-2, -1)), dim=(-2, -1)).real


class LowModes(nn.Module):
    """A Fourier neural operator's layer, whose weight is complex."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.view_as_complex(randn(3, 3, 2, 2, 2)))

    def forward(self, x):
        kept = torch.zeros(2, 3, 6, 4, dtype=torch.complex64)
        kept[..., :2, :2] = torch.einsum("bixy,ioxy->boxy", fft.rfft2(x)[..., :2, :2], self.weight)
        return fft.irfft2(kept, s=(6, 7))


def arithmetic(x):
    a, b = torch.complex(x[0], x[1, 0]), torch.polar(x[1].abs() + 1, x[0])
    sums = torch.add(a, b, alpha=2j), 1 - a, a - x[0], (a + 0.5j).mean(0), -a
    products = a * b.conj(), a / b, a / 3, a.exp(), a @ b.transpose(1, 2), a[0].mm(b[0].t())
    moved = torch.cat([a, x[0]]).chunk(2)[1], torch.where(x[0] > 0, a, b), a.to(torch.complex128)
    return a.abs(), a.angle(), a.conj().imag, *map(parts, (*sums, *products, *moved))


def in_one_dimension(x):
    forward = fft.fft(x, n=9, norm="forward"), fft.rfft(x, n=4, dim=2), fft.ihfft(x), fft.ifft(x)
    return *(parts(z.resolve_conj()) for z in forward), fft.irfft(x), fft.hfft(x, n=9)


def there_and_back(x):
    return parts(spectrum := fft.rfft(x)), fft.irfft(spectrum * spectrum, n=x.shape[-1])


def natively(function, *inputs, backends=("native",), **options):
    return case(function, *inputs, backends=backends, **options)


EXTREMES = torch.tensor([0, 3e30, 1e-30, math.inf, math.nan])

FOURIER = {
    "global filter": natively(
        global_filter, X, randn(3, 4, 7, 2), backends=("native", "interpreter", "linalg")
    ),
    "fourier unit": natively(
        fourier_unit,
        *(X, randn(6, 6, 1, 1)),
        dynamic=(ANY_SIZE, None),
        also=[(randn(2, 3, 9, 12), randn(6, 6, 1, 1))],
    ),
    "damped centre": natively(damped_centre, X),
    "low modes": natively(LowModes(), X),
    "arithmetic": natively(arithmetic, X),
    "magnitudes": natively(lambda x: torch.complex(x, x[:, None]).abs().log(), EXTREMES),
    "one dimension": natively(in_one_dimension, X.double()),
    "factored": natively(there_and_back, randn(2, 3 * 131)),
    "long": natively(there_and_back, randn(2**16)),
}

test_fourier = checked(FOURIER)


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (fft.rfft, X, "a result is torch.complex64, but .* use torch.view_as_real"),
        (lambda z: z.abs(), fft.rfft(X), "z is torch.complex64, but .* use torch.view_as_real"),
        (lambda x: fft.rfft(x).tanh().real, X, r"test_fourier.py:\d+.*tanh is not supported on"),
    ],
)
def test_what_stays_complex_is_refused(function, x, message):
    with pytest.raises(torchloom.CompileError, match=message):
        torchloom.compile(function, (x,))
