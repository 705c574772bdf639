"""Compares an accelerated callable with the original, in all that a caller can see."""

import copy
import dataclasses
import random
import re
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from harness import TOLERANCES
from PIL import Image

import torchloom

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
# Where a program was wanted, but eager ran instead.
_FAILURES = re.compile(
    "it does not compile|its program failed|programs already|it has over|the whole call"
)


@cache
def _photo(name, size):
    from skimage import data

    image = Image.fromarray(getattr(data, name)())
    return image.resize(size, Image.Resampling.BICUBIC) if size else image


def photo(name="astronaut", size=None, mode="RGB"):
    """A new PIL image. `size` is its width and height. An alpha channel is another photo."""
    image = _photo(name, size).convert(mode)
    if mode in ("RGBA", "LA"):
        other = _photo(PHOTOS[PHOTOS.index(name) - 1], image.size).convert("L")
        image.putalpha(other.point(lambda x: 2 * x - 100))
    return image


def decoded(image):
    """As `torchvision.io.decode_image` gives it: CHW, with the channels last in memory."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def assert_equal(actual, expected, where="result"):
    """Same types, attributes and strides. Integers are equal, and floats within the contract."""
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        _assert_equal_tensors(actual, expected, where)
    elif isinstance(expected, np.ndarray) and expected.dtype != object:
        assert_equal(_array_facts(actual), _array_facts(expected), where)
        if expected.dtype.kind == "f":
            _assert_close(torch.tensor(actual.copy()), torch.tensor(expected.copy()), where)
        else:
            np.testing.assert_array_equal(actual, expected, where)
    elif isinstance(expected, Image.Image):
        assert_equal(_image_facts(actual), _image_facts(expected), where)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected), f"{where}: {list(actual)} != {list(expected)}"
        for key in expected:
            assert_equal(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple | np.ndarray):
        assert len(actual) == len(expected), f"{where}: {len(actual)} items, not {len(expected)}"
        for n, pair in enumerate(zip(actual, expected)):
            assert_equal(*pair, f"{where}[{n}]")
    elif isinstance(expected, Exception):
        assert_equal(*(re.sub(" at 0x\\w+", "", str(x)) for x in (actual, expected)), where)
    elif isinstance(expected, float):  # It may be an element of a tensor.
        pair = torch.tensor([actual, expected], dtype=torch.float64)
        _assert_close(*pair, where, TOLERANCES[torch.float32])
    elif dataclasses.is_dataclass(expected):
        assert_equal(vars(actual), vars(expected), where)
    else:
        assert actual == expected, f"{where}: {actual!r:.500} != {expected!r:.500}"


def _assert_equal_tensors(actual, expected, where):
    for x in (actual, expected):
        assert not hasattr(x, "_torchloom_alias"), f"{where} is still a placeholder"
    assert_equal(_tensor_facts(actual), _tensor_facts(expected), where)
    _assert_close(*(x.as_subclass(torch.Tensor).detach() for x in (actual, expected)), where)


def _assert_close(actual, expected, where, share=None):
    share = share or TOLERANCES.get(expected.dtype, 0)
    largest = expected.nan_to_num(0, 0, 0).abs().max().item() if share and expected.numel() else 0
    if not torch.equal(actual, expected):
        torch.testing.assert_close(
            *(actual, expected),
            rtol=0,
            atol=share * largest,
            equal_nan=True,
            msg=lambda text: f"{where}: {text}",
        )


def _tensor_facts(x):
    return {
        "dtype": x.dtype,
        "device": x.device,
        "shape": tuple(x.shape),
        "strides": x.stride(),
        "offset": x.storage_offset(),
        "requires_grad": x.requires_grad,
        "attributes": dict(sorted(vars(x).items())),
    }


def _array_facts(x):
    return {"dtype": x.dtype, "shape": x.shape, "strides": x.strides, "writes": x.flags.writeable}


def _image_facts(image):
    try:
        pixels = np.frombuffer(image.tobytes(), np.uint8)
    except Exception as error:  # It is closed, or its file is broken.
        return {"error": error}
    return {
        "mode": image.mode,
        "size": image.size,
        "info": image.info,
        "palette": image.getpalette(),
        "readonly": bool(image.readonly),
        "attributes": sorted(vars(image)),
        "pixels": pixels,
    }


def _generators():
    return {
        "torch": torch.get_rng_state(),
        "CUDA": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "Python": hash(random.getstate()),
        "NumPy": np.random.get_state(),
    }


def seed_torch(seed):
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def _outcome(fn, sample, seed):
    args = sample() if callable(sample) else copy.deepcopy(sample)
    seed_torch(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        result = fn(*args)
    except Exception as error:
        result = error
    leaves = result if isinstance(result, tuple) else (result,)
    return {
        "result": result,
        "arguments": args,
        "is an argument": [[x is y for y in args] for x in leaves],
        "generators": _generators(),
    }


def assert_as_eager(fn, samples, *, seeds=(0,), compiles=None, may_raise=False, threads=1):
    """Calls `fn` and `accelerate(fn)` on each sample with each seed, and gives the reports.

    A sample is a tuple of arguments, which each call gets a copy of, or a function that makes one.
    `compiles` says whether some call must run a program, or none may. No call may fall back because
    a program failed. Unless `may_raise`, an exception fails the test even if eager raises it too.
    """
    reports = []
    for n, sample in enumerate(samples):
        for seed in seeds:
            # One that had little to gain from its last calls would not record this one.
            fast = torchloom.accelerate(fn, threads=threads)
            actual, expected = _outcome(fast, sample, seed), _outcome(fn, sample, seed)
            is_allowed = may_raise and isinstance(expected["result"], Exception)
            for error in (expected["result"], actual["result"]):
                if isinstance(error, Exception) and not is_allowed:
                    error.add_note(f"for sample {n}, with seed {seed}")
                    raise error
            assert_equal(actual, expected, f"sample {n}, seed {seed}: ")
            reports.append(fast.report())
            assert not _FAILURES.search(reports[-1]), reports[-1]
    report = "\n\n".join(reports)
    assert compiles is None or compiles == bool(programs_in(report)), report
    return report


def _lines_under(title, report):
    sections = re.findall(rf"^{title}.*\n((?:.+\n)+)", report, re.MULTILINE)
    return [line.partition(" x  ")[2] for section in sections for line in section.splitlines()]


def programs_in(report):
    """What each program does, such as "uint8 -> to_copy, div -> float32"."""
    return _lines_under("Compiled programs", report)


def eager_ops_in(report):
    """Each op that ran in eager on a large tensor, with the reason."""
    return _lines_under("In eager", report)
