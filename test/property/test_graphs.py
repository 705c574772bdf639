"""Random graphs with shared values and several outputs, where rewrites tend to lose one."""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, Case, channels_last, randn

GRAPHS = 12 * int(os.environ.get("TORCHLOOM_EXAMPLES", 1))


def constant(*shape):
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


def like(x, y):
    """`y` with the sizes of `x`."""
    return F.interpolate(y, x.shape[2:], mode="bilinear")


def convolve(x, kernel, stride, groups=1):
    weight = constant(x.shape[1] if groups > 1 else 5, x.shape[1] // groups, kernel, kernel)
    return F.conv2d(x, weight / (2 * kernel), None, stride, kernel // 2, groups=groups)


def normalize(x):
    return F.batch_norm(x, constant(x.shape[1]), constant(x.shape[1]).abs() + 1)


OPS = [
    lambda x, y: x + like(x, y).mean(1, keepdim=True),
    lambda x, y: x * x.sigmoid(),
    lambda x, y: x - x.amax((2, 3), keepdim=True),
    lambda x, y: x.relu(),
    lambda x, y: x.reshape(x.shape) * 1,
    lambda x, y: x.softmax(1),
    lambda x, y: x.mT,
    lambda x, y: x.flip(3).roll(1, 1),
    lambda x, y: F.pad(x, (2, 1, 1, 1))[:, :, 1:, :-1],
    lambda x, y: torch.cat([x, like(x, y)], 1),
    lambda x, y: torch.cat([x, x], 2),
    lambda x, y: torch.cat([x, -x], 1).chunk(2, 1)[1],
    lambda x, y: F.interpolate(x, scale_factor=2),
    lambda x, y: F.interpolate(x, (7, 10), mode="bicubic", antialias=True),
    lambda x, y: F.avg_pool2d(x, 3, 2, 1),
    lambda x, y: F.max_pool2d(x, 3, 1, 1),
    lambda x, y: F.adaptive_avg_pool2d(x, (3, 5)),
    lambda x, y: convolve(x, 3, 1),
    lambda x, y: normalize(convolve(x, 1, 2)),
    lambda x, y: convolve(x, 3, 1, groups=x.shape[1]),
    lambda x, y: F.group_norm(F.pad(x, (1, 1)), 1),
]


def random_graph(rng):
    steps = [
        (rng.choice(OPS), rng.randrange(max(n - 3, 0), n), rng.randrange(n)) for n in range(2, 12)
    ]
    outputs = [len(steps) + 1, *(rng.randrange(len(steps) + 2) for _ in range(4))]

    def graph(*inputs):
        values = list(inputs)
        for op, first, second in steps:
            values.append(op(values[first], values[second]))
        a, b, c, d, e = (values[n] for n in outputs)
        return a, [b, None, {"c": c, "again": a}], (d, e)

    return graph


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_graph(seed):
    rng = random.Random(seed)
    arrange = rng.choice([channels_last, torch.clone])

    def inputs():
        return tuple(arrange(randn(2, c, rng.randint(5, 12), rng.randint(5, 20))) for c in (3, 4))

    dynamic = {"dynamic": (ANY_SIZE, ANY_SIZE), "also": [inputs()]} if seed % 6 == 5 else {}
    Case(random_graph(rng), inputs(), tolerance=1e-4, **dynamic).check()
