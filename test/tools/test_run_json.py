"""`torchloom run`: results as JSON, and models that take a list of images."""

import enum
import json
from collections import namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from model_files import passing
from PIL import Image
from torchvision.ops import nms

import torchloom

PHOTO = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)
Pair = namedtuple("Pair", ["first", "second"])


class Kind(enum.Enum):
    CAT = 1


def read(path):
    """As a strict parser would."""
    return json.loads(Path(path).read_text("utf-8"), parse_constant=pytest.fail)


def detect(images):
    """Each red enough pixel is a box."""
    found = []
    for image in images:
        rows, columns = torch.where(image[0] > 0.5)
        boxes = torch.stack([columns, rows, columns + 3, rows + 3], 1).float()
        kept = nms(boxes, scores := image[1, rows, columns], 0.3)
        found.append({"boxes": boxes[kept], "scores": scores[kept], "labels": rows[kept]})
    return found


def assert_detected(path, *photos):
    expected = detect([torch.from_numpy(photo).permute(2, 0, 1) / 255 for photo in photos])
    assert [list(objects) for objects in read(path)] == [list(objects) for objects in expected]
    for ours, theirs in zip(read(path), expected):
        for name, x in theirs.items():
            assert torch.tensor(ours[name], dtype=x.dtype).tolist() == x.tolist()


def save_detector(count):
    any_size = {1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    images = [torch.rand(3, 5, 9) for _ in range(count)]
    torchloom.compile(detect, (images,), dynamic_shapes=([any_size] * count,)).save("m.loom")


def test_a_list_of_images_gives_a_list_of_dicts(command):
    save_detector(2)
    Image.fromarray(PHOTO).save("a.png")
    Image.fromarray(black := np.zeros((4, 4, 3), np.uint8)).save("b.png")
    assert "out.json: result_1_boxes = float32[0, 4]" in command(
        "run m.loom a.png b.png -o out.json"
    )
    assert_detected("out.json", PHOTO, black)
    assert len(read("out.json")[0]["boxes"]) > 1
    command("run m.loom a.png b.png -o one.json --result result_0_labels")
    assert read("one.json") == read("out.json")[0]["labels"]
    assert "no INPUT for images[1]" in command("run m.loom a.png -o out.json", status=1)


def test_a_folder_gives_a_file_for_each_image(command):
    save_detector(1)
    Path("in").mkdir()
    for name, photo in (photos := {"a": PHOTO, "b": PHOTO[1:, ::-1].copy()}).items():
        Image.fromarray(photo).save(f"in/{name}.png")
    command("run m.loom in -o out --format json")
    for name, photo in photos.items():
        assert_detected(f"out/{name}.json", photo)


@pytest.mark.parametrize(
    ("type_", "dtype"),
    [("f16", np.float16), ("bf16", ml_dtypes.bfloat16), ("f32", np.float32), ("f64", np.float64)],
)
def test_floats_keep_their_values(command, type_, dtype):
    limits = ml_dtypes.finfo(dtype)
    x = np.array(
        [np.nan, np.inf, -np.inf, -0.0, 1 / 3, limits.max, limits.smallest_subnormal], dtype
    )
    passing(f"[7],{type_}")
    np.save("in.npy", x)
    command("run m.mlir in.npy -o out.json")
    assert read("out.json")[:3] == ["NaN", "Infinity", "-Infinity"]
    assert np.array(read("out.json"), float).astype(dtype).tobytes() == x.tobytes()


def test_numbers_are_plain(command):
    passing("[],f32", "[1],si64", "[1,1],i1", "int", "float", "bool")
    np.savez("in.npz", np.float32(0.1), [2**63 - 1], [[True]])
    command("run m.mlir in.npz -7 0.5 false -o out.json")
    assert json.dumps(read("out.json")) == f"[0.1, [{2**63 - 1}], [[true]], -7, 0.5, false]"


def test_names_stay_text(command):
    def named(x):
        odd = {1: None, "1": "007", 'é "/\n': [], "kind": Kind.CAT}
        return {"007": Pair(x + 1, {}), **odd}

    torchloom.compile(named, (torch.zeros(1),)).save("m.loom")
    np.save("in.npy", np.ones(1, np.float32))
    command("run m.loom in.npy -o out.json")
    assert read("out.json") == {
        "007": {"first": [2.0], "second": {}},
        **{"1": None, "1_": "007", 'é "/\n': [], "kind": "Kind.CAT"},
    }
