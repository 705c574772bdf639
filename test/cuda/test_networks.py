"""The benchmark's networks on a GPU. `--all` runs each in each dtype, and so does a real device."""

import copy
import shutil

import devices
import pytest
import torch
import workloads
from harness import tensors_of

DTYPES = torch.float32, torch.float16, torch.bfloat16
USUAL = {
    ("diffusion_up", torch.float16),
    ("yolox_neck", torch.bfloat16),
    ("resnet18", torch.float32),
}


def error_of(results, exact):
    pairs = zip(tensors_of(results), tensors_of(exact), strict=True)
    return max(((x.cpu().float() - y).abs().max() / y.abs().max()).item() for x, y in pairs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", workloads.MODELS)
@torch.no_grad()
def test_a_network_is_as_exact_as_in_eager(name, dtype, request):
    is_real = devices.chosen == "cuda"
    if not (is_real or request.config.getoption("all") or (name, dtype) in USUAL):
        pytest.skip("needs --all")
    if not (is_real or shutil.which("cc")):
        pytest.skip("the emulator needs a C compiler")
    torch.manual_seed(0)
    model, inputs = workloads.MODELS[name]()
    model, inputs = model.to(dtype), tuple(x.to(dtype) for x in inputs)
    exact = copy.deepcopy(model).float()(*(x.float() for x in inputs))
    ours = devices.compile_for("cuda" if is_real else "emulated", model, inputs)(*inputs)
    place = "cuda" if is_real else "cpu"
    theirs = model.to(place)(*(x.to(place) for x in inputs))
    assert [x.dtype for x in tensors_of(ours)] == [x.dtype for x in tensors_of(theirs)]
    assert error_of(ours, exact) <= max(2 * error_of(theirs, exact), 1e-4)
