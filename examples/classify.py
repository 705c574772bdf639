"""Classifies photos with a pretrained ResNet-18, and checks the answers against eager PyTorch.

Resizing, cropping, normalization, the network, softmax and top-5 are one program, compiled once
for every size of photo. Needs timm, which downloads the weights (47 MB) from Hugging Face.

    python examples/classify.py PHOTO...
"""

import argparse

import numpy as np
import timm
import torch
from PIL import Image
from torch.export import Dim
from torchvision.transforms import InterpolationMode, v2

import torchloom


class Classifier(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.network = timm.create_model(name, pretrained=True)
        config = timm.data.resolve_model_data_config(self.network)
        side, mode = config["input_size"][-1], InterpolationMode(config["interpolation"])
        self.preprocess = torch.nn.Sequential(
            v2.Resize(int(side / config["crop_pct"]), mode),
            v2.CenterCrop(side),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(config["mean"], config["std"]),
        )

    def forward(self, photo: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From uint8 [height, width, 3] to five probabilities and their classes."""
        [scores] = self.network(self.preprocess(photo.permute(2, 0, 1))[None])
        return scores.softmax(0).topk(5)


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("photos", nargs="+", type=Image.open, metavar="PHOTO")
files = parser.parse_args().photos

classifier = Classifier("hf-hub:timm/resnet18.a1_in1k").eval().requires_grad_(False)
example = torch.zeros(480, 640, 3, dtype=torch.uint8)
program = torchloom.compile(
    classifier, (example,), dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
)
labels = timm.data.ImageNetInfo()

for file in files:
    photo = torch.from_numpy(np.array(file.convert("RGB")))
    probabilities, classes = found = program(photo)
    torch.testing.assert_close(found, classifier(photo), rtol=1e-4, atol=0)
    print(f"{file.filename} ({file.width}x{file.height}), as in eager:")
    for probability, index in zip(probabilities.tolist(), classes.tolist()):
        print(f"{probability:8.1%}  {labels.index_to_description(index)}")
