"""Exported detectors, compiled whole, against ONNX Runtime."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from onnx_harness import assert_close, onnx_runtime, random, run

import torchloom

pytest.importorskip("torchvision")

from tiny_detectors import detector

WITHOUT_TORCH = """
import sys; sys.modules.update(torch=None, xdsl=None, onnx=None)
import numpy as np, torchloom
np.savez("results.npz", *torchloom.load("model.loom")(np.load("image.npy")))"""


def photo(height, width):
    return random(3, height, width) * np.float32(0.4)


def export(model, image, folder, opset, is_dynamic):
    """As torchvision's own tests do."""
    path = folder / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            ([image],),
            path,
            dynamo=False,
            opset_version=opset,
            input_names=["image"],
            dynamic_axes={"image": {1: "height", 2: "width"}} if is_dynamic else None,
        )
    return path


@pytest.mark.parametrize(
    ("name", "options", "opset", "is_dynamic"),
    [
        ("ssdlite", {"classes": 10, "threshold": 0.15}, 11, True),  # Its loop is rolled up.
        ("faster_rcnn", {}, 18, False),
        ("rcnn", {"least_proposal": 0.0}, 11, True),
        ("retinanet", {}, 18, True),
        ("fcos", {}, 11, False),
    ],
)
def test_detector(name, options, opset, is_dynamic, tmp_path):
    model = detector(name, **options)
    path = export(model, torch.tensor(photo(80, 100)), tmp_path, opset, is_dynamic)
    program = torchloom.compile(path)
    for image in [photo(80, 100), *[photo(120, 80)] * is_dynamic]:
        results = run(program, [image])
        assert len(results[0]) > 2
        assert_close(results, onnx_runtime(path, [image]))

    blank = [np.zeros_like(image)]
    assert [x.shape for x in run(program, blank)] == [(0, *x.shape[1:]) for x in results]
    if name != "faster_rcnn":  # That one has no proposals either, on which ONNX Runtime fails.
        assert_close(run(program, blank), onnx_runtime(path, blank))

    program.save(tmp_path / "model.loom")
    np.save(tmp_path / "image.npy", image)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, check=True)
    with np.load(tmp_path / "results.npz") as loaded:
        assert_close(list(loaded.values()), results, tolerance=0)
