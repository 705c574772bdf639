"""torchvision's detectors on tiny backbones, with random weights that still find boxes."""

from collections import OrderedDict
from functools import partial

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, keypoint_rcnn, mask_rcnn
from torchvision.models.detection import ssdlite as lite
from torchvision.ops import MultiScaleRoIAlign

WIDTH, CLASSES = 8, 4
# A black image is all zeros, from which only the biases reach the scores.
PLAIN = {"image_mean": [0.0] * 3, "image_std": [0.25] * 3}
RESIZED = {"min_size": 64, "max_size": 100, **PLAIN}


class Pyramid(nn.Module):
    """Two maps, of strides 8 and 16."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.out_channels = width
        self.fine, self.coarse = nn.Conv2d(3, width, 8, 8), nn.Conv2d(width, width, 3, 2, 1)

    def forward(self, x):
        fine = self.fine(x).relu()
        return OrderedDict([("0", fine), ("1", self.coarse(fine).relu())])


def _anchors(sizes=((16,), (32,)), ratios=(0.5, 2.0)):
    return anchor_utils.AnchorGenerator(sizes, (ratios,) * len(sizes))


def ssd(is_lite=False, classes=CLASSES, threshold=0.4):
    anchors = anchor_utils.DefaultBoxGenerator([[2], [2]])
    counts = anchors.num_anchors_per_location()
    head = lite.SSDLiteHead([WIDTH] * 2, counts, classes, nn.BatchNorm2d) if is_lite else None
    backbone = Pyramid()
    backbone.out_channels = [WIDTH] * 2
    limits = {"score_thresh": threshold, "topk_candidates": 20, "detections_per_img": 25}
    return detection.ssd.SSD(backbone, anchors, (48, 48), classes, head=head, **limits, **PLAIN)


def retinanet():
    limits = {"score_thresh": 0.55, "topk_candidates": 30, "detections_per_img": 25}
    return detection.RetinaNet(Pyramid(), CLASSES, anchor_generator=_anchors(), **limits, **RESIZED)


def fcos():
    anchors, head = _anchors(((8,), (16,)), (1.0,)), detection.fcos.FCOSHead(64, 1, CLASSES, 0)
    limits = {"score_thresh": 0.6, "topk_candidates": 30, "detections_per_img": 25}
    options = {"anchor_generator": anchors, "head": head, **limits, **RESIZED}
    return detection.FCOS(Pyramid(64), CLASSES, **options)


def _pool(size):
    return MultiScaleRoIAlign(["0", "1"], size, 2, canonical_scale=24)


def _two_stages(least_proposal=0.55):
    return {
        "backbone": Pyramid(),
        "rpn_anchor_generator": _anchors(),
        "rpn_pre_nms_top_n_test": 60,
        "rpn_post_nms_top_n_test": 20,
        "rpn_score_thresh": least_proposal,
        "box_roi_pool": _pool(3),
        "box_head": faster_rcnn.TwoMLPHead(WIDTH * 9, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "box_score_thresh": 0.26,
        "box_detections_per_img": 12,
        **RESIZED,
    }


def faster():
    return detection.FasterRCNN(**_two_stages())


def rcnn(**options):
    """Faster R-CNN with the heads of both Mask and Keypoint R-CNN, which add nothing else."""
    model = detection.MaskRCNN(
        mask_roi_pool=_pool(4),
        mask_head=mask_rcnn.MaskRCNNHeads(WIDTH, [WIDTH], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, CLASSES),
        **_two_stages(**options),
    )
    model.roi_heads.keypoint_roi_pool = _pool(4)
    model.roi_heads.keypoint_head = keypoint_rcnn.KeypointRCNNHeads(WIDTH, [WIDTH])
    model.roi_heads.keypoint_predictor = keypoint_rcnn.KeypointRCNNPredictor(WIDTH, 3)
    return model


BUILDERS = {
    "ssd": ssd,
    "ssdlite": partial(ssd, is_lite=True),
    "retinanet": retinanet,
    "fcos": fcos,
    "faster_rcnn": faster,
    "rcnn": rcnn,
}


def detector(name, **options):
    """torchvision's own initial weights would give every box nearly the same score."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = BUILDERS[name](**options).eval().requires_grad_(False)
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                if layer.bias is not None:
                    layer.bias.zero_()
    return model
