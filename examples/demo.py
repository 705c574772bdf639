"""Accelerates a training transform, checks and times it against eager, and draws its outputs."""

import argparse
import time
from collections.abc import Callable

import torch
from skimage import data
from torchvision.transforms import v2
from torchvision.utils import save_image

import torchloom

transform = v2.Compose(
    [
        v2.RandomResize(400, 600),
        v2.RandomCrop(384),
        v2.RandomHorizontalFlip(),
        v2.RandomRotation(15, v2.InterpolationMode.BILINEAR),
        v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
        v2.RandomApply([v2.GaussianBlur(9)]),
        v2.ToDtype(torch.float32, scale=True),
    ]
)
fast = torchloom.accelerate(transform)

sources = data.astronaut(), data.chelsea(), data.coffee(), data.rocket()
photos = [torch.from_numpy(photo).permute(2, 0, 1) for photo in sources] * 2


def augmented(fn: Callable[[torch.Tensor], torch.Tensor], seed: int) -> list[torch.Tensor]:
    torch.manual_seed(seed)
    return [fn(photo) for photo in photos]


def milliseconds(fn: Callable[[torch.Tensor], torch.Tensor], seed: int) -> float:
    start = time.perf_counter()
    augmented(fn, seed)
    return (time.perf_counter() - start) / len(photos) * 1e3


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", nargs="?", default="demo.jpg", help="where to save the outputs")
picture = parser.parse_args().picture
torch.set_num_threads(1)  # as in a DataLoader's worker

print(f"{transform}\n\nThe first calls compile, which takes some seconds.")
before, after = augmented(transform, 0), augmented(fast, 0)
torch.testing.assert_close(after, before)
print("With the same seed, the outputs are equal to eager's.")
thumbnails = torch.nn.functional.avg_pool2d(torch.stack(before + after), 3)
save_image(thumbnails, picture, nrow=len(photos))
print(f"{picture} has eager's outputs above, and torchloom's below.")

rounds = [(milliseconds(transform, seed), milliseconds(fast, seed)) for seed in range(1, 10)]
eager, ours = torch.tensor(rounds).median(0).values
print(f"\n{fast.report()}\n")
print(f"An image took {eager:.1f} ms before, and takes {ours:.1f} ms now: {eager / ours:.1f}x")
