"""`unique`, `bincount` and `histc`."""

import math

import pytest
import torch
from harness import case, checked, integers, randn

import torchloom

ANY = torch.export.Dim.DYNAMIC
ROWS = ({0: ANY},)
ALL = {"return_inverse": True, "return_counts": True}
ODD = torch.tensor([math.nan, 1, 0, math.nan, math.nan, -0.0, 1, 1, -math.inf])


def labels(*shape, high=4, dtype=torch.int64):
    return integers(*shape, low=-1, high=high - 1, dtype=dtype)


def others(*shapes, **options):
    return [(labels(*shape, **options),) for shape in shapes]


test_counting = checked(
    {
        "unique": case(
            lambda x: x.unique(**ALL), labels(9, 5), dynamic=ROWS, also=others((0, 5), (1, 5))
        ),
        "unique floats": case(
            lambda x: (x.unique(sorted=False), *x.unique(**ALL)), ODD, exact=True
        ),
        "unique of narrow types": case(
            lambda x: [
                x.to(dtype).unique(**ALL) for dtype in (torch.bool, torch.uint8, torch.int8)
            ],
            labels(9, 5),
            dynamic=ROWS,
            also=others((0, 5)),
        ),
        "unique of nothing, and of one": case(
            lambda x: [x[0, 0].unique(**ALL), x[:0].unique(**ALL)], labels(2, 3)
        ),
        "unique rows": case(lambda x: x.unique(dim=0, **ALL), labels(70, 3).float()),
        "unique slices": case(
            lambda x: x.unique(dim=-1, **ALL),
            labels(2, 9, high=2),
            dynamic=({0: ANY, 1: ANY},),
            also=others((3, 0), (1, 1), (7, 300), high=2),
            backends=["native"],
        ),
        "consecutive": case(
            lambda x: [x.unique_consecutive(**ALL), x.unique_consecutive(dim=0, **ALL)],
            labels(20, 2, high=2),
            dynamic=ROWS,
            also=others((0, 2), (1, 2)),
        ),
        "consecutive floats": case(lambda x: x.unique_consecutive(return_counts=True), ODD),
        "bincount": case(
            lambda x: [(x + 1).bincount(), (x + 1).byte().bincount(minlength=6)],
            labels(30),
            dynamic=ROWS,
            also=others((0,), (9,), high=40),
        ),
        "bincount with weights": case(
            lambda x, w: [x.bincount(w), x.bincount(w.half(), 20), x.bincount(x)],
            labels(30) + 1,
            randn(30),
        ),
        "histc": case(
            lambda x: [x.histc(7, -1, 1), x.half().histc(5, 0.1, 0.9)],
            torch.cat([ODD, randn(200), torch.linspace(-1, 1, 15)]),
            exact=True,
        ),
        "histc over the data's range": case(
            lambda x: x.histc(6),
            randn(50),
            dynamic=ROWS,
            also=[(randn(0),), *((torch.full((3,), n),) for n in (0.1, -7.0, 1e9))],
            exact=True,
        ),
    }
)


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [(torch.bincount, labels(30), "negative"), (torch.histc, ODD, "not finite")],
)
def test_values_that_eager_rejects_are_refused(function, x, message):
    program = torchloom.compile(lambda x: function(x), (torch.ones_like(x),))
    with pytest.raises(torchloom.InputError, match=message):
        program(x)
