"""Draws the boxes that a pretrained DETR finds in a photo, and checks them against transformers.

Resizing, normalization, the network and the choice of boxes are one program, compiled once for
every size of photo. Needs timm and transformers, which downloads the weights (167 MB).

    python examples/detect.py PHOTO [-o boxes.jpg]
"""

import argparse

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch.export import Dim
from torchvision.ops import box_convert
from torchvision.transforms import v2
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import torchloom

NAME = "facebook/detr-resnet-50"
THRESHOLD = 0.9


class Detector(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = AutoModelForObjectDetection.from_pretrained(NAME)
        self.processor = AutoImageProcessor.from_pretrained(NAME)
        self.normalize = torch.nn.Sequential(
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(self.processor.image_mean, self.processor.image_std),
        )

    def fitted(self, *sides: int) -> list[int]:
        """The height and width that the network gets."""
        shortest, longest = (self.processor.size[f"{n}_edge"] for n in ("shortest", "longest"))
        return [max(min(shortest * n // min(sides), longest * n // max(sides)), 1) for n in sides]

    def forward(self, photo: torch.Tensor) -> dict[str, torch.Tensor]:
        """From uint8 [height, width, 3] to the objects, with their corners in its pixels."""
        height, width, _ = photo.shape
        resized = v2.functional.resize(photo.permute(2, 0, 1), self.fitted(height, width))
        found = self.network(self.normalize(resized)[None])
        scores, labels = found.logits[0].softmax(1)[:, :-1].max(1)  # The last class is "nothing".
        corners = box_convert(found.pred_boxes[0], "cxcywh", "xyxy")
        boxes = corners * torch.tensor([width, height, width, height])
        is_sure = scores > THRESHOLD
        return {"scores": scores[is_sure], "labels": labels[is_sure], "boxes": boxes[is_sure]}

    def by_transformers(self, picture: Image.Image) -> dict[str, torch.Tensor]:
        """It is given the size, since it may round that of a wide photo up by a pixel."""
        height, width = self.fitted(picture.height, picture.width)
        inputs = self.processor(
            picture, size={"height": height, "width": width}, return_tensors="pt"
        )
        sizes = [(picture.height, picture.width)]
        return self.processor.post_process_object_detection(
            self.network(**inputs), THRESHOLD, sizes
        )[0]


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("photo", type=Image.open, metavar="PHOTO")
parser.add_argument("-o", "--output", default="boxes.jpg", help="default: %(default)s")
options = parser.parse_args()

detector = Detector().eval().requires_grad_(False)
example = torch.zeros(480, 640, 3, dtype=torch.uint8)
program = torchloom.compile(detector, (example,), dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}])

picture = ImageOps.exif_transpose(options.photo).convert("RGB")
found = program(torch.from_numpy(np.array(picture)))
torch.testing.assert_close(found, detector.by_transformers(picture), rtol=1e-4, atol=1e-2)

print(f"{options.photo.filename} ({picture.width}x{picture.height}), as in transformers:")
draw = ImageDraw.Draw(picture)
for score, label, box in zip(*(x.tolist() for x in found.values())):
    name = detector.network.config.id2label[label]
    print(f"{score:8.1%}  {name} at {[round(x) for x in box]}")
    draw.rectangle(box, outline="yellow", width=2)
    corner = max(box[0], 0) + 4, max(box[1], 0) + 2
    draw.text(
        corner, f"{name} {score:.0%}", "yellow", font_size=14, stroke_width=2, stroke_fill="black"
    )
picture.save(options.output)
