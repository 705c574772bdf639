import math
import re
import warnings

import pytest
import torch
from harness import assert_same, case, checked, integers, memory_cap, randn
from torchvision.ops import batched_nms, nms

import torchloom

ANY = {0: torch.export.Dim.DYNAMIC}


def scattered(count, spread=30, dtype=torch.float32, seed=0):
    """Boxes around the origin, and scores that all differ."""
    corners, sizes = randn(count, 2, seed=seed) * spread, randn(count, 2, seed=seed + 1).abs() * 30
    scores = randn(count, seed=seed).argsort() / max(count, 1)
    return torch.cat([corners, corners + sizes], 1).to(dtype), scores.to(dtype)


def on_a_grid(count, dtype=torch.float32):
    """Many are equal, flat or inverted, many scores tie, and many overlaps are simple fractions."""
    corners = integers(count, 2, high=4, dtype=dtype)
    sizes = integers(count, 2, low=-1, high=6, dtype=dtype, seed=1)
    return torch.cat([corners, corners + sizes], 1), integers(count, low=-2, high=3, dtype=dtype)


def spoiled(count):
    boxes, scores = scattered(count, spread=5)
    for n, value in enumerate([math.nan, math.inf, -math.inf, 3e38, -0.0]):
        boxes.view(-1)[n::31], scores[n::17] = value, value
    return boxes, scores


def with_classes(boxes, scores, classes=3, dtype=torch.int64):
    return boxes, scores, integers(len(boxes), low=-1, high=classes - 1, dtype=dtype)


def at_thresholds(*thresholds):
    return lambda boxes, scores: [nms(boxes, scores, threshold) for threshold in thresholds]


def by_class(boxes, scores, classes):
    return batched_nms(boxes, scores, classes, 0.3)


def under_autocast(boxes, scores, classes):
    with torch.autocast("cpu"):
        return nms(boxes, scores, 0.3), by_class(boxes, scores, classes)


def side_by_side(count):
    """No two overlap, so every box is compared with all before it."""
    corners = torch.stack([torch.arange(count) % 300, torch.arange(count) // 300], 1).float()
    return torch.cat([corners, corners + 1], 1), randn(count)


SUPPRESSION = {
    "any count": case(
        at_thresholds(0.3),
        *scattered(50),
        dynamic=(ANY, ANY),
        also=[*map(scattered, (0, 1, 2, 16, 17)), on_a_grid(70), spoiled(90)],
    ),
    "no boxes": case(at_thresholds(0.5), *scattered(0)),
    "one box": case(at_thresholds(0.5), *scattered(1)),
    # An overlap of 3/10 or 1/3 rounds up in float32, and so is above the same double.
    "at the threshold": case(
        at_thresholds(0.5, 0.3, 1 / 3, 0.0, -1.0, 1.0), *on_a_grid(200), backends=["native"]
    ),
    "float64": case(at_thresholds(1 / 3), *on_a_grid(60, torch.float64)),
    "few by class": case(by_class, *with_classes(*scattered(60))),
    "none by class": case(by_class, *with_classes(*scattered(0))),
    "many by class": case(by_class, *with_classes(*scattered(1100)), backends=["native"]),
    "any count by class": case(
        by_class,
        *with_classes(*scattered(50)),
        dynamic=(ANY, ANY, ANY),
        also=[
            *(with_classes(*scattered(count)) for count in (0, 1, 1000, 1001)),
            *(with_classes(*inputs) for inputs in (on_a_grid(300), spoiled(90))),
            with_classes(*scattered(3000), classes=900),
        ],
        backends=["native"],
    ),
    "float classes": case(
        by_class,
        *scattered(1100, dtype=torch.float64),
        torch.tensor([0.5, math.nan, 0.0, -0.0]).repeat(275),
        backends=["native"],
    ),
    "autocast": case(
        under_autocast, *with_classes(*scattered(99, dtype=torch.bfloat16), 40), backends=["native"]
    ),
    "after a threshold": case(
        lambda boxes, scores: boxes[scores > 0.5][
            nms(boxes[scores > 0.5], scores[scores > 0.5], 0.2)[:5]
        ],
        *scattered(40),
        also=[(scattered(40)[0], torch.zeros(40))],
        backends=["native"],
    ),
}

test_suppression = checked(SUPPRESSION)


def test_the_two_ways_of_batched_nms_differ_where_ours_changes():
    """Shifted by a class, the second box lands on the first."""
    boxes = torch.tensor([[0.0, 0, 9, 9], [-10, -10, -1, -1]] + [[0.0] * 4] * 999)
    inputs = boxes, -torch.arange(1001.0), (torch.arange(1001) == 1).long()
    program = torchloom.compile(by_class, inputs, dynamic_shapes=(ANY, ANY, ANY))
    few = [x[:1000] for x in inputs]
    assert 1 not in program(*few) and 1 in program(*inputs)
    assert_same([program(*few), program(*inputs)], [by_class(*few), by_class(*inputs)])


def test_ties_among_many_boxes_keep_their_order():
    """torchvision ends with a sort that is not stable."""
    _, scores, _ = inputs = with_classes(*on_a_grid(1100))
    kept = by_class(*inputs).sort().values
    expected = kept[scores[kept].argsort(descending=True, stable=True)]
    assert_same(torchloom.compile(by_class, inputs)(*inputs), expected)


def test_memory_is_linear_in_the_boxes():
    inputs = side_by_side(100_000)
    program = torchloom.compile(lambda *x: nms(*x, 0.5), inputs, threads=1)
    with memory_cap(64 << 20):  # One bit for each pair would take 600 MB.
        kept = program(*inputs)
    assert_same(kept, inputs[1].argsort(descending=True, stable=True))


def test_torch_mlirs_text(tmp_path):
    text = """func.func @main(%b: !torch.vtensor<[?,4],f32>, %s: !torch.vtensor<[?],f32>,
        %t: !torch.float) -> !torch.vtensor<[?],si64> {
      %0 = torch.torchvision.nms %b, %s, %t : !torch.vtensor<[?,4],f32>, !torch.vtensor<[?],f32>,
        !torch.float -> !torch.vtensor<[?],si64>
      return %0 : !torch.vtensor<[?],si64>
    }"""
    (path := tmp_path / "m.mlir").write_text(text)
    program, (boxes, scores) = torchloom.compile(path), on_a_grid(70)
    for threshold in (0.1, 0.5):
        assert_same(program(boxes, scores, threshold), nms(boxes, scores, threshold))
    with pytest.raises(torchloom.InputError, match="scores must have shape"):
        program(boxes, scores[1:], 0.5)


def test_an_exported_file(tmp_path):
    class Suppress(torch.nn.Module):
        def forward(self, boxes, scores, classes):
            return nms(boxes, scores, 0.3), by_class(boxes, scores, classes)

    inputs = with_classes(*scattered(50))
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(Suppress(), inputs), path := tmp_path / "m.pt2")
    assert_same(torchloom.compile(path)(*inputs), Suppress()(*inputs))


@pytest.mark.parametrize(
    ("boxes", "scores", "message"),
    [
        (randn(5, 4).half(), randn(5).half(), "boxes must be one of float32, float64"),
        (randn(5, 4), randn(5).double(), "scores must be float32 as the boxes are"),
    ],
)
def test_what_torchvision_refuses(boxes, scores, message):
    with pytest.raises(torchloom.CompileError, match=re.escape(message)):
        torchloom.compile(at_thresholds(0.5), (boxes, scores))
