"""A small detector in the manner of YOLO, from an image of any size to its boxes."""

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

CLASSES, STRIDE = 3, 8


def letterbox(image, side, stride=None):
    """With a `stride`, it pads only up to a multiple of that."""
    h, w = image.shape[-2:]
    r = min(side / h, side / w)
    new = int(round(h * r)), int(round(w * r))  # noqa: RUF046
    dh, dw = side - new[0], side - new[1]
    if stride:
        dh, dw = dh % stride, dw % stride
    if (h, w) != new:
        image = F.interpolate(image, new, mode="bilinear")
    top, left = dh // 2, dw // 2
    return F.pad(image, (left, dw - left, top, dh - top), value=114 / 255), r, (left, top)


def corners_of(boxes):
    corners = boxes.clone()
    corners[:, :2] = boxes[:, :2] - boxes[:, 2:] / 2
    corners[:, 2:] = boxes[:, :2] + boxes[:, 2:] / 2
    return corners


def non_max_suppression(prediction, threshold, overlap=0.45, max_nms=60, max_det=20):
    """Rows of x1, y1, x2, y2, score and class, for each image."""
    xc = prediction[..., 4] > threshold
    output = [torch.zeros((0, 6))] * prediction.shape[0]
    for xi, x in enumerate(prediction):
        x = x[xc[xi]]
        if not x.shape[0]:
            continue
        x[:, 5:] *= x[:, 4:5]
        scores, classes = x[:, 5:].max(1, keepdim=True)
        x = torch.cat((corners_of(x[:, :4]), scores, classes.float()), 1)
        x = x[scores.view(-1) > threshold]
        if not (n := x.shape[0]):
            continue
        if n > max_nms:
            x = x[x[:, 4].argsort(descending=True)[:max_nms]]
        i = torchvision.ops.nms(x[:, :4] + x[:, 5:6] * 4096, x[:, 4], overlap)
        output[xi] = x[i[:max_det]]
    return output


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.SiLU())


class Yolo(nn.Module):
    """The nearer an image is to the gray of the border, the fewer candidates it gives."""

    def __init__(self, side=96, stride=None, threshold=0.3):
        super().__init__()
        self.side, self.stride, self.threshold = side, stride, threshold
        self.backbone = nn.Sequential(block(3, 8), block(8, 8), block(8, 16))
        self.head = nn.Conv2d(16, 5 + CLASSES, 1, bias=False)
        generator = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            nn.init.kaiming_normal_(weight, generator=generator)

    def predict(self, images):
        x = self.head(self.backbone(images - 114 / 255))
        rows, columns = torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")
        x = x.flatten(2).mT
        centers = (x[..., :2].sigmoid() + torch.stack((columns, rows), 2).view(-1, 2)) * STRIDE
        sizes = x[..., 2:4].sigmoid() * 4 * STRIDE
        return torch.cat((centers, sizes, (x[..., 4:].abs() * 2).tanh()), 2)

    def forward(self, images):
        boxed, r, (left, top) = letterbox(images, self.side, self.stride)
        results = non_max_suppression(self.predict(boxed), self.threshold)
        for found in results:
            if found.shape[0]:
                found[:, [0, 2]] -= left
                found[:, [1, 3]] -= top
                found[:, :4] /= r
                found[:, 0:4:2] = found[:, 0:4:2].clamp(0, images.shape[3])
                found[:, 1:4:2] = found[:, 1:4:2].clamp(0, images.shape[2])
        return results
