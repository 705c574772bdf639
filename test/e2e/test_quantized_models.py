"""Models as torchao's PT2E and quantization-aware training leave them."""

import subprocess
import sys
import warnings

import pytest
import torch
from harness import integers, randn
from torch import nn

import torchloom
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry
from torchloom.dynamo import variants

X, OTHER = randn(4, 3, 12, 12), randn(4, 3, 12, 12, seed=1)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise, self.head = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Linear(200, 30)

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.depthwise(x) + x).flatten(1))


@pytest.fixture(autouse=True)
def without_deprecations():
    with warnings.catch_warnings(action="ignore"):
        yield


def converted(is_dynamic=False):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    model = torch.export.export(Network().eval(), (X,)).module()
    model = pt2e.prepare_pt2e(model, x86.X86InductorQuantizer().set_global(config))
    model(X)
    model = pt2e.convert_pt2e(model)
    if "quantized_decomposed" not in model.code:
        pytest.skip("torchao's quantizer finds no layers with this release of PyTorch")
    return model


def assert_near(program, model):
    """A rare rounding may go the other way. Quantizing itself changes the result by 1%."""
    for x in X, OTHER:
        with torch.no_grad():
            ours, theirs = program(x), model(x)
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def parameters_in(model):
    """For each of our own ops, what gives its first three operands."""
    module, _ = import_entry(model, (X,), None)
    pipelines.run(module, pipelines.TO_CONTRACT)
    own = (op for op in module.walk() if getattr(op, "target", "").startswith("torchloom."))
    return [(op.target, *(getattr(x.owner, "name", "") for x in op.operands[:3])) for op in own]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e(is_dynamic):
    model = converted(is_dynamic)
    assert_near(torchloom.compile(model, (X,)), model)


def test_weights_stay_bytes_and_scales_become_literals():
    calls, literal = parameters_in(converted()), "torch.vtensor.literal"
    assert {call[2:] for call in calls} == {(literal, literal)}
    assert calls.count(("torchloom.dequantize", literal, literal, literal)) == 3


def test_under_torch_compile_the_ops_reach_us_whole(monkeypatch):
    def noting(graph, inputs, *options):
        texts.append(torchloom.lower(graph, inputs, to="torch"))
        return compile_quietly(graph, inputs, *options)

    def function(x):
        faked = torch.fake_quantize_per_tensor_affine(model(x), 1e-4, 0, -30000, 30000)
        return faked + torch._int_mm(steps, steps.T).sum() * 0

    texts, compile_quietly = [], variants.compile_quietly
    model, steps = converted(), integers(24, 16).char()
    monkeypatch.setattr(variants, "compile_quietly", noting)
    assert_near(torch.compile(function, backend="torchloom"), function)
    [text] = texts
    assert all(name in text for name in ("dequantize_per_channel", "fake_quantize", "_int_mm"))


def test_a_saved_export_needs_no_import(tmp_path):
    model = converted()
    torch.export.save(torch.export.export(model, (X,)), tmp_path / "model.pt2")
    script = "import torchloom; torchloom.compile('model.pt2').save('model.loom')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_near(torchloom.load(tmp_path / "model.loom"), model)


def trained(version):
    """Version 0 has observers of their own, and version 1 fuses them."""
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(
        quantization.QuantStub(), *Network().stem, nn.Flatten(), nn.Linear(200, 9)
    )
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.fuse_modules_qat(model, [["1", "2", "3"]])
    model = quantization.prepare_qat(model)
    model(X)
    return model.eval(), quantization


@pytest.mark.parametrize("version", [0, 1])
def test_fake_quantizers(version):
    model, quantization = trained(version)
    with pytest.raises(torchloom.CompileError, match=["control flow", "disable_observer"][version]):
        torchloom.compile(model, (X,))
    model.apply(quantization.disable_observer)
    assert_near(torchloom.compile(model, (X,)), model)
    assert {call[2:] for call in parameters_in(model)} == {("torch.vtensor.literal",) * 2}
    model.apply(quantization.disable_fake_quant)
    assert_near(torchloom.compile(model, (X,)), model)


def test_an_export_with_fused_observers_is_left_as_it_is():
    model, quantization = trained(1)
    model.apply(quantization.disable_observer)
    exported = torch.export.export(model, (X,))
    before = str(exported.graph)
    assert_near(torchloom.compile(exported), model)
    assert str(exported.graph) == before


def test_a_scale_that_the_next_call_would_change():
    model, quantization = trained(1)
    model.apply(quantization.disable_observer)
    model[0].activation_post_process.scale *= 2
    with pytest.raises(torchloom.CompileError, match="call the model once"):
        torchloom.compile(model, (X,))
