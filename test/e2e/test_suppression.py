import math

import torch
from harness import case, checked, integers, randn
from torchvision.ops import batched_nms, nms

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


SUPPRESSION = {
    "any count": case(
        at_thresholds(0.3),
        *scattered(50),
        dynamic=(ANY, ANY),
        also=[*map(scattered, (0, 1, 2, 16, 17)), on_a_grid(70), spoiled(90)],
    ),
    "no boxes": case(at_thresholds(0.5), *scattered(0)),
    "one box": case(at_thresholds(0.5), *scattered(1)),
    # As float32, 0.3 and 1/3 round up, and 0.7 rounds down.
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
