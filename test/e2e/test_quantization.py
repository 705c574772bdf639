"""PyTorch's ops that quantize, against eager."""

import math
from functools import partial

import pytest
import torch
from harness import case, checked, integers, randn
from torch.export import Dim

import torchloom
from torchloom.base.torch_quantization import registers_quantized_ops

registers_quantized_ops()
ops, aten = torch.ops.quantized_decomposed, torch.ops.aten
S8, U8 = (-128, 127, torch.int8), (0, 255, torch.uint8)
X, BYTES = 3 * randn(4, 6, 20), integers(4, 6, 20)
TIES = (torch.arange(-300, 300) + 0.5) * 0.03
SCALES, ZEROS = randn(6).abs() / 20 + 0.01, integers(6, low=100, high=140, dtype=torch.int64)
SCALE, ZERO = torch.tensor([0.03], dtype=torch.float64), torch.tensor([7])


def exact(function, *inputs, **options):
    return case(function, *inputs, exact=True, **options)


def there_and_back(x, scale, zero, *range_, overload="default", **options):
    steps = getattr(ops.quantize_per_tensor, overload)(x, scale, zero, *range_)
    back = getattr(ops.dequantize_per_tensor, overload)
    return steps, back(steps, scale, zero, *range_, **options)


def per_channel(x, scales=SCALES, zeros=ZEROS):
    steps = ops.quantize_per_channel(x, scales, zeros, 1, *U8)
    return steps, ops.dequantize_per_channel(steps, scales, zeros, 1, *U8)


def dynamically(choose, range_):
    def function(x):
        scale, zero = choose(x, *range_[:2], 2**-12, range_[2])
        return scale, zero, *there_and_back(x, scale, zero, *range_, overload="tensor")

    return exact(function, X, also=[(X * 0,), (X.abs(),), (-X.abs(),)])


def per_token(choose):
    def function(x):
        scales, zeros = choose(x, torch.int8)
        steps = ops.quantize_per_token(x, scales, zeros, *S8)
        return steps, ops.dequantize_per_token(steps, scales, zeros, *S8, torch.float32)

    return case(function, X, also=[(X * 0,), (X.abs(),)])


def per_group(x):
    scales, zeros = SCALES.view(3, 2), ZEROS.view(3, 2) - 120
    steps = ops.quantize_per_channel_group(x, scales, zeros, *S8, 100)
    return steps, ops.dequantize_per_channel_group(steps, scales, zeros, *S8, 100, torch.float32)


test_pt2e_ops = checked(
    {
        "ties": exact(lambda x: there_and_back(x, 0.03, -5, *S8), TIES),
        "narrow range": exact(
            lambda x: there_and_back(x, 0.0625, 60, 3, 127, torch.uint8),
            X,
            dynamic=({0: Dim.DYNAMIC},),
            also=[(X[:2],), (X[:0],), (X * math.inf,)],
        ),
        "16 bits": exact(lambda x: there_and_back(x, 1e-4, 30000, 0, 65535, torch.uint16), X),
        "32 bits": exact(lambda x: there_and_back(x, 1e-8, 0, -(2**31), 2**31 - 1, torch.int32), X),
        "half": exact(lambda x: there_and_back(x, 0.03, 9, *U8, out_dtype=torch.half), X.half()),
        "tensors": exact(
            lambda *xs: there_and_back(*xs, *U8, overload="tensor"), TIES, SCALE, ZERO
        ),
        "tensors as limits": exact(
            lambda x, low: there_and_back(x, SCALE, ZERO, low, ZERO * 9, U8[2], overload="tensor2"),
            *(X, torch.tensor(2)),
        ),
        "per channel": exact(per_channel, X),
        "per channel in float64": case(per_channel, X, SCALES.double() / 3, ZEROS),
        "no zero points": exact(
            lambda x: ops.dequantize_per_channel(x, SCALES, None, 1, *U8), BYTES
        ),
        "per group": exact(per_group, TIES.view(3, 200)),
        "dynamic": dynamically(ops.choose_qparams.tensor, U8),
        "dynamic and symmetric": dynamically(ops.choose_qparams_symmetric.tensor, S8),
        "per token": per_token(ops.choose_qparams_per_token),
        "per token and asymmetric": per_token(ops.choose_qparams_per_token_asymmetric),
        "fake": exact(lambda x: ops.fake_quant_per_channel(x, SCALES, ZEROS, 1, 0, 255), X),
    }
)


def if_enabled(x, enabled):
    op = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    return op(x, SCALE.float(), ZERO.int(), enabled, 0, 255)


def fake_channels(zeros):
    op = aten.fake_quantize_per_channel_affine_cachemask
    return lambda x: op(x, SCALES, zeros, 1, 0, 255)


test_aten_ops = checked(
    {
        "fake": exact(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.03, 3, -8, 7), TIES),
        "fake half": exact(
            lambda x: torch.fake_quantize_per_tensor_affine(x, 0.03, 3, -500, 500), X.half()
        ),
        "fake with tensors": exact(
            lambda *xs: torch.fake_quantize_per_tensor_affine(*xs, 0, 255),
            *(TIES, SCALE.float(), ZERO.int()),
        ),
        "fake if enabled": exact(if_enabled, X, torch.tensor([1]), also=[(X, torch.tensor([0]))]),
        "fake channels": exact(fake_channels(ZEROS.int()), X),
        "fake channels with float zeros": case(fake_channels(ZEROS + 0.25), X),
        "product": exact(torch._int_mm, integers(20, 72).char(), integers(72, 24).char()),
    }
)


@pytest.mark.parametrize("bad", [0.0, -0.5, math.inf, math.nan])
def test_bad_scales(bad):
    scales = torch.cat([SCALES[:5], torch.tensor([bad])])
    for name, function in {
        "quantize_per_tensor": lambda x: ops.quantize_per_tensor(x, bad, 0, *S8),
        "dequantize_per_channel": lambda x: (
            x + ops.dequantize_per_channel(BYTES, scales, ZEROS, 1, *U8)
        ),
        "fake_quantize": lambda x: torch.fake_quantize_per_tensor_affine(x, bad, 0, 0, 255),
    }.items():
        message = rf"test_quantization.py:\d+: .*{name}.*scale must be positive and finite"
        with pytest.raises(torchloom.CompileError, match=message):
            torchloom.compile(function, (X,))


@pytest.mark.parametrize("filters", [6, 300])
def test_scales_that_are_computed_from_constants_are_checked(filters):
    weight, x = randn(filters, 20), randn(3, 20)
    steps = integers(filters, 20).char()

    def layer(x):
        scales = weight.abs().amax(1) / 127
        return x @ ops.dequantize_per_channel(steps, scales, None, 0, *S8).T

    torch.testing.assert_close(torchloom.compile(layer, (x,))(x), layer(x))
    weight[4] = 0
    message = r"test_quantization.py:\d+: .*dequantize_per_channel.*scale must be positive"
    with pytest.raises(torchloom.CompileError, match=message):
        torchloom.compile(layer, (x,))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.quantize_per_tensor(x, 0.5, 200, *S8), "zero point must be a value of int8"),
        (partial(per_channel, zeros=ZEROS * 3), "zero point must be a value of uint8"),
        (partial(per_channel, zeros=ZEROS + 0.5), "zero point must be a value of uint8"),
        (partial(per_channel, zeros=ZEROS[:4]), r"zero points must have shape \[6\]"),
    ],
)
def test_bad_zero_points(function, message):
    with pytest.raises(torchloom.CompileError, match=message):
        torchloom.compile(function, (X,))


def test_parameters_that_are_inputs_are_checked_in_each_call():
    program = torchloom.compile(per_channel, (X, SCALES, ZEROS))
    with pytest.raises(torchloom.InputError, match="scale must be positive and finite"):
        program(X, SCALES * 0, ZEROS)
    with pytest.raises(torchloom.InputError, match="zero point must be a value of uint8"):
        program(X, SCALES, -ZEROS)
