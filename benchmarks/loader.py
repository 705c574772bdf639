"""Images a second from a `DataLoader` over JPEG files, with and without `accelerate`."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from recipes import OTHERS, PIPELINES, photos
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import pil_loader
from torchvision.io import decode_image

import torchloom

RECIPES = ("crop_and_flip", "rand_augment", "self_supervised", "timm_training", "v1_training")
_FILES, _BATCH, _EPOCHS = 768, 32, 5


def images_a_second(loader: DataLoader) -> float:
    start = time.perf_counter()
    return sum(len(images) for images, _ in loader) / (time.perf_counter() - start)


def measure(name: str, folder: str, workers: int) -> None:
    transform, [(sample,), *_] = (PIPELINES | OTHERS)[name]()
    decode = decode_image if isinstance(sample, torch.Tensor) else pil_loader
    loaders = [
        DataLoader(
            ImageFolder(folder, fn, loader=decode),
            _BATCH,
            num_workers=workers,
            persistent_workers=True,
        )
        for fn in (torchloom.accelerate(transform), transform)
    ]
    _, *epochs = (list(map(images_a_second, loaders)) for _ in range(1 + _EPOCHS))
    ours, eager = map(statistics.median, zip(*epochs))
    print(f"| {name} | {ours:.0f} | {eager:.0f} | {ours / eager:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    print("| images a second | torchloom | eager | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (label := Path(folder, "photos")).mkdir()
        for n, photo in enumerate(photos(_FILES, 400, 640)):
            photo.save(label / f"{n}.jpg", quality=90)
        for name in RECIPES:
            measure(name, folder, workers)


if __name__ == "__main__":
    main()
