"""On a GPU, no result may depend on the order in which threads run."""

import re
from dataclasses import replace

import pytest
import torch
import torchvision  # noqa: F401
from harness import (
    ANY_SIZE,
    assert_same,
    case,
    checked_on_gpu,
    compile_on,
    integers,
    randn,
    with_holes,
)
from test_kernels import assemble, needs_cc
from torch.export import Dim

import torchloom
from torchloom.frontend.pytorch.capture.export import capture

BOXES = torch.tensor([[0, 1.3, 2.1, 7.9, 6.6], [1, 0, 0, 12, 9], [1, 7, 5, 31.5, 19]])


def indices(*shape, high=7):
    return integers(*shape, high=high, dtype=torch.int64)


def scattered(how):
    def function(x, index):
        initial = x.new_ones(2, 7)
        return initial.scatter_reduce(1, index, x, how) if how else initial.scatter(1, index, x)

    return function


def warp_backward(grad, x, grid):
    return torch.ops.aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, False, [True, True])


def regions_backward(grad, boxes, argmax):
    ops, shape = torch.ops.torchvision, (2, 3, 9, 12)
    return (
        ops._roi_align_backward(grad, boxes, 1.0, 2, 2, *shape, -1, True),
        ops._roi_pool_backward(grad, boxes, argmax, 1.0, 2, 2, *shape),
    )


WARP = randn(2, 3, 4, 9), randn(2, 3, 6, 7), randn(2, 4, 9, 2)
CASES = {
    "sum": case(scattered("sum"), randn(2, 90), indices(2, 90)),
    "sum_of_float64": case(scattered("sum"), randn(2, 90).double(), indices(2, 90), exact=True),
    "extremes": case(
        lambda x, i: [scattered(how)(y, i) for how in ("amax", "amin") for y in (x, x.double())],
        with_holes(randn(2, 90)),
        indices(2, 90),
        exact=True,
    ),
    "bytes": case(
        lambda x, index: [scattered(how)(x, index) for how in ("sum", "amax", "amin")],
        integers(2, 90),
        indices(2, 90),
    ),
    "product": case(scattered("prod"), randn(2, 40), indices(2, 40), exact=True),
    "last_of_many": case(scattered(None), randn(2, 90), indices(2, 90, high=6), exact=True),
    "last_of_few": case(scattered(None), randn(2, 9), indices(2, 9), exact=True),
    "integers": case(
        lambda x, index: [scattered(how)(x, index) for how in ("sum", "amax", "amin")],
        integers(2, 90, low=-99, dtype=torch.int32),
        indices(2, 90),
    ),
    "warp": case(warp_backward, *WARP),
    "regions": case(regions_backward, randn(3, 3, 2, 2), BOXES, indices(3, 3, 2, 2).int() - 1),
}
test_on_a_device = checked_on_gpu(CASES)
ANY_COUNT = {
    "sum": replace(
        CASES["sum"],
        dynamic=[{1: Dim.DYNAMIC}] * 2,
        also=[(randn(2, n), indices(2, n)) for n in (0, 300)],
    ),
    "warp": replace(
        CASES["warp"],
        dynamic=(ANY_SIZE, ANY_SIZE, {1: Dim.DYNAMIC, 2: Dim.DYNAMIC}),
        also=[(randn(2, 3, 5, 2), randn(2, 3, 1, 4), randn(2, 5, 2, 2))],
    ),
}


@pytest.mark.parametrize("backend", ["grid", pytest.param("emulated", marks=needs_cc)])
@pytest.mark.parametrize("name", CASES)
def test_scatters_give_eagers_answer(name, backend):
    replace(CASES[name], backends=[backend]).check()


@pytest.mark.parametrize("name", ANY_COUNT)
def test_any_count_of_updates(name):
    replace(ANY_COUNT[name], backends=["grid"]).check()


@pytest.mark.parametrize("name", CASES)
def test_only_integers_use_atomics_and_no_kernel_spills(name, tmp_path):
    ptx = torchloom.lower(capture(CASES[name].function, CASES[name].inputs, None), to="ptx")
    atomics = re.findall(r"\b(?:atom|red)\.\S+", ptx)
    assert all(re.search(r"\.(add|max|min)\.[su](32|64)$", x) for x in atomics)
    assert bool(atomics) == (name not in ("sum_of_float64", "product", "last_of_few"))
    assemble(ptx, tmp_path)


@needs_cc
def test_a_warps_gradient_in_float64_has_the_bits_of_the_cpus():
    inputs = tuple(x.double() for x in WARP)
    on_cpu, on_gpu = (compile_on(name, warp_backward, inputs) for name in ("native", "emulated"))
    assert_same(on_gpu(*inputs), on_cpu(*inputs), exact=True)


def added(x, index):
    return x.new_zeros(8).index_add(0, index, x)


@pytest.mark.parametrize("backend", ["grid", pytest.param("emulated", marks=needs_cc)])
def test_a_sum_is_rounded_once_whatever_its_order_and_its_size(backend):
    index = indices(4000, high=7)
    scales = torch.tensor([1e-42, 1e-30, 1e-9, 1, 1e9, 1e30, 1e36])
    x, order = randn(4000) * scales[index], torch.randperm(4000)
    program = compile_on(backend, added, (x, index))
    assert torch.equal(program(x, index), added(x.double(), index).float())
    assert torch.equal(program(x[order], index[order]), program(x, index))
    largest = torch.full((4000,), 2 - 2.0**-23)
    assert torch.equal(program(largest, index * 0), added(largest.double(), index * 0).float())


@pytest.mark.parametrize("backend", ["grid", pytest.param("emulated", marks=needs_cc)])
def test_what_is_not_finite_reaches_only_its_own_sum(backend):
    x, index = randn(64), torch.arange(64) % 8
    x[[0, 8, 1, 2, 10, 3, 4, 12]] = torch.tensor([1, 1, -1, 1, -1, torch.nan, 1, torch.nan]) / 0
    x[[5, 13]] = 3e38
    case(added, x, index, backends=[backend]).check()
