import platform
import subprocess
import sys

import pytest
import torch
from harness import assert_same, case, channels_last, checked, randn, with_holes
from sample_places import BOXES, MAP
from torch import nn
from torch.export import Dim
from torchvision import ops

import torchloom

RAW = torch.ops.torchvision

ANY = Dim.DYNAMIC


def align(ratio, aligned, size=(3, 2), scale=1.0):
    return lambda x, boxes: ops.roi_align(x, boxes, size, scale, ratio, aligned)


def with_nonfinite_pixels(function, x=MAP, boxes=BOXES, **options):
    holes = with_holes(x)
    holes[0, 1, 0, 0] = holes[1, 2, 4, 5] = torch.inf
    return case(function, x, boxes, also=[(holes, boxes)], **options)


def pools(x, boxes):
    return [
        ops.roi_align(x, boxes, 3, 0.7),
        ops.roi_pool(x, boxes, 3, 0.7),
        ops.ps_roi_align(x, boxes, 3, 0.7, 2),
        ops.ps_roi_pool(x, boxes, 3, 0.7),
    ]


def in_float32(x, boxes):
    return [y.to(x.dtype) for y in pools(x.float(), boxes.float())]


def boxes_with(*numbers):
    """Each number in each place of a box."""
    boxes = BOXES[0].repeat(len(numbers), 4, 1)
    boxes[:, range(4), range(1, 5)] = torch.tensor(numbers)[:, None]
    return boxes.flatten(0, 1)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.pool = nn.Conv2d(18, 20, 1), ops.RoIAlign(2, 1.0, 2)
        self.classifier = nn.Linear(20 * 4, 3)

    def forward(self, x, boxes):
        kept = boxes[boxes[:, 1] > 2]
        return self.classifier(self.pool(self.layer(x).relu(), kept).flatten(1))


# Elsewhere, torchvision's compiler fuses products, and conversions saturate.
ON_X86 = platform.machine() == "x86_64"
NATIVE = {"backends": ("native",)}

ALIGNS = {
    "fixed": with_nonfinite_pixels(align(2, False), exact=ON_X86),
    "adaptive_and_aligned": with_nonfinite_pixels(align(-1, True), exact=ON_X86),
    "fixed_and_aligned": with_nonfinite_pixels(align(3, True), exact=ON_X86, **NATIVE),
    "channels_last": case(align(0, False, 7, 0.7), channels_last(MAP), BOXES, **NATIVE),
    "three_channels": case(align(-1, False, (2, 9)), MAP[:, :3].contiguous(), BOXES),
    "no_boxes": case(pools, MAP, BOXES[:0]),
    "any_size": case(
        align(-1, True),
        MAP,
        BOXES,
        dynamic=({0: ANY, 2: ANY, 3: ANY}, {0: ANY}),
        also=[(randn(3, 18, 1, 20), BOXES[:1]), (MAP, BOXES[:0])],
    ),
    "list_of_boxes": case(align(2, False), MAP, [BOXES[:0, 1:], BOXES[:, 1:]], **NATIVE),
    "between_layers": case(Head().eval(), MAP, BOXES, also=[(MAP, BOXES * 0)], **NATIVE),
}

ODD = [(MAP, boxes_with(torch.nan, torch.inf, -torch.inf, 3e9, -2e9))] * ON_X86

POOLS = {
    "roi_pool": with_nonfinite_pixels(lambda x, r: RAW.roi_pool(x, r, 1.0, 3, 2), exact=True),
    "ps_roi_pool": with_nonfinite_pixels(lambda x, r: RAW.ps_roi_pool(x, r, 1.0, 3, 2)),
    "ps_roi_align": with_nonfinite_pixels(lambda x, r: RAW.ps_roi_align(x, r, 1.0, 3, 2, 2)),
    "ps_adaptive": with_nonfinite_pixels(lambda x, r: ops.ps_roi_align(x, r, (2, 3), 0.8)),
    "odd_boxes": case(
        lambda x, r: [ops.roi_pool(x, r, 3), ops.ps_roi_pool(x, r, 3)],
        MAP,
        boxes_with(0.0, 1.0, 2.0, 3.0, 4.0),
        also=ODD,
    ),
    "float64": case(pools, MAP.double(), BOXES.double(), **NATIVE),
    "float16": case(pools, MAP.half(), BOXES.half(), **NATIVE),
    "bfloat16": case(pools, MAP.bfloat16(), BOXES.bfloat16(), reference=in_float32, **NATIVE),
}


def undefined(ratio, boxes, expected):
    """Where torchvision reads outside its input, or runs out of memory."""
    function = lambda x, r: align(ratio, True, 1)(x, r).flatten(1)  # noqa: E731
    results = torch.tensor(expected)[:, None].expand(-1, 18).contiguous()
    return case(function, torch.ones_like(MAP), boxes, reference=lambda *_: results)


UNDEFINED = {
    "nan": undefined(2, boxes_with(torch.nan), [torch.nan] * 4),
    "no_count": undefined(-1, boxes_with(torch.nan, torch.inf, -torch.inf, 1e30), [0.0] * 16),
    "inverted_in_one_axis": undefined(-1, torch.tensor([[0.0, 7, 1, 2, 5]]), [0.0]),
    # One sample for each pixel, of which 14 by 11 are near the map.
    "huge": undefined(-1, torch.tensor([[0.0, -1e6, -1e6, 1e6, 1e6]]), [14 * 11 / 4e12]),
}

test_aligns = checked(ALIGNS)
test_pools = checked(POOLS)
test_undefined = checked(UNDEFINED)


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_a_bad_batch_index_is_an_error(backend):
    program = torchloom.compile(align(2, False), (MAP, BOXES), backend=backend)
    for number in (2, -1, 1e30, torch.nan):
        boxes = BOXES.clone()
        boxes[4, 0] = number
        with pytest.raises(torchloom.InputError, match="batch index"):
            program(MAP, boxes)


def test_a_saved_export_compiles_without_an_import_of_torchvision(tmp_path):
    module = ops.RoIAlign(2, 1.0, 2)
    torch.export.save(torch.export.export(module, (MAP, BOXES)), tmp_path / "model.pt2")
    script = "import torchloom; torchloom.compile('model.pt2').save('model.loom')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same(torchloom.load(tmp_path / "model.loom")(MAP, BOXES), module(MAP, BOXES))
