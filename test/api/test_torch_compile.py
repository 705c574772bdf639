import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, randn
from torch import nn

from torchloom.program import Program


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The programs that were called."""
    torch.compiler.reset()
    torch.manual_seed(0)
    called, call = [], Program.__call__

    def counted(self, *args):
        result = call(self, *args)
        called.append(self)
        return result

    monkeypatch.setattr(Program, "__call__", counted)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchloom")
        yield called


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AvgPool2d(2)
    )


def test_the_back_end_is_found_without_an_import():
    code = "import torch; print(torch.compile(lambda x: x + 1, backend='torchloom')(torch.ones(1)))"
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert output.stdout == "tensor([2.])\n"


@torch.no_grad()
def test_new_sizes_and_new_weights(calls):
    model = network().eval()
    compiled = torch.compile(model, backend="torchloom")
    for size in (8, 10, 13, 21):
        model[0].weight.data.add_(1)
        assert_same(compiled(randn(2, 3, size, 9)), model(randn(2, 3, size, 9)))
    assert (len(calls), len(set(calls))) == (4, 3)


@torch.no_grad()
def test_what_we_lack_runs_in_eager_with_one_warning(calls):
    def function(x):
        spectrum = torch.fft.rfft(F.avg_pool2d(x, 2)).abs()
        return F.interpolate(torch.special.bessel_j0(spectrum), scale_factor=2), x + 1

    compiled, x = torch.compile(function, backend="torchloom"), randn(1, 2, 8, 12)
    with pytest.warns(UserWarning, match="run in eager: .*fft.*bessel_j0") as caught:
        results = [compiled(x), compiled(x)]
    assert_same(results, [function(x)] * 2)
    assert (len(caught), len(calls)) == (1, 4)


def gradients(function, model, x):
    return torch.autograd.grad(function(x).square().sum(), [x, *model.parameters()])


def test_gradients_are_not_lost(calls):
    model, x = network().eval(), randn(2, 3, 8, 9).requires_grad_()
    assert_same(
        gradients(torch.compile(model, backend="torchloom"), model, x), gradients(model, model, x)
    )
    assert len(calls) == 1


def test_training_runs_in_eager_and_updates_the_state():
    ours, x = network(), randn(2, 3, 8, 9).requires_grad_()
    (theirs := network()).load_state_dict(ours.state_dict())
    with pytest.warns(UserWarning, match="runs in eager"):
        actual = gradients(torch.compile(ours, backend="torchloom"), ours, x)
    assert_same((actual, ours.state_dict()), (gradients(theirs, theirs, x), theirs.state_dict()))


@torch.no_grad()
def test_weights_are_compiled_in_until_one_changes_unannounced(calls):
    model, x = network().eval(), randn(1, 3, 8, 8)
    compiled = torch.compile(model, backend="torchloom")
    assert_same(compiled(x), model(x), layout=False)
    assert repr(calls[-1]).count("float32") == 2  # the image and the result
    model[1].running_mean.data[0] = -5  # This does not count as a new version.
    assert_same(compiled(x), model(x), layout=False)
    assert calls[-1] is not calls[0]


@torch.no_grad()
def test_state_changes_once_for_each_call_and_stays_resizable():
    model, x = network(), randn(2, 3, 8, 8)
    compiled = torch.compile(model, backend="torchloom")
    with pytest.warns(UserWarning, match="runs in eager") as caught:
        compiled(x), compiled(x)
    assert (model[1].num_batches_tracked, len(caught)) == (2, 1)
    assert_same(torch.compile(model.eval(), backend="torchloom")(x), model(x), layout=False)
    assert model[0].weight.untyped_storage().resizable()
