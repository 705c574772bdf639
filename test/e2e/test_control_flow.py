"""`torch.cond` and `torch.while_loop`, against eager."""

import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, integers, randn

DYNAMIC = torch.export.Dim.DYNAMIC
BRIGHT, DARK = randn(1, 3, 8, 10).abs(), -randn(1, 3, 8, 10).abs()
TURN = randn(3, 3)
LARGER = randn(1, 3, 13, 21).abs()


def plainly(function):
    """Eager without Dynamo, which takes seconds for each function and refuses aliases."""

    def cond(test, then, otherwise, operands=()):
        return (then if test else otherwise)(*operands)

    def while_loop(test, body, carried):
        while test(*carried):
            carried = body(*carried)
        return carried

    def reference(*arguments):
        saved, torch.cond, torch.while_loop = (torch.cond, torch.while_loop), cond, while_loop
        try:
            return function(*arguments)
        finally:
            torch.cond, torch.while_loop = saved

    return reference


def flow(function, *inputs, **options):
    return case(function, *inputs, reference=plainly(function), **options)


def both_ways(function, **options):
    return flow(function, BRIGHT, also=[(DARK,)], **options)


def at_any_size(function, **options):
    others = [(DARK,), (LARGER,), (-LARGER,)]
    return flow(function, BRIGHT, dynamic=(ANY_SIZE,), also=others, **options)


def pooled(x):
    return torch.cond(x.sum() > 0, lambda x: F.avg_pool2d(x, 2), lambda x: F.max_pool2d(x, 2), (x,))


def of_two_sizes(x):
    y = torch.cond(x.sum() > 0, lambda x: F.avg_pool2d(x, 2), lambda x: x[..., 1:, :3] * 2, (x,))
    return y, torch.cat([y, y + 1], -1).amax(1)


def nested(x):
    def bright(x):
        return torch.cond(x.shape[-1] * x.mean() > 9, lambda: x.flip(-1), lambda: x * 2)

    return torch.cond(x.sum() > 0, bright, lambda x: x.exp(), (x,)) + 1


def selected(x):
    kept = x[x > 1]
    return torch.cond(kept.shape[0] > 0, lambda: kept.max() * 2, lambda: x.new_zeros(())), kept


def written(x):
    def zeroed(x):
        y = x.clone()
        y[..., 0] = 0
        return y.relu_()

    return torch.cond(x.sum() > 0, zeroed, lambda x: -x, (x,))


def compared(x):
    number = x.item()
    tests = number < 1, number <= 1, number == 1, number != 1, number >= 1, number > 1
    return [torch.cond(test, lambda: x.new_ones(1), lambda: x.new_zeros(1)) for test in tests]


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 2, 1)
        self.wide = torch.nn.Sequential(
            torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.BatchNorm2d(8)
        )
        self.eval()

    def forward(self, x):
        y = self.first(x).relu()
        return self.last(torch.cond(x.sum() > 0, self.wide, lambda y: y, (y,)))


BRANCHES = {
    "pools": both_ways(pooled),
    "pools at any size": at_any_size(pooled),
    "channels last": flow(pooled, channels_last(BRIGHT), also=[(channels_last(DARK),)]),
    "sides of two sizes": both_ways(of_two_sizes),
    "sides of two dynamic sizes": at_any_size(of_two_sizes),
    "nested, with closures": at_any_size(nested),
    "both sides use one constant": both_ways(
        lambda x: torch.cond(x.sum() > 0, lambda: x[0, 0, :3, :3] + TURN, lambda: TURN * TURN)
    ),
    "on a size": at_any_size(
        lambda x: torch.cond(x.shape[2] > 9, lambda: F.max_pool2d(x, 3), lambda: x + x.shape[3])
    ),
    "on a size that depends on data": both_ways(selected),
    "a side finds its own size": both_ways(
        lambda x: torch.cond(x.sum() > 0, lambda: x[x > 1], lambda: x.flatten()[:0]) + 1
    ),
    "constants, repeats and nests": both_ways(
        lambda x: torch.cond(
            x.sum() > 0,
            lambda: {"a": x, "b": (x, torch.tensor([1, 2]))},
            lambda: {"a": torch.ones_like(x), "b": (x * torch.tensor(3.0), torch.arange(2))},
        )
    ),
    "on a number that may be NaN": flow(
        compared, torch.tensor(1.0), also=[(torch.tensor(n),) for n in (0.0, 2.0, torch.nan)]
    ),
    "an integer": both_ways(lambda x: x[..., : torch.cond(x.sum() > 0, lambda: 2, lambda: 5)]),
    "writes within a side": both_ways(written),
    "an op that PyTorch decomposes": at_any_size(
        lambda x: torch.cond(x.sum() > 0, lambda: F.mse_loss(x, x * 2), lambda: x.sinc().sum())
    ),
    "an op on constants that only eager has": both_ways(
        lambda x: torch.cond(x.sum() > 0, lambda: x * TURN.matrix_exp()[0, 1], lambda: x)
    ),
    "weights": at_any_size(Experts()),
    "bytes": flow(
        lambda x: torch.cond(x[0, 0] > 100, lambda: 255 - x, lambda: x // 2),
        integers(4, 9, low=101),
        also=[(integers(4, 9, high=100),)],
    ),
}
test_branches = checked(BRANCHES)


def smoothed(x):
    def step(n, y):
        return n + 1, F.avg_pool2d(y, 3, 1, 1)

    return torch.while_loop(lambda n, y: y.amax() > 0.6, step, (torch.tensor(0), x))


def swapped(x):
    start = torch.tensor(0), x, x * 2, x.flip(-1)
    return torch.while_loop(lambda n, *_: n < 5, lambda n, a, b, c: (n + 1, b, a + c, c), start)


def grown(mask, seeds):
    """Reconstruction by dilation, as in hysteresis thresholding."""

    def step(old, new):
        return new, F.max_pool2d(new, 3, 1, 1) * mask

    return torch.while_loop(lambda a, b: (a != b).any(), step, (seeds * 0, seeds * mask))[1]


def counted(x):
    def step(i, total):
        torch._check(i >= 0)
        torch._check(i < x.shape[2])
        return i + 1, total + x[:, :, i] * i

    return torch.while_loop(lambda i, _: i < x.shape[2], step, (0, x[:, :, 0]))


def loops_and_branches(x):
    def inner(n, y):
        return n + 1, torch.cond(n % 2 == 0, lambda: y.roll(1, -1) + 1, lambda: y)

    def outer(m, y):
        _, z = torch.while_loop(lambda n, _: n < m, inner, (torch.tensor(0), y))
        return m + 1, z - y.flip(-2) / 2

    return torch.while_loop(lambda m, _: m < 4, outer, (torch.tensor(0), x))[1]


MASK, SEEDS = (randn(1, 1, 20, 30, seed=n).gt(t).float() for n, t in enumerate((0, 2)))
LOOPS = {
    "until smooth, or never": at_any_size(smoothed),
    "values that change places": both_ways(swapped),
    "until nothing changes": flow(grown, MASK, SEEDS, also=[(MASK, SEEDS * 0)], exact=True),
    "over an integer": at_any_size(counted),
    "within each other": at_any_size(loops_and_branches),
}
test_loops = checked(LOOPS)
