"""Networks as both of PyTorch's exporters write them, against ONNX Runtime."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from onnx_harness import assert_close, onnx_runtime, random, run
from onnx_networks import exported
from torch import nn

import torchloom


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.deep = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU())
        self.head = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(16, 8, 3), nn.PixelShuffle(2))

    def forward(self, x):
        near = self.stem(x)
        far = F.interpolate(self.deep(near), near.shape[2:], mode="bilinear")
        gated = near * F.adaptive_avg_pool2d(near, 1).sigmoid()
        return self.head(torch.cat([gated, far], 1)).softmax(1)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(1, 1, 16))
        self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        q, k, v = self.mix(self.norm(x)).reshape(*x.shape[:2], 3, 2, 8).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
        return F.gelu(x + attended)[:, 0]


@pytest.mark.parametrize(
    ("network", "exporter", "opset", "is_dynamic"),
    [
        (Segmenter, "script", 11, True),
        (Segmenter, "dynamo", 21, False),
        (Transformer, "script", 14, False),
        (Transformer, "dynamo", 18, True),
        (Transformer, "dynamo", 23, False),
    ],
)
def test_network(network, exporter, opset, is_dynamic, tmp_path):
    torch.manual_seed(0)
    images = [random(2, 3, 24, 32), random(3, 3, 20, 12)][: 1 + is_dynamic]
    axes = {0: "batch", 2: "height", 3: "width"} if is_dynamic else None
    path = exported(network(), [torch.tensor(images[0])], tmp_path, exporter, opset, axes)
    program = torchloom.compile(path)
    assert ("?" in repr(program)) == is_dynamic
    for x in images:
        assert_close(run(program, [x]), onnx_runtime(path, [x]))


def test_the_text_of_torch_mlirs_importer(tmp_path):
    if not (importer := shutil.which("torch-mlir-import-onnx", path=Path(sys.executable).parent)):
        pytest.skip("needs torch-mlir")
    x = random(2, 3, 24, 32)
    path = exported(Transformer(), [torch.tensor(x)], tmp_path, "script", 17)
    subprocess.run([importer, path, "-o", text := tmp_path / "model.mlir"], check=True)
    assert_close(run(torchloom.compile(text), [x]), onnx_runtime(path, [x]))
