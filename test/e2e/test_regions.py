import pytest
import torch
from harness import case, channels_last, checked, randn, with_holes
from torch.export import Dim
from torchvision import ops

import torchloom

RAW = torch.ops.torchvision

MAP = randn(2, 18, 9, 12)
BOXES = torch.tensor(
    [
        [0, 1.3, 2.1, 7.9, 6.6],
        [1, 0, 0, 12, 9],  # the whole map
        [1, 2, 2, 8, 8],  # samples on pixels
        [0, 4.25, 3.5, 4.5, 3.75],  # within a pixel
        [1.5, 2.5, 0.5, 6.5, 4.5],  # ties
        [0, -6.5, -4, 5, 3],
        [1, 7, 5, 31.5, 19],
        [0, -40, -30, 50, 60],
        [0, 20, 20, 30, 26],  # outside
        [1, 3, 3, 3, 3],
        [1, 11.5, 10.5, -3, -2],  # inverted
    ]
)
ANY = Dim.DYNAMIC


def align(ratio, aligned, size=(3, 2), scale=1.0):
    return lambda x, boxes: ops.roi_align(x, boxes, size, scale, ratio, aligned)


def with_nonfinite_pixels(function, x=MAP, boxes=BOXES, **options):
    holes = with_holes(x)
    holes[0, 1, 0, 0] = holes[1, 2, 4, 5] = torch.inf
    return case(function, x, boxes, also=[(holes, boxes)], **options)


ALIGNS = {
    **{
        f"ratio_{ratio}_aligned_{aligned}": with_nonfinite_pixels(align(ratio, aligned))
        for ratio in (-1, 2)
        for aligned in (False, True)
    },
    "channels_last": case(align(0, True, 7, 0.7), channels_last(MAP), BOXES),
    "three_channels": case(align(-1, False, (2, 9)), MAP[:, :3].contiguous(), BOXES),
    "no_boxes": case(align(2, False), MAP, BOXES[:0]),
    "any_size": case(
        align(-1, True),
        MAP,
        BOXES,
        dynamic=({0: ANY, 2: ANY, 3: ANY}, {0: ANY}),
        also=[(randn(3, 18, 1, 20), BOXES[:1]), (MAP, BOXES[:0])],
    ),
}

POOLS = {
    "roi_pool": with_nonfinite_pixels(lambda x, r: RAW.roi_pool(x, r, 1.0, 3, 2), exact=True),
    "ps_roi_pool": with_nonfinite_pixels(lambda x, r: RAW.ps_roi_pool(x, r, 1.0, 3, 2)),
    "ps_roi_align": with_nonfinite_pixels(lambda x, r: RAW.ps_roi_align(x, r, 1.0, 3, 2, 2)),
    "ps_adaptive": with_nonfinite_pixels(lambda x, r: ops.ps_roi_align(x, r, (2, 3), 0.8)),
}

test_aligns = checked(ALIGNS)
test_pools = checked(POOLS)


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_a_bad_batch_index_is_an_error(backend):
    program = torchloom.compile(align(2, False), (MAP, BOXES), backend=backend)
    for number in (2, -1, 1e30, torch.nan):
        boxes = BOXES.clone()
        boxes[4, 0] = number
        with pytest.raises(torchloom.InputError, match="batch index"):
            program(MAP, boxes)
