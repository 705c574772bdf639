"""`torch.jit.trace` records sizes as tensors without dimensions, and arithmetic on those."""

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, randn

import torchloom

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated"),
]
X = randn(2, 4, 5, 7)


class Applies(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, *x.shape)


class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        self.count.add_(1)
        return x + 1


def windows(x, n, c, h, w):
    padded = F.pad(x, (0, (4 - w % 4) % 4, 0, -h % 4))
    return padded.view(n, c, padded.shape[2] // 4, 4, -1, 4)


def accumulates(x, n, c, h, w):
    scaled = x * w
    w += 3
    w //= 2
    return scaled[..., :w] + w


PROGRAMS = {
    "windows": windows,
    "accumulates": accumulates,
    "slices": lambda x, n, c, h, w: x[:, c // 2 :, -(h // 2) :, (w - 3) // 2 :: n].roll(-w % 3, 3),
    "views": lambda x, n, c, h, w: x.reshape(n * c, -(-h * w // 7), -1).repeat(1, w % 5, 1),
    "extremes": lambda x, n, c, h, w: x[..., : torch.min(h, w), : abs(h - w) ** 2],
    "resizes": lambda x, n, c, h, w: F.interpolate(x, ((h * 1.5).long(), (w / 2).ceil().long())),
    "pools": lambda x, n, c, h, w: F.avg_pool2d(x, (h // 2, w % 4)) + F.max_pool2d(x, (h, w)),
    "splits": lambda x, n, c, h, w: x.split([c - c // 3, c // 3], 1)[0].narrow(3, w % 3, h),
    "factories": lambda x, n, c, h, w: torch.arange(w % 4 + 4) + torch.full((h // 2, 1), -w % 3),
    "operands": lambda x, n, c, h, w: x * (c % 3 + 1) ** -0.5 / (h * w) - w // 2,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_size_arithmetic(name):
    traced = torch.jit.trace(Applies(PROGRAMS[name]), X, check_trace=False)
    assert_same(torchloom.compile(traced, X, backend="interpreter")(X), traced(X))


def test_a_traced_part_of_a_module():
    model = torch.nn.Sequential(torch.jit.trace(Applies(windows), X), torch.nn.ReLU())
    assert_same(torchloom.compile(model, X)(X), model(X))


def test_the_sizes_are_those_of_the_example_and_not_of_the_trace():
    traced, other = torch.jit.trace(Applies(windows), X), randn(1, 2, 10, 9)
    assert_same(torchloom.compile(traced, other)(other), traced(other))


@pytest.mark.parametrize(
    "convert", [lambda model: torch.jit.script(model), lambda model: torch.jit.trace(model, X)]
)
def test_a_counter_is_not_a_size(convert):
    model = convert(Counts())
    before = model.count.item()
    with pytest.raises(torchloom.CompileError, match="modifies its state"):
        torchloom.compile(model, X)
    assert model.count.item() == before


def test_a_size_that_torchscript_reads_cannot_be_dynamic():
    with pytest.raises(torchloom.CompileError, match=r"size\(\d\)"):
        torchloom.compile(torch.jit.trace(Applies(windows), X), X, dynamic_shapes=(ANY_SIZE,))
