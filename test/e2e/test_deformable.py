import pytest
import torch
from harness import case, channels_last, checked, randn, with_holes
from torch.export import Dim
from torchvision import ops

import torchloom

ANY = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}


def offsets(*shape):
    """Some on pixels and on the border, and some far away."""
    offset = 2 * randn(*shape)
    offset[..., 0, :] = offset[..., 0, :].round()
    flat = offset.view(-1)
    flat[3::37], flat[5::41] = torch.inf, -1e30
    return offset


def inputs(batch=2, channels=6, sizes=(5, 7), counts=(5, 7), taps=9):
    x = randn(batch, channels, *sizes)
    return x, offsets(batch, 2 * taps, *counts), randn(batch, taps, *counts)


def deform(weight, bias=None, **options):
    return lambda x, offset, mask=None: ops.deform_conv2d(
        x, offset, weight, bias, mask=mask, **options
    )


def in_dtype(dtype, **options):
    function = deform(randn(4, 6, 3, 3, dtype=dtype), randn(4, dtype=dtype), padding=1)
    return case(function, *(x.to(dtype) for x in inputs()), **options)


def bfloat16_in_float32(*tensors):
    weights = (randn(*shape, dtype=torch.bfloat16).float() for shape in ((4, 6, 3, 3), (4,)))
    return deform(*weights, padding=1)(*(x.float() for x in tensors)).bfloat16()


X, OFFSET, MASK = inputs()
SAME = deform(randn(4, 6, 3, 3), randn(4), padding=1)

CASES = {
    "masked": case(SAME, X, OFFSET, MASK, also=[(with_holes(X), OFFSET, MASK)]),
    "plain": case(deform(randn(4, 6, 3, 3), padding=1), channels_last(X), OFFSET),
    "strided_and_grouped": case(
        deform(randn(4, 3, 3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)),
        *inputs(counts=(3, 5), taps=3 * 6),
    ),
    "depthwise": case(deform(randn(6, 1, 3, 3), padding=1), X, OFFSET, MASK),
    "module": case(ops.DeformConv2d(32, 5, 1).eval(), *inputs(channels=32, taps=2)),
    "weights_as_inputs": case(ops.deform_conv2d, X, OFFSET[..., 2:, 2:], randn(4, 6, 3, 3)),
    "no_batch": case(SAME, X[:0], OFFSET[:0], MASK[:0]),
    "float64": in_dtype(torch.float64),
    "float16": in_dtype(torch.float16),
    "bfloat16": in_dtype(torch.bfloat16, reference=bfloat16_in_float32),
    "any_size": case(
        SAME, X, OFFSET, MASK, dynamic=(ANY,) * 3, also=[inputs(1, 6, (1, 20), (1, 20))]
    ),
}

test_cases = checked(CASES)


def test_an_offset_that_is_nan_gives_nan():
    """Torchvision does so too, where it does not read outside its input."""
    offset = torch.zeros_like(OFFSET)
    expected = SAME(X, offset)
    offset[1, 8, 2, 3] = offset[0, 9, 4, 0] = torch.nan
    expected[1, :, 2, 3] = expected[0, :, 4, 0] = torch.nan
    actual = torchloom.compile(SAME, (X, offset))(X, offset)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_offsets_must_fit_the_result():
    with pytest.raises(torchloom.CompileError, match=r"offset must have shape \[2, 18, 5, 7\]"):
        torchloom.compile(SAME, (X, OFFSET[..., 1:]))
