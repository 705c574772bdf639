import math

import pytest
import torch
from harness import case, checked, randn

import torchloom

X = randn(4, 5, 9)
NONE_AND_ALL = [(-X.abs(),), (X.abs(),)]


def for_any_count(function, backends=("native",)):
    return case(function, X, also=NONE_AND_ALL, backends=backends)


def assigned(x):
    y, mask = x.clone(), x[:, :, 0] > 0
    y[x > 0] = x[x > 0] * 2
    y[mask] = x[0, 0]
    y[:, mask[0]] += 1
    return y


def detections(boxes, scores):
    is_kept = scores > 0.5
    best, order = scores[is_kept].sort(descending=True)
    return boxes[is_kept][order] * 2, best.sum(), best.shape[0]


MASKS = {
    "product_with_chosen_rows": for_any_count(lambda x: x[0] @ x[1][x[1, :, 0] > 0].T),
    "nonzero": for_any_count(lambda x: x.relu().nonzero(), ("native", "interpreter", "linalg")),
    "nonzero of NaN and zeros": case(torch.nonzero, torch.tensor([0, math.nan, -0.0, 1e-45])),
    "nonzero of nothing": case(torch.nonzero, randn(3, 0)),
    "nonzero_static": for_any_count(lambda x: torch.nonzero_static(x > 0, size=99, fill_value=-7)),
    "nonzero_static past the end": case(lambda x: torch.nonzero_static(x > 0, size=50), X[0]),
    "where": for_any_count(lambda x: (*torch.where(x > 0), *(x.sum() > 0).nonzero(as_tuple=True))),
    "masked_select": for_any_count(lambda x: x.masked_select(x[0] > 0)),
    "index": for_any_count(lambda x: (x[x > 0], x[:, x[0] > 0], x[x[..., 0] > 0, 1:3])),
    "beside an index": for_any_count(lambda x: x[torch.tensor([[1], [0]]), :, x[0, 0] > 0]),
    "assignment": for_any_count(assigned),
    "dynamic": case(
        lambda x: (x[x > 0], x.relu().nonzero()),
        X,
        dynamic=({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},),
        also=[(randn(2, 5, 70),), (randn(0, 5, 3),)],
        backends=["native"],
    ),
    "detections": case(
        detections,
        randn(25_200, 4),
        torch.linspace(0, 1, 25_200).roll(999) ** 9,
        backends=["native"],
    ),
}

test_masks = checked(MASKS)


def test_a_mask_of_another_size_is_an_input_error():
    any_length = {0: torch.export.Dim.AUTO}
    program = torchloom.compile(
        lambda x, mask: x[mask], (randn(5), randn(5) > 0), dynamic_shapes=(any_length, any_length)
    )
    with pytest.raises(torchloom.InputError):
        program(randn(5), randn(4) > 0)
