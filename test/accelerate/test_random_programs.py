"""Random programs of views, writes and computations, accelerated and in eager.

A program is source text over the images `v0` and `v1`, and the numbers `k` and `p`. It runs at
several sizes and with other numbers, so that what was compiled for one run must serve the next.
"""

import random
import re
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from rule_checks import accelerated, compare, in_eager, pixels, programs_of, replayed

from torchloom.deferred.segments import SMALL

SIZES = ((104, 120), (136, 96), (121, 107))
MOST_ELEMENTS = 400_000
LAYOUTS = {
    "planes": lambda h, w, *how: pixels((3, h, w), *how),
    "pixels": lambda h, w, *how: pixels((h, w, 3), *how).permute(2, 0, 1),
    "batch": lambda h, w, *how: pixels((2, h, w, 3), *how).permute(0, 3, 1, 2),
    "grey": lambda h, w, *how: pixels((1, 1, 2 * h, 2 * w), *how),
    "cropped": lambda h, w, *how: pixels((3, h + 3, w + 5), *how)[:, 1:-2, 5:],
}

# In these, `x` and `y` stand for tensors, `A` and `B` for axes of `x`, `K` for an integer from 1 to
# 9, and `P` for a float. `I` is a subscript.
VIEWS = (
    *("x[I]", "x[I]", "x[I]", "x.transpose(A, B)", "x.movedim(A, B)", "x.unsqueeze(A)"),
    *("x.squeeze()", "x.squeeze(A)", "x.flatten(A)", "x.flatten(0, A)", "x.reshape(-1)"),
    *("x.view(len(x), -1)", "x.reshape(x.shape[::-1])", "x.reshape_as(y)", "x.view_as(y)"),
    *("x.unflatten(A, (-1, 2))", "x.unflatten(A, (4, -1))", "x.expand(2, *x.shape)"),
    *("x.expand_as(y)", "x.select(A, -1)", "x.narrow(A, K, K)", "x.chunk(2, A)[-1]"),
    *("x.split(2, A)[0]", "x.unbind(0)[1]", "x.detach()", "x[..., 1:, :, :]", "x[..., 0, :, :]"),
    *("x.unfold(A, 4, 4)", "x[..., K, None]"),
)
MOVES = ("x.unsqueeze_(A)", "x.squeeze_(A)", "x.transpose_(A, B)")
COPIES = (
    *("x.clone()", "x.contiguous()", "x.flip(A)", "torch.cat([x, x.flip(B)], A)"),
    *("x.contiguous(memory_format=torch.channels_last)", "x.repeat(2, *[1] * x.ndim)"),
    *("F.pad(x, (K, K))", "F.pad(x, (0, K, K, 1), value=K)", "F.pad(x, (K, 1, 0, K), 'reflect')"),
    *("F.pad(x, (1, K, K, 0), 'replicate')", "x[..., [2, 0, 1], :, :]", "x[..., [K, 0]]"),
    *("x.amax(A)", "x.amin(A, True)", "x.max()", "x * P", "x.float()", "x.double()"),
    *("x.roll(K, A)", "x.max(A).values"),
)
EXACT = (
    *("x + y", "x - y", "x * y", "x / K", "x + K", "K - x", "x.add(y, alpha=K)", "x > y", "x == K"),
    *("x.clamp(0, 255)", "x.clamp(K, 200)", "x.clamp(0, 1)", "x.maximum(y)", "x.abs()", "-x"),
    *("x.round()", "x.floor()", "x % K", "x // K", "x & y", "~x", "torch.where(x > K, x, y)"),
    *("x.masked_fill(y > K, K)", "x.clamp(0, 255).byte()", "x.clamp(-99, 99).long()", "x.bool()"),
    *("torch.cat([x, y], A)", "torch.stack([x, y, x], A)", "torch.cat([x, y] * 3, A)"),
    *(
        "torch.stack([x, y]).sum(0)",
        "x.long().sum(A)",
        "torch.zeros_like(x)",
        "x - x.amin(A, True)",
    ),
    *("torch.arange(256).flip(0)[x.clamp(0, 255).byte().long()]", "torch.ones(x.shape) * y"),
    *("x.gather(A, y.long() % 2)", "F.max_pool2d(x, 3, 2, 1)", "resize(x, K, K, 'nearest')"),
    *("resize(x.byte(), K, K, 'bilinear', True)", "resize(x.byte(), K, K, 'bicubic', True)"),
)
WRITES = (
    *("x.add_(y)", "x.mul_(P)", "x.sub_(K)", "x.clamp_(0, 100)", "x.copy_(y)", "x.fill_(K)"),
    *("x[I] = K", "x[I] += K", "x[I] = y[I]", "x[x > K] = K", "x.masked_fill_(y > K, 1)"),
    *("x[..., 0, :, :] = y[..., -1, :, :]", "x[..., 1:, :, :].mul_(2)", "x[1].add_(x[0])"),
    *("x[..., -1, :, :] -= y[..., 0, :, :]", "x[0] = x[-1] * 2", "x.copy_(x.flip(A))"),
)
# Their last bits may differ from eager's, so they go only into views and copies.
INEXACT = (
    *("x.abs().float().mean(A)", "x.abs().sum((A, B), True)", "x.sigmoid()", "x.abs().sqrt()"),
    *("F.avg_pool2d(x, 2)", "resize(x.float(), K, K, 'bilinear', True)", "blur(x.float(), P)"),
    *("resize(x.float(), K, K, 'bicubic')", "resize(x.float(), K, K, 'area')"),
)
KINDS = (VIEWS, VIEWS, VIEWS, MOVES, COPIES, COPIES, EXACT, EXACT, EXACT, WRITES, WRITES, INEXACT)
SUBSCRIPTS = (":", ":", ":", "0", "-1", "1:", ":2", "K:", ":-K", "K:-K", "::2", "1::3", "None")


def resize(x, height, width, mode, antialias=False):
    size = 60 + 9 * height, 150 - 7 * width
    return F.interpolate(x if x.ndim == 4 else x[None], size, mode=mode, antialias=antialias)


def blur(x, weight):
    taps = torch.tensor([1, 2 + weight, 1])
    weights = (taps[:, None] * taps).expand(x.shape[-3], 1, 3, 3)
    return F.conv2d(x, weights, padding=1, groups=x.shape[-3])


NAMES = {"torch": torch, "F": F, "resize": resize, "blur": blur}


class Program(NamedTuple):
    seed: int
    lines: list
    results: dict  # whether each must be exact, by its name

    def inputs(self, run):
        rng = random.Random(self.seed)
        first, second = rng.choices(list(LAYOUTS), k=2)
        layouts = first, first if "grey" in (first, second) else second
        dtypes = rng.choices([torch.uint8] * 3 + [torch.float32] * 3 + [torch.int32], k=2)
        rng = random.Random(self.seed * len(SIZES) + run)
        return [
            *(LAYOUTS[name](*SIZES[run], *how) for name, *how in zip(layouts, dtypes, (0, 1))),
            [rng.randint(1, 9) for _ in range(4)],
            [rng.uniform(0.1, 2) for _ in range(4)],
        ]

    def __str__(self):
        lines = [*self.lines, f"return {', '.join(self.results)},"]
        return "\n    ".join(["def program(v0, v1, k, p):", *lines])


def spelled(template, rng, scope, names, exact):
    """A line for the template, and the tensor that stands for `x`."""
    x = rng.choice(names[-3:] if rng.random() < 0.7 else names)
    alike = [name for name in exact if scope[name].shape[-2:] == scope[x].shape[-2:]]
    y, rank = rng.choice(alike or exact), max(scope[x].ndim, 1)
    items = rng.choices(SUBSCRIPTS, k=rng.randint(1, rank))
    subscript = ", ".join(["...", *items] if rng.random() < 0.5 else items)
    spellings = {
        "x": lambda: x,
        "y": lambda: y,
        "A": lambda: str(rng.randrange(-rank, rank)),
        "B": lambda: str(rng.randrange(-rank, rank)),
        "K": lambda: f"k[{rng.randrange(4)}]",
        "P": lambda: f"p[{rng.randrange(4)}]",
    }
    template = template.replace("[I]", f"[{subscript}]")
    return re.sub(r"\b[xyABKP]\b", lambda found: spellings[found[0]](), template), x


def memory_of(x):
    return x.untyped_storage().data_ptr()


def program_for(seed):
    """It is valid at the first size. At the others, eager may raise."""
    rng, lines = random.Random(seed), ["v0 = v0.clone()"]
    scope = dict(NAMES, **dict(zip(("v0", "v1", "k", "p"), Program(seed, [], {}).inputs(0))))
    exec(lines[0], scope)
    names, exact, length = ["v1", "v0"], ["v1", "v0"], rng.randint(4, 14)
    while len(lines) < length:
        kind = rng.choice(KINDS)
        is_continuous = kind in (VIEWS, MOVES, COPIES)
        line, x = spelled(rng.choice(kind), rng, scope, names if is_continuous else exact, exact)
        name = None if kind in (MOVES, WRITES) else f"v{len(names)}"
        line = f"{name} = {line}" if name else line
        try:
            exec(line, scope)
        except (RuntimeError, IndexError, ValueError, TypeError, NotImplementedError):
            continue
        if name and not 0 < scope[name].numel() <= MOST_ELEMENTS:
            continue
        if name and scope[name].numel() < SMALL and rng.random() < 0.8:  # It would not be compiled.
            continue
        # Where a write overlaps what it reads, eager's result depends on its loops.
        read = [scope[own] for own in set(re.findall(r"v\d+", line)) - {x}]
        if kind is WRITES and (
            memory_of(scope[x]) in map(memory_of, read) or 0 in scope[x].stride()
        ):
            continue
        # A part of an inexact tensor may be far smaller than the whole, which sets the tolerance.
        if name and x not in exact and scope[name].numel() < scope[x].numel() // 8:
            continue
        lines.append(line)
        if name:
            names.append(name)
            exact += [name] * (x in exact and kind is not INEXACT)
    kept = [name for name in names[:-1] if rng.random() < 0.25]
    return Program(seed, lines, {name: name in exact for name in [*kept, names[-1]]})


def check(program, after_run=lambda fast: None):
    scope = dict(NAMES)
    exec(str(program), scope)
    fast, exact = accelerated(scope["program"]), [*program.results.values(), True, True]
    for run in range(len(SIZES)):
        try:
            compare(fast, lambda: program.inputs(run), exact.__getitem__)
        except Exception as error:
            error.add_note(f"In run {run} of seed {program.seed}:\n{program}")
            raise
        after_run(fast)
    return fast


@pytest.mark.parametrize("first", range(0, 150, 30))
def test_replayed_programs_agree_with_eager(first):
    with replayed():
        fasts = [check(program_for(seed)) for seed in range(first, first + 30)]
    assert sum("there are 0 programs already" in fast.report() for fast in fasts) >= 20


@pytest.mark.parametrize("seed", [1, 3, 4, 6, 12, 19, 20, 23])
def test_compiled_programs_agree_with_eager_and_serve_other_sizes(seed):
    counts = []
    fast = check(program_for(seed), lambda fast: counts.append(programs_of(fast)))
    assert min(counts) == max(counts) > 0
    assert [line for line in in_eager(fast) if "compile" in line or "refused" in line] == []
