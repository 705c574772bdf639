"""A Python loop over classes, which tracing unrolls, becomes a loop again."""

import pytest
import torch

import torchloom

CLASSES = 8


def by_class(scores, boxes):
    kept, labels = [], []
    for label in range(CLASSES):
        found = boxes[scores[:, label] > 0.1 * label]
        kept.append(found * 2)
        labels.append(torch.full_like(found[:, 0], label, dtype=torch.int64))
    return torch.cat([boxes[:1], *kept, boxes]), torch.cat(labels)


def with_another_reader(scores, boxes):
    kept = [boxes[scores[:, label] > 0.5] for label in range(CLASSES)]
    return torch.cat(kept), kept[4] + 1


def with_an_odd_one(scores, boxes):
    kept = [boxes[scores[:, n] < 0.5 if n == 4 else scores[:, n] > 0.5] for n in range(CLASSES)]
    return (torch.cat(kept),)


def arguments(scale=1):
    generator = torch.Generator().manual_seed(0)
    return scale * torch.rand(9, CLASSES, generator=generator), torch.rand(
        9, 4, generator=generator
    )


def test_the_copies_become_a_loop():
    text = torchloom.lower(by_class, arguments(), to="linalg")
    assert text.count("scf.while") == 1
    program = torchloom.compile(by_class, arguments())
    for scale in (1, 0.3, 0):
        torch.testing.assert_close(program(*arguments(scale)), by_class(*arguments(scale)))


@pytest.mark.parametrize("function", [with_another_reader, with_an_odd_one])
def test_other_code_stays_unrolled(function):
    assert "scf.while" not in torchloom.lower(function, arguments(), to="linalg")
