"""Quantizes Inception v4 with ONNX Runtime, and compares: `python test/onnx/int8_inception.py`.

Its average pools read 32x384x25x25 tensors. It takes some minutes, and so is not among the tests.
"""

import tempfile
from pathlib import Path

import timm
import torch
from onnx_networks import check_quantized, exported

torch.manual_seed(0)
network = timm.create_model("inception_v4")
for layer in network.modules():
    if isinstance(layer, torch.nn.Conv2d):
        torch.nn.init.kaiming_normal_(layer.weight)  # By default the signal dies out on its way.
images = torch.randn(32, 3, 224, 224)
with tempfile.TemporaryDirectory() as folder:
    error, noise = check_quantized(exported(network, [images], Path(folder), "script", 17), images)
print(f"We differ from ONNX Runtime by {error:.2%}; quantizing changed its result by {noise:.2%}.")
