import math

import pytest
import torch
import torch.nn.functional as F
from harness import case, checked, integers, randn

import torchloom

WEIGHT, FACTORS = randn(7, 9), randn(12)
INDICES = integers(12, high=7, dtype=torch.int64)
OFFSETS = torch.tensor([0, 0, 3, 4, 4, 9, 12])
ANY_LENGTH = {0: torch.export.Dim.DYNAMIC}


def in_every_mode(**options):
    modes = ("sum", "mean", "max")
    return lambda *inputs: [F.embedding_bag(*inputs, mode=mode, **options) for mode in modes]


def weighted(indices, weight, offsets, factors):
    return F.embedding_bag(indices, weight, offsets, mode="sum", per_sample_weights=factors)


SEGMENTS = {
    "bags": case(in_every_mode(), INDICES, WEIGHT, OFFSETS),
    "bags of one length": case(in_every_mode(), INDICES.view(3, 4).int(), WEIGHT.half()),
    "padding, last offset and NaN": case(
        in_every_mode(include_last_offset=True, padding_idx=INDICES[3].item() - 7),
        *(INDICES, WEIGHT.where(WEIGHT < 1, math.nan), OFFSETS),
        backends=["native"],
    ),
    "dynamic, with weights": case(
        weighted,
        *(INDICES, WEIGHT, OFFSETS, FACTORS),
        dynamic=(ANY_LENGTH, None, ANY_LENGTH, ANY_LENGTH),
        also=[(INDICES[:5], WEIGHT, OFFSETS[:3], FACTORS[:5])],
        backends=["native"],
    ),
    "core op": case(lambda *x: torch._embedding_bag(*x)[0], WEIGHT, INDICES, OFFSETS),
    "repeats": case(
        lambda x, n: (x.repeat_interleave(n, 0), torch.repeat_interleave(n.int())),
        *(WEIGHT, OFFSETS % 5),
        also=[(WEIGHT, OFFSETS * 0)],
        backends=["native"],
    ),
}

test_segments = checked(SEGMENTS)


def test_bad_offsets_are_an_input_error():
    program = torchloom.compile(weighted, (INDICES, WEIGHT, OFFSETS[:3], FACTORS))
    for offsets in ([1, 2, 3], [0, 5, 4], [0, 5, 13], [0, -1, 2]):
        with pytest.raises(torchloom.InputError, match="offsets must"):
            program(INDICES, WEIGHT, torch.tensor(offsets), FACTORS)


def test_what_a_bag_keeps_for_gradients_is_refused():
    with pytest.raises(torchloom.CompileError, match="serves gradients"):
        torchloom.compile(torch.embedding_bag, (WEIGHT, INDICES, OFFSETS))
