"""Autograd within a trace: ops stay whole, and sizes stay dynamic."""

from functools import partial

import gradient_cases
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, channels_last, checked, randn

DYNAMIC = torch.export.Dim.DYNAMIC
GRID = randn(2, 4, 5, 2)
SAMPLES = randn(2, 3, 2).sigmoid()


gradient_case = partial(gradient_cases.gradient_case, backends=("linalg",))


def any_size(function):
    others = [(randn(2, 3, 7, 18),), (randn(2, 3, 16, 9),)]
    return gradient_case(function, randn(2, 3, 10, 13), dynamic=(ANY_SIZE,), also=others)


def any_length(function):
    others = [(randn(2, 3, 18),), (randn(2, 3, 9),)]
    return gradient_case(function, randn(2, 3, 13), dynamic=({2: DYNAMIC},), also=others)


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].clamp(max=2)


def written_through_a_view(x):
    y = x * 2
    y[:, 1:].mul_(x[:, :1])
    return y


def half(x):
    return [n // 2 for n in x.shape[2:]]


CASES = {
    "saved result": any_size(lambda x: x.exp() * x),
    "detach": gradient_case(lambda x: x * x.detach(), randn(5)),
    "two inputs": gradient_case(lambda x, y: (x * y, x.argmax(), y), randn(4, 5), randn(5)),
    "custom function": any_size(Straight.apply),
    "write through a view": any_size(written_through_a_view),
    "resize": any_size(lambda x: F.interpolate(x, (8, 21), mode="bilinear")),
    "resize by a factor": any_size(lambda x: F.interpolate(x, scale_factor=1.7, mode="bicubic")),
    "antialiased resize": any_size(
        lambda x: F.interpolate(x, half(x), mode="bilinear", antialias=True)
    ),
    "resize by a dynamic factor": gradient_case(
        lambda x, factor: F.interpolate(x * factor, scale_factor=factor, mode="bilinear"),
        *(randn(2, 3, 10, 13), 1.7),
        dynamic=(ANY_SIZE, DYNAMIC),
        also=[(randn(2, 3, 7, 18), 0.6)],
        backends=("interpreter",),
    ),
    "fractional pool": any_size(
        lambda x: F.fractional_max_pool2d(x, 2, half(x), _random_samples=SAMPLES)
    ),
    "empty batch": gradient_case(
        lambda x: F.max_pool2d(F.batch_norm(x, *[torch.ones(2)] * 2).relu(), 2) * x[..., :2, :2],
        randn(3, 2, 4, 5),
        dynamic=({0: DYNAMIC},),
        also=[(randn(0, 2, 4, 5),), (randn(1, 2, 4, 5),)],
    ),
    "sizes of 1": gradient_case(
        lambda x, y: (x * y).softmax(0) @ y[:, None].expand(-1, 2),
        *(randn(3, 4), randn(4)),
        dynamic=({0: DYNAMIC, 1: DYNAMIC}, {0: DYNAMIC}),
        also=[(randn(2, 1), randn(1)), (randn(1, 5), randn(5))],
    ),
    "channels last": gradient_case(
        lambda x: F.interpolate(x, scale_factor=2), channels_last(randn(2, 3, 4, 5))
    ),
    "max pool": any_size(lambda x: F.max_pool2d(x, 3, 2, 1)),
    "twin of a max pool": any_size(lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True)),
    "twin of an average pool": any_size(lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True)),
    "twin of an adaptive max pool": any_size(lambda x: F.adaptive_max_pool2d(x, half(x))),
    "adaptive average pool": any_size(lambda x: F.adaptive_avg_pool2d(x, half(x))),
    "max pool of rows": any_length(lambda x: F.max_pool1d(x, 3, 2, 1)),
    "average pool of rows": any_length(lambda x: F.avg_pool1d(x, 3, 2, ceil_mode=True)),
    "adaptive pool of rows": any_length(lambda x: F.adaptive_avg_pool1d(x, half(x))),
    "adaptive max pool of rows": any_length(lambda x: F.adaptive_max_pool1d(x, half(x))),
    "pad": any_size(lambda x: F.pad(x, (1, 2, 3, 0), mode="reflect")),
    "warp by a constant grid": any_size(lambda x: F.grid_sample(x, GRID, align_corners=False)),
    "mean": any_size(lambda x: (x * x).mean((2, 3))),
    "reshape": any_size(lambda x: x.transpose(2, 3).flatten(2).sin()),
}

test_gradients = checked(CASES)
