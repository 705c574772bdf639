"""Python's `float`, `int` and `len` leave a size dynamic."""

import logging
import math
import numbers
import sys

import numpy as np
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


def better_half(x):
    kept = x[x > 0].sort().values
    return kept[int(len(kept) * 0.5) :]


def reports_its_sizes(x):
    message = f"{len(x[0, 0]):03d} rows in {x.shape}"
    torch._assert(x.shape[2] > 0, message)
    logging.getLogger(__name__).debug(f"{x.shape[3] / 2:.1f}")
    return x * 2


def through_numpy(x):
    rows = int(np.ceil(x.shape[2] / 4))
    return x[:, :, :rows] * (np.int64(2) * x.shape[3]), x.view(np.prod(x.shape))


def at_any_size(function):
    others = [(randn(1, 2, *size),) for size in ((16, 5), (7, 7))]
    return case(function, IMAGE, dynamic=(ANY_SIZE,), also=others, backends=["native"])


CONVERSIONS = {
    "a ratio": at_any_size(resized),
    "lengths": at_any_size(lengths),
    "the type of a converted size": at_any_size(scaled),
    "messages": at_any_size(reports_its_sizes),
    "NumPy's arithmetic": at_any_size(through_numpy),
    "a share of a count": case(better_half, randn(12), also=[(-torch.ones(12),), (randn(12) + 1,)]),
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


def test_a_fixed_number_is_announced_though_the_size_can_vary():
    def function(x):
        return sum(x * n for n in range(x.shape[2] // 5 + 1))

    with pytest.warns(UserWarning, match=r"refused unless .* // 5\) \+ 1 == 2; .* plain number"):
        program = torchloom.compile(function, (IMAGE,), dynamic_shapes=(ANY_SIZE,))
    assert_same(program(x := randn(1, 2, 5, 3)), function(x))


def test_a_division_by_a_count_of_zero_is_refused():
    program = torchloom.compile(lambda x: x * int(7 / len(x[x > 0])), (torch.ones(3),))
    assert_same(program(torch.ones(3)), torch.full((3,), 2.0))
    with pytest.raises(torchloom.InputError, match="!= 0"):
        program(-torch.ones(3))


def test_the_error_names_an_op_that_cannot_be_traced():
    with pytest.raises(torchloom.CompileError, match="PyTorch cannot trace chunk"):
        torchloom.compile(lambda x: x[x > 0].chunk(2), (randn(5),))


def test_the_error_names_the_line_that_cannot_be_traced():
    def function(x):
        count = len(x[x > 0])
        return x * count if x.sum() > 0 else x

    line = function.__code__.co_firstlineno + 2
    with pytest.raises(torchloom.CompileError, match=f"test_converted_sizes.py:{line}: "):
        torchloom.compile(function, (randn(5),))
