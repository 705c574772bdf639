"""The cuda back end's kernels, as far as they can be checked without a GPU."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import workloads
from harness import ANY_SIZE, case, channels_last, checked_on_gpu, integers, randn, with_holes

import torchloom
from torchloom.frontend.pytorch.capture.export import capture

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="the emulator needs a C compiler")


def resize(size, mode="bilinear", **options):
    return lambda x: F.interpolate(x, size, mode=mode, **options)


def any_size(function, x, *others):
    return case(function, x, dynamic=(ANY_SIZE,), also=[(other,) for other in others])


def pool_and_back(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


CASES = {
    "bfloat16": case(resize((9, 40), "bicubic"), randn(2, 3, 20, 17).bfloat16()),
    "float16_pool": case(
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), randn(2, 5, 9, 8).half()
    ),
    "several_per_thread": case(resize((130, 150)), with_holes(randn(1, 7, 20, 30))),
    "pooled_together": case(
        lambda x: F.max_pool2d(x, 3, 1, 1, return_indices=True), with_holes(randn(1, 5, 130, 210))
    ),
    "flat": case(lambda x: (x * 2, x > 0), randn(140_001)),
    "bytes": any_size(
        resize((11, 23), antialias=True),
        channels_last(integers(1, 3, 40, 70)),
        channels_last(integers(1, 3, 9, 12)),
    ),
    "lanczos_float64": any_size(
        resize((7, 8), "lanczos", antialias=True), randn(1, 2, 9, 20).double()
    ),
    "indices": any_size(
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        with_holes(randn(2, 2, 9, 9)),
        randn(2, 2, 30, 4),
    ),
    "unpool": case(pool_and_back, randn(2, 3, 6, 8)),
    "argmax": case(lambda x: resize((20, 20))(x).argmax(1), randn(1, 5, 6, 7)),
    "grid_sample": case(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        randn(1, 9, 8, 8),
        randn(1, 5, 6, 2),
    ),
    "warp_for_each_row": case(
        lambda x: (x.softmax(-1), (x > 2).any(-1), x.long().sum(-1)), randn(9, 50)
    ),
    "block_for_each_row": case(lambda x: (x.mean(-1), x.amax(-1)), randn(2, 3000)),
    "any_global_pool": any_size(
        lambda x: F.adaptive_avg_pool2d(x, 1), randn(1, 3, 7, 7), randn(1, 3, 1, 300)
    ),
    "summed_scatter": case(
        lambda x, i: torch.zeros(2, 4).scatter_add(1, i, x),
        randn(2, 9),
        integers(2, 9, high=4, dtype=torch.int64),
    ),
    "size_from_data": case(lambda x: x[x > 0].fmod(0.3).sin(), randn(20)),
}
test_on_a_device = checked_on_gpu(CASES)


@pytest.mark.parametrize("name", CASES)
def test_the_interpreter_runs_the_grid(name):
    replace(CASES[name], backends=["grid"]).check()


@needs_cc
@pytest.mark.parametrize("name", CASES)
def test_kernels_and_launches_on_an_emulated_device(name):
    replace(CASES[name], backends=["emulated"]).check()


def assemble(ptx, folder):
    pathfinder = pytest.importorskip("cuda.pathfinder")
    if not (ptxas := pathfinder.find_nvidia_binary_utility("ptxas")):
        pytest.skip("needs ptxas")
    (folder / "k.ptx").write_text(ptx)
    for architecture in ("sm_80", "sm_90"):
        command = [ptxas, "-v", f"-arch={architecture}", "k.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}


@pytest.mark.parametrize("name", workloads.KERNELS)
def test_ptxas_assembles_each_workload_without_spills(name, tmp_path):
    assemble(torchloom.lower(*workloads.KERNELS[name](), to="ptx"), tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_ptxas_assembles_each_case_without_spills(name, tmp_path):
    exported = capture(CASES[name].function, CASES[name].inputs, CASES[name].dynamic)
    assemble(torchloom.lower(exported, to="ptx"), tmp_path)


def test_arithmetic_rounds_as_on_the_cpu():
    ptx = torchloom.lower(lambda x, y: (x * y + x).sqrt() / y, (randn(9), randn(9)), to="ptx")
    assert re.findall(r"(\w+\.\w+)\.f32", ptx) == ["mul.rn", "add.rn", "sqrt.rn", "div.rn"]
