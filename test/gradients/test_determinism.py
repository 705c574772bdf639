"""Gradients have the same bits on every run, and for any number of threads."""

import importlib
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import gradient_case, vector_jacobian_product
from harness import assert_same, integers, randn
from torchvision import ops

import torchloom

THREADS = (1, 2, 3, 7)


def boxes(count, size):
    corners = (randn(count, 2, 2).sigmoid() * size).sort(1).values.flatten(1)
    return torch.cat([integers(count, 1, high=2).float(), corners], 1)


def warp(x, theta):
    return F.grid_sample(x, F.affine_grid(theta, x.shape, False), "bilinear", "border", False)


BOXES, LABELS = boxes(60, 64), integers(2, 96, 96, high=20, dtype=torch.int64)
ROWS = integers(3000, high=50, dtype=torch.int64)
MAP = randn(2, 20, 64, 64)

# Each is large enough for its kernels to have several tasks.
FUNCTIONS = {
    "warp": (warp, randn(2, 20, 128, 160), randn(2, 2, 3)),
    "regions": (lambda x: (ops.roi_align(x, BOXES, 7), ops.roi_pool(x, BOXES, 7)), MAP),
    "loss": (lambda x: F.cross_entropy(F.interpolate(x, (96, 96), mode="bicubic"), LABELS), MAP),
    "pools": (lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 1, 1), 27), MAP),
    "norm": (lambda x, w: F.group_norm(x, 4, w).square().mean(), MAP, randn(20)),
    "scan": (lambda x: x.cumsum(2).cumsum(3).softmax(1), MAP),
    "rows": (lambda x: x[:, ROWS], randn(40, 50)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), MAP, randn(32, 20, 3, 3)),
}


@contextmanager
def threads(count):
    """A program takes no more threads than there are cores, unless that limit is lifted."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch("torchloom.runtime.native.default_threads", return_value=count) as asked:
            yield asked
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def seeds_for(function, inputs):
    results = function(*inputs)
    return [randn(*y.shape) for y in (results if isinstance(results, tuple) else [results])]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_neither_the_code_nor_its_bits_depend_on_the_threads(name):
    function, *inputs = FUNCTIONS[name]
    gradients, inputs = vector_jacobian_product(function), (*inputs, seeds_for(function, inputs))
    with threads(1):
        program, plans = (
            torchloom.compile(gradients, inputs),
            torchloom.lower(gradients, inputs, to="plans"),
        )
        first = program(*inputs)
    with threads(7):
        assert torchloom.lower(gradients, inputs, to="plans") == plans
    assert_same(first, gradients(*inputs), tolerance=1e-4)
    for count in THREADS[::-1] * 2:
        with threads(count) as asked:
            assert_same(program(*inputs), first, exact=True)
        assert asked.called


@pytest.mark.usefixtures("deterministic_algorithms")
@pytest.mark.parametrize("name", ["warp", "regions"])
def test_torch_compile_under_deterministic_algorithms(name):
    function, *inputs = FUNCTIONS[name]
    seeds, leaves = seeds_for(function, inputs), [x.clone().requires_grad_() for x in inputs]
    compiled, found = torch.compile(function, backend="torchloom", fullgraph=True), []
    for count in THREADS:
        with threads(count) as asked:
            found.append(torch.autograd.grad(compiled(*leaves), leaves, seeds))
        assert asked.called
    torch.compiler.reset()
    assert_same(found[0], torch.autograd.grad(function(*leaves), leaves, seeds), tolerance=1e-4)
    assert_same(found[1:], found[:1] * 3, exact=True)


@pytest.mark.usefixtures("deterministic_algorithms")
@pytest.mark.parametrize("backend", ["native", "grid"])
def test_the_form_of_roi_align_that_torchvision_then_takes_on_a_gpu(backend):
    in_python = importlib.import_module("torchvision.ops.roi_align")._roi_align.__wrapped__
    x, rois = randn(2, 3, 9, 9), boxes(4, 8)
    gradient_case(lambda x: in_python(x, rois, 1.0, 2, 3, 2, False), x, backends=[backend]).check()
