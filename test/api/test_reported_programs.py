"""Programs that users saw fail in other compilers, at their real sizes."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import workloads
from harness import assert_same, integers, randn

import torchloom

INPUTS = Path(__file__).parent / "inputs"
MEAN, STD = workloads.IMAGENET_MEAN.flatten(), workloads.IMAGENET_STD.flatten()
pytestmark = pytest.mark.parametrize("backend", ["native", "interpreter"])


def nearest(x):
    return F.interpolate(x, size=torch.Size([8, 8]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_vlm_patches(backend, dtype):
    inputs = (integers(1080, 1920, 3, dtype=dtype), MEAN, STD)
    program = torchloom.compile(workloads.vlm_patches, inputs, backend=backend)
    assert_same(program(*inputs), workloads.vlm_patches(*inputs))


@pytest.mark.parametrize("form", ["module", "function", "traced", "exported", "text"])
def test_nearest_tiny(backend, form):
    x, module = randn(1, 64, 4, 4), workloads.Lambda(nearest)
    arguments = {
        "module": lambda: (module, (x,)),
        "function": lambda: (nearest, (x,)),
        "traced": lambda: (torch.jit.trace(module, x), (x,)),
        "exported": lambda: (torch.export.export(module, (x,)),),
        "text": lambda: (str(INPUTS / "nearest_tiny.mlir"),),
    }[form]()
    assert_same(torchloom.compile(*arguments, backend=backend)(x), nearest(x), exact=True)


@pytest.mark.parametrize("form", ["module", "text"])
def test_inception_avg_pool(backend, form):
    module, inputs = workloads.KERNELS["inception_avg_pool"]()
    arguments = (module, inputs) if form == "module" else (INPUTS / "inception_avg_pool.mlir",)
    assert_same(torchloom.compile(*arguments, backend=backend)(*inputs), module(*inputs))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_halving_bfloat16(backend, mode):
    def halve(x):
        return F.interpolate(x, scale_factor=0.5, mode=mode)

    x = randn(2, 3, 240, 320, dtype=torch.bfloat16)
    actual = torchloom.compile(halve, (x,), backend=backend)(x)
    assert_same(actual, halve(x), exact=mode == "nearest")
