"""Networks as ONNX Runtime's quantizer writes them, and as torch-mlir then prints them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_harness import onnx, onnx_runtime, run
from onnx_networks import exported
from torch import nn

import torchloom

quantization = pytest.importorskip("onnxruntime.quantization")
quantizing = pytest.importorskip("quantizing", reason="needs scikit-image and torchvision")
Type, QOPERATOR = quantization.QuantType, {"quant_format": quantization.QuantFormat.QOperator}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
        self.head = nn.Linear(16 * 4, 40)

    def forward(self, x):
        return self.head(F.max_pool2d(self.stem(x), 10).flatten(1))


class Mixed(nn.Module):
    """It has each layer for which the quantizer writes an operator of its own."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.depthwise = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6())
        self.pool = nn.Sequential(nn.AvgPool2d(3, 1, 1, False, False), nn.Conv2d(16, 8, 1))
        self.row = nn.Sequential(nn.Conv2d(16, 8, (1, 7), padding=(0, 3)), nn.LeakyReLU(0.1))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Sigmoid())
        self.mix, self.head = nn.Linear(16, 12, bias=False), nn.Linear(16, 40)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.depthwise(x)
        x = torch.cat([self.pool(x), self.row(x)], 1)
        x = x * self.gate(x)
        larger = F.pad(F.interpolate(x, scale_factor=2.0), (1, 0, 0, 2))
        scores = self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))
        return scores, self.mix(larger.permute(0, 2, 3, 1)), (4 * x).softmax(1)


def images(seed, count=3, side=20):
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(seed))


def written(network, folder, options, axes=None):
    """The float model and the quantized one. Without options, it is quantized dynamically."""
    torch.manual_seed(0)
    source, path = exported(network(), [images(0)], folder, "script", 17, axes), folder / "q.onnx"
    if options is None:
        quantization.quantize_dynamic(source, path, weight_type=Type.QUInt8)
    else:
        quantizing.quantize(source, path, [images(0)], **options)
    return source, path


def assert_near(program, source, path, x):
    """We must be much nearer to ONNX Runtime's result than that is to the float model's."""
    inputs = [x.numpy()]
    results = run(program, inputs), onnx_runtime(path, inputs), onnx_runtime(source, inputs)
    for ours, theirs, exact in zip(*results, strict=True):
        error, noise = (np.linalg.norm(y - theirs) / np.linalg.norm(theirs) for y in (ours, exact))
        assert error < noise / 4 < 0.05


UNSIGNED = {"activation_type": Type.QUInt8}
# Seven bits keep ONNX Runtime's own sums from saturating on a processor without VNNI.
NARROW = {"reduce_range": True}
FORMS = {
    "QDQ": {"per_channel": True},
    "QDQ unsigned": UNSIGNED | {"weight_type": Type.QUInt8},
    "QDQ with float weights": {"extra_options": {"AddQDQPairToWeight": True}},
    "QDQ 16 bits": {"activation_type": Type.QUInt16, "per_channel": True},
    "QDQ 16 bits of ONNX Runtime's": {
        "activation_type": Type.QInt16,
        "extra_options": {"UseQDQContribOps": True},
    },
    "QOperator": QOPERATOR | NARROW | {"per_channel": True},
    "QOperator unsigned": QOPERATOR | UNSIGNED | {"weight_type": Type.QUInt8},
    "QOperator mixed": QOPERATOR | UNSIGNED | NARROW | {"per_channel": True},
    "dynamic": None,
}


@pytest.mark.parametrize("form", FORMS)
def test_form(form, tmp_path):
    source, path = written(Mixed, tmp_path, FORMS[form])
    if form.startswith("QOperator"):
        kinds = "Conv MatMul Add Mul AveragePool GlobalAveragePool Concat Sigmoid LeakyRelu Softmax"
        operators = {node.op_type for node in onnx.load(path).graph.node}
        assert operators > {"QGemm", *(f"QLinear{kind}" for kind in kinds.split())}
    assert_near(torchloom.compile(path), source, path, images(1))


@pytest.mark.parametrize("form", ["QDQ", "QOperator mixed", "dynamic"])
def test_any_size(form, tmp_path):
    source, path = written(Mixed, tmp_path, FORMS[form], {0: "batch", 2: "height", 3: "width"})
    program = torchloom.compile(path)
    for x in images(1), images(2, count=2, side=27):
        assert_near(program, source, path, x)


TO_ATEN = "--torch-onnx-to-torch-backend-pipeline"


@pytest.mark.parametrize(
    ("form", "passes", "word"),
    [
        ("QOperator mixed", [], '"onnx.QGemm"'),
        ("QDQ", [TO_ATEN], "_make_per_channel_quantized_tensor"),
        ("QDQ unsigned", [TO_ATEN, "--torch-fuse-quantized-ops"], "dequantize.tensor"),
        ("dynamic", [TO_ATEN], "!torch.quint8"),
    ],
)
def test_the_text_of_torch_mlir(form, passes, word, tmp_path):
    folder, text = Path(sys.executable).parent, tmp_path / "model.mlir"
    if not (importer := shutil.which("torch-mlir-import-onnx", path=folder)):
        pytest.skip("needs torch-mlir")
    source, path = written(Classifier, tmp_path, FORMS[form])
    subprocess.run([importer, path, "-o", text], check=True)
    command = [folder / "torch-mlir-opt", *passes, text]
    text.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    assert word in text.read_text()
    assert_near(torchloom.compile(text), source, path, images(1))


@pytest.mark.parametrize("form", ["QDQ", "QOperator mixed"])
def test_a_trained_network_gives_the_same_top_class(form, tmp_path):
    timm = pytest.importorskip("timm")
    try:
        network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"cannot download the weights: {error}")
    photos, source, path = quantizing.photos(224), tmp_path / "float.onnx", tmp_path / "q.onnx"
    quantizing.export(network, photos[0], source)
    quantizing.quantize(source, path, photos, **FORMS[form])
    program, classes = torchloom.compile(path), []
    for x in photos:
        [ours], [theirs] = run(program, [x.numpy()]), onnx_runtime(path, [x.numpy()])
        classes.append(int(ours.argmax()))
        assert theirs[0, classes[-1]] == theirs.max()  # Scores of 8 bits may tie.
    assert classes[0] in range(281, 286) and classes[1] == 967  # a cat, and an espresso
