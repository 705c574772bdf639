"""IREE compiles our linalg as it is, and gets eager's result.

`pytest test/neighbours --all` runs every case of the tables in `test/e2e`, and every benchmark.
"""

import re

import pytest
import torch
from harness import assert_same, tensors_of
from neighbours.networks import NETWORKS, network
from neighbours.peers import iree_function
from neighbours.tables import CASES, flat_examples, some
from workloads import KERNELS

import torchloom
from torchloom.tools import opt

pytest.importorskip("iree.runtime")

UPSTREAM = {"arith", "builtin", "cf", "func", "linalg", "math", "scf", "tensor"}
ALWAYS = [
    "resize.uint8.antialiased_bicubic",  # It reads a widened tensor under a branch.
    "resize.dynamic.short_side",  # Its tables must round alike in each kernel.
    "indexing.indexing.dynamic",  # Its scatters start from data.
    "indexing.rearrangements.roll",  # Its indices wrap around.
]
DIFFERS = {
    "elementwise.pointwise.binary": "IREE approximates atan2, and misses the sign of a zero",
    "elementwise.pointwise.powers": "IREE approximates pow, and misses special values",
    "elementwise.pointwise.compare_bfloat16": "IREE skips a rounding to bfloat16",
    "masks.masks.nonzero_of_NaN_and_zeros": "IREE flushes subnormal numbers to zero",
    "elementwise.pointwise.floor_of_exact_quotient": "IREE has no fmod for float64",
    "elementwise.pointwise.trigonometry": "IREE has no sin or cos for float64",
    "fourier.fourier.fourier_unit": "IREE has no sin or cos for float64",
    **dict.fromkeys(
        (f"regions.aligns.{x}" for x in ("fixed", "adaptive_and_aligned", "fixed_and_aligned")),
        "IREE fuses products into sums, and these cases compare the last bit",
    ),
    "matrices.matrices.any_size": "after lstsq's loop, IREE reads one of its tensors for the other",
    "sorting.sorting.long": "a scatter is quadratic",
    "sorting.sorting.dynamic": "a scatter is quadratic",
}


def pytest_generate_tests(metafunc):
    for fixture, names in {
        "case_name": some(CASES, metafunc.config, 2, "iree", ALWAYS),
        "kernel_name": some(KERNELS, metafunc.config, 0, "iree", ["bilinear_bf16"]),
        "network_name": some(NETWORKS, metafunc.config, 0, "iree", ["cnn"]),
    }.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, names)


def through_iree(text):
    assert set(re.findall(r"^ *(?:%[^=\n]+= )?([a-z]+)\.[a-z]", text, re.MULTILINE)) <= UPSTREAM
    return iree_function(text)


def assert_runs(module, inputs, text=None, **options):
    with torch.no_grad():
        expected = tensors_of(module(*inputs))
    function = through_iree(text or torchloom.lower(module, inputs))
    assert_same(function(*inputs), expected, layout=False, **options)


def test_cases(case_name):
    if case_name in DIFFERS:
        pytest.xfail(DIFFERS[case_name])
    case = CASES[case_name]
    function = through_iree(
        torchloom.lower(case.function, case.inputs, dynamic_shapes=case.dynamic)
    )
    for inputs, expected in flat_examples(case):
        assert_same(function(*inputs), expected, case.exact, case.tolerance, layout=False)


def test_kernels(kernel_name):
    torch.manual_seed(0)
    assert_runs(*KERNELS[kernel_name]())


def test_networks(network_name):
    assert_runs(*network(network_name), tolerance=1e-4)


def test_the_pipeline_of_the_opt_tool(tmp_path):
    module, inputs = torch.nn.MaxPool2d(3, 2, 1, return_indices=True), (torch.randn(1, 2, 9, 8),)
    (source := tmp_path / "in.mlir").write_text(torchloom.lower(module, inputs, to="torch"))
    pipeline = "--torch-backend-to-linalg-on-tensors-backend-pipeline"
    assert opt.main([str(source), pipeline, "-o", str(tmp_path / "out.mlir")]) == 0
    assert_runs(module, inputs, (tmp_path / "out.mlir").read_text(), exact=True)


def test_a_size_that_does_not_fit_is_an_error():
    x, axes = torch.randn(4), {0: torch.export.Dim("n", max=5)}
    function = iree_function(torchloom.lower(torch.relu, (x,), dynamic_shapes=(axes,)))
    assert_same(function(x), [x.relu()])
    with pytest.raises((RuntimeError, ValueError), match="must be at most 5"):
        function(torch.randn(6))
