"""Each rule of `accelerate` against eager. `--all` runs every call in every dtype and layout."""

import inspect
import math
import random
import re
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from rule_calls import ALL, FAMILIES, Call
from rule_checks import accelerated, compare, in_eager, pixels, programs_of, replayed

H, W = 100, 112
# The shape of a tensor, and the view of it that a call gets.
LAYOUTS = {
    "contiguous": ((3, H, W), lambda x: x),
    "channels_last": ((1, H, W, 3), lambda x: x.permute(0, 3, 1, 2)),
    "cropped": ((3, H + 5, W + 3), lambda x: x[:, 2:-3, 3:]),
    "cropped_channels_last": ((H + 5, W + 3, 3), lambda x: x.permute(2, 0, 1)[None, :, 5:, 1:-2]),
    "transposed": ((3, W, H), lambda x: x.transpose(1, 2)),
    "strided": ((3, H, 2 * W), lambda x: x[..., ::2]),
    "expanded": ((1, 2 * H, 2 * W), lambda x: x.expand(3, -1, -1)),
    "batch": ((2, H, W, 4), lambda x: x.permute(0, 3, 1, 2)),
    "grey": ((1, 1, 2 * H, 2 * W), lambda x: x),
    "grey_channels_last": ((2 * H, 2 * W, 1), lambda x: x.permute(2, 0, 1)[None]),
    "row": ((1, H * W, 3), lambda x: x.permute(2, 0, 1)),
    "column": ((2, 3, H * W, 1), lambda x: x),
}


def nchw(x):
    return x if x.ndim == 4 else x[None]


def grid(x):
    points = pixels((len(nchw(x)), 90, 101, 2), torch.float32) / 4
    return points.to(x.device, x.dtype if x.is_floating_point() else None)


def blur(x, height, width, **options):
    channels = x.shape[-3]
    weights = torch.rand(channels, 1, height, width).to(x.device)
    return F.conv2d(x, weights, groups=channels, **options)


NAMES = {
    **{"torch": torch, "F": F, "np": np, "T": torch.tensor, "inf": math.inf, "nan": math.nan},
    **{"u8": torch.uint8, "f32": torch.float32, "f64": torch.float64},
    **{"nchw": nchw, "grid": grid, "blur": blur},
    "resize": lambda x, *args, **kwargs: F.interpolate(nchw(x), *args, **kwargs),
}


@cache
def function_of(text):
    """The names of the tensors that the text uses, and a function of those."""
    names = [name for name in "xymbfc" if name == "x" or re.search(rf"\b{name}\b", text)]
    *statements, result = text.split("; ")
    scope = dict(NAMES)
    lines = [*statements, f"return ({result}), {', '.join(names)}"]
    exec(f"def call({', '.join(names)}):\n    " + "\n    ".join(lines), scope)
    return names, scope["call"]


def prepared(call, dtype, layout, are_placeholders=True, device="cpu"):
    """The call as an accelerated function, and a function that makes its inputs."""
    (names, function), (shape, view) = function_of(call.text), LAYOUTS[layout]
    seen = view(torch.empty(shape)).shape
    dtypes = {"m": torch.bool, "b": torch.uint8, "f": torch.float32}

    def made(name):
        # `y` is contiguous, so that two layouts meet.
        own = {"y": seen, "c": (*seen[:-2], 1, 1)}.get(name, shape)
        x = pixels(own, dtypes.get(name, dtype), seed=ord(name))
        if name == "x" and call.is_exact and dtype.is_floating_point:
            x.view(-1)[1000:1006] = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 0.5, 2.5])
        return x.to(device)

    def run(*tensors):
        own = [x.clone() if are_placeholders and n != "c" else x for n, x in zip(names, tensors)]
        return function(*[x if name in "yc" else view(x) for name, x in zip(names, own)])

    return accelerated(run), lambda: list(map(made, names))


def check(call, dtype, layout, are_placeholders=True):
    """Gives the accelerated function, or None if eager raises."""
    fast, make_inputs = prepared(call, dtype, layout, are_placeholders)
    if isinstance(compare(fast, make_inputs, lambda n: call.is_exact), Exception):
        return None
    if are_placeholders and dtype in call.deferred and layout in (call.layouts or LAYOUTS):
        assert not in_eager(fast), in_eager(fast)
    return fast


def samples(call):
    """A seeded few: one that must be deferred, and one of any dtype and layout."""
    rng = random.Random(call.text)
    yield (
        rng.choice(call.deferred or (torch.float32,)),
        rng.choice(call.layouts or [*LAYOUTS]),
        True,
    )
    yield rng.choice(ALL), rng.choice([*LAYOUTS]), rng.random() < 0.6


@contextmanager
def one_thread():
    """Where a call writes over its own operand, eager's threads race."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_calls_agree_with_eager(family, request):
    everything = request.config.getoption("all") and [*product(ALL, LAYOUTS, (True, False))]
    with replayed():
        for call in FAMILIES[family]:
            for sample in everything or samples(call):
                try:
                    with nullcontext() if call.deferred else one_thread():
                        check(call, *sample)
                except Exception as error:
                    error.add_note(f"In {call.text}, with {sample}")
                    raise


def test_every_call_that_must_be_deferred_is_valid_in_eager():
    """Otherwise a slip in the table would only compare two exceptions."""

    def is_valid(call):
        trials = product(call.deferred, ("channels_last", "contiguous"))
        runs = (prepared(call, *trial) for trial in trials)
        return any(not isinstance(x.__wrapped__(*inputs()), Exception) for x, inputs in runs)

    calls = [call for family in FAMILIES.values() for call in family if call.deferred]
    assert [call.text for call in calls if not is_valid(call)] == []


@pytest.mark.parametrize(
    ("text", "dtype", "layout"),
    [
        ("x.clamp(max=1.0) - 2 + 255 / x", torch.uint8, "cropped"),
        ("(x & -32) // 7 + y % 6", torch.uint8, "channels_last"),
        (
            "torch.where(m, x.lerp(y, 0.8), c).nan_to_num().add(y, alpha=0.3)",
            torch.float32,
            "batch",
        ),
        ("x.masked_fill(m[..., 5:6], 7) + x[..., 3:4, ::2].amax(-1, True)", torch.int16, "strided"),
        ("x[..., 0, :, :] += y[..., 1, :, :]; x[m] = 3; x", torch.float64, "transposed"),
        ("F.pad(x.flip(-1), (3, 0, 0, 20), value=3) * 2", torch.int32, "expanded"),
        ("F.pad(torch.cat([x, y], -1), (20, 0, 2, 2), 'reflect')", torch.uint8, "channels_last"),
        (
            "x.view(3, 10, 10, 8, 14).permute(1, 3, 0, 2, 4).flatten(2) * 2",
            torch.int8,
            "contiguous",
        ),
        ("torch.arange(256).to(x.dtype)[b.long()][..., [2, 0], :, :]", torch.float32, "cropped"),
        ("x.round().max(-3)", torch.float32, "cropped_channels_last"),
        ("torch.einsum('...ijk,...ijk->...jk', x, y)", torch.float32, "contiguous"),
        ("resize(x, (50, 70), mode='bicubic', antialias=True)", torch.uint8, "channels_last"),
        ("resize(x, scale_factor=0.87)[..., 5:, 9:]", torch.float32, "grey_channels_last"),
    ],
)
def test_compiled_calls_agree_with_eager(text, dtype, layout):
    assert programs_of(check(Call(text, ALL, True, None), dtype, layout))


def test_autocast_leaves_nothing_behind_for_later_calls():
    def outer(x):
        return x.clone().view(-1, 1) @ torch.ones(1, 4)

    with replayed():
        for is_on, dtype in ((True, torch.bfloat16), (False, torch.float32)):
            with torch.autocast("cpu", enabled=is_on):
                result = compare(accelerated(outer), lambda: [pixels((3, H, W), torch.float32)])
            assert result.dtype == dtype


@contextmanager
def spare_frames(count):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + count)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.parametrize(
    "step",
    [
        "x + 1",
        "(x.float() * 0.5).byte()",
        "(x[None].flip(-1)[0].transpose(1, 2) + 1)",
        "torch.cat([x[1:], x[:1] + 1])",
        "x.float().clamp(0, 255).flip(-1).transpose(1, 2)[:, :].unsqueeze(0)[0]",
        "(x.float() + 1).transpose(1, 2).unsqueeze(0).transpose(0, 1)[:, 0]",
    ],
)
def test_a_long_loop_needs_no_deep_recursion(step):
    def loop(x):
        for _ in range(250):
            x = eval(code, NAMES, {"x": x})
        return x

    code = compile(step, "step", "eval")
    with replayed(), spare_frames(500):  # The compiler needs the rest of the usual 1,000.
        assert compare(accelerated(loop), lambda: [pixels((3, H, W), torch.uint8)]).shape[0] == 3
