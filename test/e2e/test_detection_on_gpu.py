"""Suppression and whole detectors, captured from tensors that are on a GPU."""

from copy import deepcopy

import pytest
import torch
from harness import assert_same
from test_detectors import image
from test_suppression import by_class
from tiny_detectors import detector
from torch.utils._pytree import tree_map_only

import torchloom

pytestmark = pytest.mark.usefixtures("cudnn")


def test_batched_nms_shifts_as_many_boxes_as_torchvision_does_there():
    """Shifted by a class, the second box lands on the first. The CPU would not shift so many."""
    boxes = torch.tensor([[0.0, 0, 9, 9], [-10, -10, -1, -1]] + [[0.0] * 4] * 999)
    inputs = tuple(
        x.cuda() for x in (boxes, -torch.arange(1001.0), (torch.arange(1001) == 1).long())
    )
    kept = torchloom.compile(by_class, inputs)(*inputs)
    assert 1 not in kept
    assert_same(kept, by_class(*inputs))


@pytest.mark.parametrize("name", ["ssd", "faster_rcnn"])
def test_a_detector(name):
    model, x = detector(name), image(50, 70)
    result = torchloom.compile(deepcopy(model).cuda(), ([x.cuda()],))([x.cuda()])
    assert len(result[0]["boxes"])
    assert_same(tree_map_only(torch.Tensor, torch.Tensor.cpu, result), model([x]), tolerance=1e-4)
