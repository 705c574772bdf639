"""Python's `float`, `int` and `len` leave a size dynamic."""

import math
import numbers
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, KNOWN_SLICES, assert_same, case, checked, randn

import torchloom

pytestmark = [
    pytest.mark.skipif(sys.version_info >= (3, 14), reason="conversions fix sizes there"),
    pytest.mark.filterwarnings("error:.*can hardly vary"),
]
IMAGE = randn(1, 2, 9, 14)


def padded_to_a_multiple(x):
    height, width = (int(math.ceil(float(n) / 4.0) * 4.0) for n in x.shape[2:])
    batch = x.new_full((1, 2, height, width), 7)
    batch[..., : x.shape[2], : x.shape[3]].copy_(x)
    return batch


def resized(x):
    return F.interpolate(x, (8, int(8 * x.shape[3] / x.shape[2])))


def lengths(x):
    return x[0, 0] * len(x[0, 0]) + len(x.shape) + int("3")


def scaled(x):
    size = int(x.shape[2] * 0.5)
    return x * size if isinstance(size, int) and isinstance(size + 1, numbers.Integral) else x


def numbered(boxes):
    return torch.cat([torch.arange(len(boxes))[:, None], boxes], 1)


def best_boxes(x):
    boxes = x[x[:, 0] > 0]
    boxes[:, 0::2] = boxes[:, 0::2].clamp(max=1) * 2
    best = boxes[boxes[:, 1].topk(min(3, len(boxes))).indices]
    first, second = numbered(torch.cat([best, boxes])).split([len(best), len(boxes)])
    return first.softmax(1), second.reshape(-1, 5).max(1).values, float(len(boxes)) / 2


def few(x):
    kept = x[x > 0]
    torch._assert(bool(len(kept) < 10), "too many")
    return kept.cumsum(0) if len(kept) else x[:1]


def at_any_size(function):
    others = [(randn(1, 2, *size),) for size in ((16, 5), (7, 7))]
    return case(function, IMAGE, dynamic=(ANY_SIZE,), also=others, backends=["native"])


CONVERSIONS = {
    "a ratio": at_any_size(resized),
    "lengths": at_any_size(lengths),
    "the type of a converted size": at_any_size(scaled),
    "branches on a count": case(few, randn(12), also=[(-torch.ones(12),)], backends=["native"]),
    "counts of boxes": case(best_boxes, randn(12, 4), also=[(-randn(12, 4).abs(),)]),
}

test_conversions = checked(CONVERSIONS)


@KNOWN_SLICES
def test_padding_to_a_multiple():
    at_any_size(padded_to_a_multiple).check()


def test_a_size_that_must_be_a_plain_number_is_fixed():
    def function(x):
        return x * {4: 1.5, 8: 2.5}[int(x.shape[2] / 2)]

    program = torchloom.compile(function, (IMAGE,), dynamic_shapes=(ANY_SIZE,))
    assert_same(program(x := randn(1, 2, 8, 3)), function(x))
    with pytest.raises(torchloom.InputError, match="assuming"):
        program(randn(1, 2, 16, 3))


def test_the_error_names_the_line_that_cannot_be_traced():
    def function(x):
        count = len(x[x > 0])
        return x * count if x.sum() > 0 else x

    line = function.__code__.co_firstlineno + 2
    with pytest.raises(torchloom.CompileError, match=f"test_converted_sizes.py:{line}: "):
        torchloom.compile(function, (randn(5),))
