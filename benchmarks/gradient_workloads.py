"""Programs to differentiate. `STEPS` maps a name to a function that gives one, with its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def segmentation_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.interpolate(logits, labels.shape[1:], mode="bilinear"), labels)


def structural_similarity(x: Tensor, y: Tensor) -> Tensor:
    mx, my, xx, yy, xy = (F.avg_pool2d(t, 3, 1) for t in (x, y, x * x, y * y, x * y))
    above = (2 * mx * my + 0.01) * (2 * (xy - mx * my) + 0.09)
    return (above / ((mx**2 + my**2 + 0.01) * (xx + yy - mx**2 - my**2 + 0.09))).mean()


def pyramid_pooling(x: Tensor) -> Tensor:
    scales = [F.adaptive_avg_pool2d(x, n) for n in (1, 2, 3, 6)]
    return torch.cat([F.interpolate(s, x.shape[2:], mode="bilinear") for s in scales], 1)


def warp(image: Tensor, theta: Tensor) -> Tensor:
    return F.grid_sample(image, F.affine_grid(theta, list(image.shape), False), align_corners=False)


STEPS: dict[str, Callable[[], tuple[Callable[..., Any], tuple[Tensor, ...]]]] = {
    "bilinear_up": lambda: (
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        (leaf(2, 64, 64, 64),),
    ),
    "bicubic_antialias": lambda: (
        lambda x: F.interpolate(x, (224, 224), mode="bicubic", antialias=True),
        (leaf(4, 3, 512, 512),),
    ),
    "nearest_add": lambda: (
        lambda x, y: F.interpolate(x, scale_factor=2) + y,
        (leaf(2, 128, 40, 40), leaf(2, 128, 80, 80)),
    ),
    "max_pool": lambda: (lambda x: F.max_pool2d(x.relu(), 3, 2, 1), (leaf(4, 64, 112, 112),)),
    "avg_pool": lambda: (
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        (leaf(8, 384, 25, 25),),
    ),
    "pyramid_pooling": lambda: (pyramid_pooling, (leaf(1, 128, 60, 60),)),
    "segmentation_loss": lambda: (
        segmentation_loss,
        (leaf(2, 19, 64, 64), torch.randint(19, (2, 256, 256))),
    ),
    "structural_similarity": lambda: (
        structural_similarity,
        (leaf(4, 3, 192, 640), torch.randn(4, 3, 192, 640)),
    ),
    "warp": lambda: (
        warp,
        (leaf(4, 16, 128, 128), (torch.eye(2, 3) + torch.randn(4, 2, 3) / 10).requires_grad_()),
    ),
}


def _block(inputs: int, outputs: int) -> nn.Module:
    convolution = partial(nn.Conv2d, out_channels=outputs, kernel_size=3, padding=1, bias=False)
    return nn.Sequential(
        *(convolution(inputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
        *(convolution(outputs), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
    )


class UNet(nn.Module):
    """Gives its loss. `widths` has the channels of each level."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 8) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_block, (3, *widths), widths))
        self.up = nn.ModuleList(_block(a + b, a) for a, b in zip(widths[-2::-1], widths[::-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip in zip(self.up, skips[-2::-1]):
            x = block(torch.cat([skip, F.interpolate(x, scale_factor=2, mode="bilinear")], 1))
        return F.cross_entropy(self.head(x), labels)
