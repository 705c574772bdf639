"""Compiled gradients against eager's on PyTorch's own samples, and against finite differences."""

import random

import devices
import pytest
import torch
import torch.nn.functional as F
from eager_faults import converted, run_corrected
from gradient_samples import GRADIENTS, dtypes_of
from harness import assert_same, compile_on, randn, tensors_of
from test_opinfo import batches, call, dtype_name, tensors

import torchloom


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        every = metafunc.config.getoption("all", False)
        pairs = [
            pytest.param(name, dtype, id=f"{name}-{dtype_name(dtype)}")
            for name, dtypes in zip(GRADIENTS, map(dtypes_of, GRADIENTS))
            for dtype in (dtypes if every else [random.Random(name).choice(dtypes)])
        ]
        metafunc.parametrize(("name", "dtype"), pairs)


class Pullback:
    """From a sample's tensors and its results' gradients, to the gradients of those tensors."""

    def __init__(self, function, sample):
        self.function, self.sample = function, sample
        self.are_wanted = [x.requires_grad for x in tensors(sample)]

    def results(self, inputs):
        return [y for y in tensors_of(call(self.function, self.sample, inputs)) if y.requires_grad]

    def operands(self, sample):
        results = run_corrected(self.results, tensors(sample))[0]
        seeds = [torch.empty_like(y).copy_(randn(*y.shape, seed=n)) for n, y in enumerate(results)]
        return [x.detach() for x in tensors(sample)], seeds

    def __call__(self, inputs, seeds):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_(is_) for x, is_ in zip(inputs, self.are_wanted)]
            sources = [x for x in inputs if x.requires_grad]
            return torch.autograd.grad(self.results(inputs), sources, seeds, materialize_grads=True)


def largest(x):
    return x.double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0


def assert_agrees(actual, pullback, operands, dtype):
    """Eager's gradients, or else ones that are about as near to the true ones as eager's are.

    That is for sums that cancel, as in a norm of two numbers, and for 16-bit chains of ops.
    """

    def eager(other):
        return run_corrected(pullback, *converted(operands, dtype, other))[0]

    expected = eager(dtype)
    if matches(actual, expected):
        return
    # In float64, eager's error is estimated from that in float32.
    rough, share = (eager(torch.float32), 2.0**-29) if dtype == torch.float64 else (expected, 1)
    for ours, theirs, near, true in zip(actual, expected, rough, eager(torch.float64), strict=True):
        if not matches(ours, theirs):
            allowed = 4 * share * largest(near - true)
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            torch.testing.assert_close(ours.double(), true, rtol=0, atol=allowed, equal_nan=True)


def matches(actual, expected):
    try:
        assert_same(actual, expected, layout=False)
    except AssertionError:
        return False
    return True


def compare(function, samples, dtype):
    pullbacks = [Pullback(function, sample) for sample in samples]
    operands = [pullback.operands(pullback.sample) for pullback in pullbacks]

    def model(operands):
        return [pullback(*own) for pullback, own in zip(pullbacks, operands)]

    results = compile_on(devices.chosen or "native", model, (operands,))(operands)
    for actual, pullback, own in zip(results, pullbacks, operands):
        try:
            assert_agrees(actual, pullback, own, dtype)
        except AssertionError as error:
            error.add_note(f"on {pullback.sample.summary()}")
            raise


def test_gradients_agree_with_eager(name, dtype, pytestconfig, request):
    op, count = GRADIENTS[name], 0
    for groups in batches(name, op.samples(dtype), pytestconfig):
        compare(op.function, [group[0] for group in groups], dtype)
        count += len(groups)
    request.node.user_properties.append(("agreed", (name, f"{dtype_name(dtype)} gradients", count)))


LABELS = torch.arange(48).view(2, 4, 6) % 3
SMOOTH = {
    "bicubic": lambda x: F.interpolate(x, (3, 7), mode="bicubic", antialias=True),
    "pools": lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 1, 1), (3, 4)),
    "patches": lambda x: F.unfold(F.pad(x, (1, 2, 2, 0), "reflect"), 2, stride=2),
    "warp": lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1) / 2, align_corners=False),
    "convolution": lambda x: F.conv2d(x, x[..., :2, :3], stride=2, padding=1),
    "norms": lambda x: F.group_norm(F.gelu(F.batch_norm(x, None, None, training=True)), 1),
    "segmentation": lambda x: F.cross_entropy(
        F.interpolate(x, (4, 6), mode="bilinear"), LABELS, label_smoothing=0.1
    ),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_agree_with_finite_differences(name):
    x = randn(2, 3, 4, 5, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(torchloom.compile(SMOOTH[name], (x,), gradients=True), (x,))
