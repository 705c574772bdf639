"""Exported detectors, compiled whole, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from onnx_harness import assert_close, onnx_runtime, run

import torchloom

pytest.importorskip("torchvision")

from onnx_detectors import detector, export

# It normalizes to zeros, which give equal scores that are all below the threshold.
BLANK = np.float32([0.485, 0.456, 0.406])[:, None, None]
WITHOUT_TORCH = """
import sys; sys.modules.update(torch=None, xdsl=None, onnx=None)
import numpy as np, torchloom
np.savez("results.npz", *torchloom.load("model.loom")(np.load("image.npy")))"""


def photo(height, width):
    return np.random.default_rng(0).random((3, height, width), np.float32)


@pytest.mark.parametrize(
    ("name", "opset", "is_dynamic"),
    [
        ("ssdlite", 11, True),
        ("faster_rcnn", 18, False),
        ("mask_rcnn", 11, True),
        ("keypoint_rcnn", 18, False),
        ("retinanet", 18, True),
        ("fcos", 11, False),
    ],
)
def test_detector(name, opset, is_dynamic, tmp_path):
    path = export(detector(name), torch.tensor(photo(80, 100)), tmp_path, opset, is_dynamic)
    program = torchloom.compile(path)
    for image in [photo(80, 100), *[photo(131, 77)] * is_dynamic]:
        results = run(program, [image])
        assert len(results[0]) > 2
        assert_close(results, onnx_runtime(path, [image]))

    blank = [np.zeros_like(image) + BLANK]
    assert [x.shape for x in run(program, blank)] == [(0, *x.shape[1:]) for x in results]
    if name != "faster_rcnn":  # That one has no proposals either, on which ONNX Runtime fails.
        assert_close(run(program, blank), onnx_runtime(path, blank))

    program.save(tmp_path / "model.loom")
    np.save(tmp_path / "image.npy", image)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, check=True)
    with np.load(tmp_path / "results.npz") as loaded:
        assert_close(list(loaded.values()), results, tolerance=0)
