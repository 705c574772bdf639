"""Resizes and pools that PyTorch exports, or that torch-mlir has converted from ONNX."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from onnx_harness import assert_close, random, run
from onnx_networks import exported
from onnx_trials import Node
from torch import nn
from torch.nn.functional import interpolate

import torchloom
from torchloom.dialects.printer import to_text
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def resizing(mode, **options):
    return Calling(partial(interpolate, mode=mode, **options))


LAYERS = {
    "nearest": resizing("nearest", scale_factor=2),
    "nearest_to_size": resizing("nearest", size=(31, 47)),
    "bilinear": resizing("bilinear", scale_factor=2),
    "bilinear_to_size": resizing("bilinear", size=(9, 31)),
    "bicubic_corners": resizing("bicubic", size=(31, 47), align_corners=True),
    "average": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "max": nn.MaxPool2d(3, 2, 1),
    "global": nn.AdaptiveAvgPool2d(1),
}


def windows_in(*model):
    """What decides the schedule: each `loom.separable` with its combiner and axes."""
    module, _ = import_entry(*model, None)
    pipelines.run(module, "convert-torch-onnx-to-torch", pipelines.TO_LOOM)
    return re.findall(r"loom\.separable.*? ins", to_text(module))


@pytest.mark.parametrize("name", LAYERS)
def test_an_export_has_the_result_and_the_schedule_of_its_layer(name, tmp_path):
    layer, x = LAYERS[name], torch.from_numpy(random(1, 3, 16, 20))
    path = exported(layer, [x], tmp_path, "torchscript", 17)
    assert_close(run(torchloom.compile(path), [x.numpy()]), [layer(x).numpy()])
    assert windows_in(path, None) == windows_in(layer, (x,))


def test_torch_mlirs_doubled_lists_mean_onnxs_pools():
    image, row = random(1, 2, 7, 9), random(1, 2, 9)
    window = {"kernel_shape": [3, 3], "pads": [2, 0, 1, 1]}
    nodes = [
        Node("AveragePool", [image], {**window, "dilations": [2, 1], "strides": [1, 2]}),
        Node("AveragePool", [row], {"kernel_shape": [3], "pads": [2, 0], "count_include_pad": 1}),
        Node("MaxPool", [image], {**window, "strides": [1, 2]}),
    ]
    program = torchloom.compile(Path(__file__).parent / "inputs" / "doubled_lists.mlir")
    assert_close(run(program, [image, row]), [node.reference()[0] for node in nodes])
