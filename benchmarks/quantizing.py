"""Networks, photos, and the files that ONNX Runtime's quantizer makes of them."""

import logging
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from skimage import data
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as F

PHOTOS = ("chelsea", "coffee", "astronaut", "rocket", "hubble_deep_field", "retina")


def photos(side: int) -> list[Tensor]:
    """Each as a batch of one, prepared as for a network that was trained on ImageNet."""
    pixels = (torch.from_numpy(getattr(data, name)()).permute(2, 0, 1) for name in PHOTOS)
    crops = (F.center_crop(F.resize(x, [side * 8 // 7]), [side]) / 255 for x in pixels)
    normal = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    return [F.normalize(x, *normal)[None].contiguous() for x in crops]


def enlivened(network: nn.Module) -> nn.Module:
    """With the usual random weights, the signal dies out on its way. With these it does not."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.7, 1)
            nn.init.normal_(layer.bias, std=0.1)
    return network.eval()


def export(network: nn.Module, image: Tensor, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network, (image,), path, input_names=["x"], dynamo=False, opset_version=17
        )


def quantize(source: Path, path: Path, samples: Iterable[Tensor], **options: Any) -> None:
    """Calibrates on `samples` of the input x. The options are those of `quantize_static`."""
    from onnxruntime import quantization

    feeds = ({"x": x.numpy()} for x in samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    logging.disable(logging.WARNING)  # It advises a preprocessing that the exporter has done.
    try:
        quantization.quantize_static(source, path, Reader(), **options)
    finally:
        logging.disable(logging.NOTSET)
