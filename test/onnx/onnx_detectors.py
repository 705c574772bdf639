"""torchvision's detectors on a tiny backbone, exported as torchvision's own tests export them."""

import warnings
from collections import OrderedDict
from functools import partial

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import (
    anchor_utils,
    faster_rcnn,
    keypoint_rcnn,
    mask_rcnn,
    ssdlite,
)
from torchvision.ops import MultiScaleRoIAlign

CHANNELS, CLASSES = 32, 3
SIZES = {"min_size": 96, "max_size": 128}


class Backbone(nn.Module):
    """Two maps, of strides 4 and 8."""

    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.fine = nn.Conv2d(3, CHANNELS, 5, 4, 2)
        self.coarse = nn.Conv2d(CHANNELS, CHANNELS, 3, 2, 1)

    def forward(self, x):
        fine = self.fine(x).relu()
        return OrderedDict([("0", fine), ("1", self.coarse(fine).relu())])


def _pool(size):
    return MultiScaleRoIAlign(["0", "1"], size, 2)


def _two_stages():
    return SIZES | {
        "rpn_anchor_generator": anchor_utils.AnchorGenerator(((16,), (48,)), ((0.5, 2.0),) * 2),
        "rpn_pre_nms_top_n_test": 60,
        "rpn_post_nms_top_n_test": 30,
        "box_roi_pool": _pool(3),
        "box_head": faster_rcnn.TwoMLPHead(CHANNELS * 9, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "box_score_thresh": 0.35,
        "box_detections_per_img": 10,
    }


def _faster():
    return detection.FasterRCNN(Backbone(), rpn_score_thresh=0.51, **_two_stages())


def _mask():
    return detection.MaskRCNN(
        Backbone(),
        mask_roi_pool=_pool(4),
        mask_head=mask_rcnn.MaskRCNNHeads(CHANNELS, (8,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, CLASSES),
        **_two_stages(),
    )


def _keypoint():
    return detection.KeypointRCNN(
        Backbone(),
        keypoint_roi_pool=_pool(4),
        keypoint_head=keypoint_rcnn.KeypointRCNNHeads(CHANNELS, (8,)),
        keypoint_predictor=keypoint_rcnn.KeypointRCNNPredictor(8, 3),
        **_two_stages(),
    )


def _ssdlite():
    anchors, classes = anchor_utils.DefaultBoxGenerator([[2], [2]]), 10
    norm = partial(nn.BatchNorm2d, eps=0.001)
    head = ssdlite.SSDLiteHead([CHANNELS] * 2, anchors.num_anchors_per_location(), classes, norm)
    limits = {"score_thresh": 0.15, "topk_candidates": 40, "detections_per_img": 10}
    return detection.ssd.SSD(Backbone(), anchors, (64, 64), classes, head=head, **limits)


def _one_stage(kind, ratios):
    anchors = anchor_utils.AnchorGenerator(((16,), (48,)), (ratios,) * 2)
    limits = {"score_thresh": 0.55, "topk_candidates": 40, "detections_per_img": 10}
    return kind(Backbone(), CLASSES, anchor_generator=anchors, **limits, **SIZES)


DETECTORS = {
    "ssdlite": _ssdlite,
    "faster_rcnn": _faster,
    "mask_rcnn": _mask,
    "keypoint_rcnn": _keypoint,
    "retinanet": partial(_one_stage, detection.RetinaNet, (0.5, 2.0)),
    "fcos": partial(_one_stage, detection.FCOS, (1.0,)),
}


def detector(name):
    """Its weights keep the signal's size, so that scores are far enough apart to have one order."""
    torch.manual_seed(0)
    model = DETECTORS[name]().eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model


def export(model, image, folder, opset, is_dynamic):
    path = folder / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            ([image],),
            path,
            dynamo=False,
            opset_version=opset,
            input_names=["image"],
            dynamic_axes={"image": {1: "height", 2: "width"}} if is_dynamic else None,
        )
    return path
