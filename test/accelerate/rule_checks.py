"""Runs a function in eager and accelerated, and compares all that its caller could see."""

import re
import warnings
from contextlib import contextmanager
from functools import lru_cache
from unittest import mock

import torch
from eager_checks import seed_torch

import torchloom
from torchloom.deferred import evaluation, replay

TOLERANCE = 1e-5  # of the largest value, as docs/numerics.md allows for resizes and pools


@contextmanager
def replayed():
    """No segment is compiled. Each op must give the dtype and rank that was recorded for it."""
    run = replay._run

    def checked(numbers, gpu, op, operands):
        result = run(numbers, gpu, op, operands)
        if op.dtype:
            assert (result.dtype, result.ndim) == (op.dtype, op.rank), op.target
        return result

    patch = mock.patch.object
    with patch(evaluation, "MOST_PROGRAMS", 0), patch(replay, "_run", checked):
        yield


@lru_cache(256)
def _pixels(shape, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, generator=generator) * 3
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    limits = torch.iinfo(dtype)
    low, high = max(limits.min, -300), min(limits.max, 300)
    return torch.randint(low, high + 1, shape, dtype=dtype, generator=generator)


def pixels(shape, dtype, seed=0):
    return _pixels(tuple(shape), dtype, seed).clone()


def in_eager(fast):
    """The report's lines for what ran in eager, but for segments that `replayed` sent there."""
    section = re.search(r"\nIn eager\n(.*?)\n\n", fast.report(), re.DOTALL)
    lines = [line.partition(" x  ")[2] for line in section[1].splitlines()] if section else []
    return [line for line in lines if not line.endswith("there are 0 programs already")]


def programs_of(fast):
    found = re.search(r"Compiled programs: (\d+)", fast.report())
    return int(found[1]) if found else 0


def accelerated(function):
    """It gives an exception as its result, so that one that is raised late cannot pass."""

    def catching(*inputs):
        try:
            return function(*inputs)
        except Exception as error:
            return error.with_traceback(None)

    return torchloom.accelerate(catching)


def _outcome(function, inputs):
    seed_torch(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [function(*inputs), inputs]


def _pairs(ours, theirs):
    assert type(ours) is type(theirs), [repr(x)[:100] for x in (ours, theirs)]
    if isinstance(theirs, torch.Tensor):
        yield ours, theirs
    elif isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            yield from _pairs(*pair)
    else:
        # Eager's threads race to name a bad index.
        first, second = (re.sub(r"index -?\d+ is out", "", repr(x)) for x in (ours, theirs))
        assert first == second, (ours, theirs)


def _places(tensors):
    """Each tensor's layout, the first tensor in its memory, and the first that it is."""
    memories, objects = [x.untyped_storage().data_ptr() for x in tensors], list(map(id, tensors))
    return [
        (
            x.dtype,
            x.device,
            x.shape,
            x.stride(),
            x.storage_offset(),
            memories.index(own),
            objects.index(id(x)),
        )
        for x, own in zip(tensors, memories)
    ]


def _assert_values(ours, theirs, is_exact, position):
    if torch.equal(ours, theirs):
        return
    allowed = 0
    if theirs.is_floating_point() and not is_exact:
        allowed = TOLERANCE * theirs.nan_to_num(0, 0, 0).abs().max().item()
    if not (theirs.is_floating_point() and torch.allclose(ours, theirs, 0, allowed, True)):
        message = f"tensor {position}: {{}}".format
        torch.testing.assert_close(ours, theirs, rtol=0, atol=allowed, equal_nan=True, msg=message)


def compare(fast, make_inputs, is_exact=lambda position: True):
    """Gives eager's result or exception. `is_exact` is told a tensor's position among them all."""
    theirs = _outcome(fast.__wrapped__, make_inputs())
    pairs = list(_pairs(_outcome(fast, make_inputs()), theirs))
    for position, (own, other) in enumerate(zip(*map(_places, zip(*pairs)))):
        assert own == other, f"tensor {position}: {own} is not eager's {other}"
    for position, pair in enumerate(pairs):
        _assert_values(*pair, is_exact(position), position)
    return theirs[0]
