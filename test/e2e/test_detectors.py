"""torchvision's detectors whole, and the parts of them that loop over boxes."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from from_c import c_function
from harness import ANY_SIZE, assert_same, case, checked, randn, tensors_of
from tiny_detectors import detector
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints, paste_masks_in_image
from torchvision.ops import MultiScaleRoIAlign

import torchloom

DYNAMIC = torch.export.Dim.DYNAMIC
ANY_COUNT, ANY_IMAGE = {0: DYNAMIC}, {1: DYNAMIC, 2: DYNAMIC}
BOXES = torch.tensor(
    [
        [3.2, 4.7, 25.9, 17.1],
        [-6.5, -3.0, 48.0, 36.4],  # over every border
        [10.3, 9.8, 10.4, 9.9],
        [8.0, 5.0, 14.9, 11.9],  # It needs no resize.
        [20.5, 22.5, 12.5, 6.5],  # inverted
    ]
)


def image(height, width):
    return randn(3, height, width) * 0.4


def counts(detections):
    return [len(x["boxes"]) for x in detections]


def pasted(masks, boxes, canvas):
    return paste_masks_in_image(masks, boxes, canvas.shape)


def pooled(pool):
    return lambda maps, boxes: pool(maps, boxes, [(60, 75), (64, 50)])


def pyramid(height, width):
    return {
        name: randn(2, 3, height >> n, width >> n) for name, n in (("a", 2), ("b", 3), ("c", 4))
    }


PARTS = {
    "pasted masks": case(
        pasted,
        randn(5, 1, 7, 7),
        BOXES,
        torch.empty(30, 40),
        dynamic=(ANY_COUNT, ANY_COUNT, {0: DYNAMIC, 1: DYNAMIC}),
        also=[(randn(n, 1, 7, 7), BOXES[:n], torch.empty(51, 23)) for n in (0, 1, 4)],
    ),
    "pasted masks of no place": case(
        lambda masks, boxes: paste_masks_in_image(masks, boxes, (9, 12), padding=2),
        randn(2, 1, 4, 4, dtype=torch.float64),
        torch.tensor([[math.nan, 1, 5, 6], [12.5, 2, 12.6, 7]]),
    ),
    "keypoints": case(
        heatmaps_to_keypoints,
        randn(5, 3, 8, 8),
        BOXES * 0.8,
        dynamic=(ANY_COUNT, ANY_COUNT),
        also=[(randn(n, 3, 8, 8), BOXES[:n]) for n in (0, 1)],
    ),
    "pool over levels": case(
        pooled(MultiScaleRoIAlign(["a", "b", "c"], (2, 3), 2, canonical_scale=40)),
        pyramid(64, 80),
        [BOXES, torch.tensor([[30.0, 2, 10, 20], [1, 1, 20, 30]])],  # One has a negative area.
        dynamic=(dict.fromkeys("abc", ANY_SIZE), [ANY_COUNT] * 2),
        also=[(pyramid(96, 48), [BOXES[:m], BOXES[:n]]) for m, n in ((0, 0), (0, 1), (3, 0))],
    ),
    "pool of one level": case(
        pooled(MultiScaleRoIAlign(["b"], 2, 0)), pyramid(64, 80), [BOXES] * 2
    ),
}

test_parts = pytest.mark.filterwarnings("ignore:Truncating the start")(checked(PARTS))


def test_a_mask_that_eager_cannot_paste_is_refused():
    inputs = randn(1, 1, 7, 7), torch.tensor([[50.0, 5, 90, 20]]), torch.empty(30, 40)
    with pytest.raises(RuntimeError):
        pasted(*inputs)
    with pytest.raises(torchloom.InputError, match="a box lies wholly outside the image"):
        torchloom.compile(pasted, inputs)(*inputs)


@pytest.mark.parametrize("name", ["ssd", "retinanet", "fcos"])
def test_a_detector_takes_any_size(name):
    model = detector(name)
    program = torchloom.compile(model, ([image(50, 70)],), dynamic_shapes=([ANY_IMAGE],))
    for x in (image(50, 70), image(90, 33), image(64, 64), image(40, 150), torch.zeros(3, 45, 60)):
        assert_same(program([x]), expected := model([x]))
        assert any(counts(expected)) == bool(x.any())


TWO_IMAGES = [image(50, 70), image(61, 45)]


def with_some_black(model):
    """Lists of two images, and what `model` finds in them."""
    for shown in ([False, False], [True, True], [False, True]):
        images = [x * is_shown for x, is_shown in zip(TWO_IMAGES, shown)]
        expected = model(images)
        assert list(map(bool, counts(expected))) == shown
        yield images, expected


def test_a_detector_takes_images_of_different_sizes():
    program = torchloom.compile(model := detector("ssdlite"), (TWO_IMAGES,))
    for images, expected in with_some_black(model):
        assert_same(program(images), expected)


def test_a_detector_runs_from_c(tmp_path):
    text = torchloom.lower(model := detector("rcnn"), (TWO_IMAGES,), to="torch")
    (path := tmp_path / "model.mlir").write_text(text)
    with c_function(path) as from_c:
        for images, expected in with_some_black(model):
            assert_same(from_c(*images), tensors_of(expected), layout=False)


WITHOUT_TORCH = """
import sys, numpy, torchloom
_, found = torchloom.load("model.loom")(list(numpy.load("images.npz").values()))
assert "torch" not in sys.modules
numpy.savez("found.npz", **found)"""


def test_several_images_each_take_any_size_also_without_torch(tmp_path):
    model = detector("rcnn")
    program = torchloom.compile(model, (TWO_IMAGES,), dynamic_shapes=([ANY_IMAGE] * 2,))
    for images, expected in with_some_black(model):
        assert_same(program(images), expected)
    for images in ([image(64, 64)] * 2, [image(90, 33), image(40, 150)]):
        assert_same(program(images), expected := model(images))
        assert all(counts(expected))
    assert {"masks", "keypoints"} < set(expected[1])

    program.save(tmp_path / "model.loom")
    np.savez(tmp_path / "images.npz", *images)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, check=True)
    found = {name: torch.from_numpy(y) for name, y in np.load(tmp_path / "found.npz").items()}
    assert_same(found, expected[1])
