"""Recipes of `recipes.py` in other libraries. They draw other numbers and give other pixels."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from recipes import MEAN, STD

Transform = Callable[[np.ndarray], Any]  # from interleaved bytes to planar floats


def albumentations(recipe: str) -> Transform | None:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would look for a new release.
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    steps = {
        "validation": [A.SmallestMaxSize(256), A.CenterCrop(224, 224)],
        "crop_and_flip": [A.RandomResizedCrop((224, 224)), A.HorizontalFlip()],
        "self_supervised": [
            A.RandomResizedCrop((224, 224), (0.3, 1.0), interpolation=cv2.INTER_CUBIC),
            A.HorizontalFlip(),
            A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur((9, 9), (0.1, 2.0), p=0.5),
            A.Solarize((0.5, 0.5), p=0.2),
        ],
    }.get(recipe)
    if steps is None:
        return None
    transform = A.Compose([*steps, A.Normalize(MEAN, STD), A.ToTensorV2()])
    return lambda image: transform(image=image)["image"]


def dali(recipe: str) -> Transform | None:
    from nvidia.dali import fn, pipeline_def

    if recipe not in ("validation", "crop_and_flip"):
        return None
    normalization = {"mean": [255 * x for x in MEAN], "std": [255 * x for x in STD]}

    @pipeline_def(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
    def define() -> Any:
        x = fn.external_source(name="image", layout="HWC", no_copy=True)
        if recipe == "validation":
            x = fn.resize(x, resize_shorter=256)
            return fn.crop_mirror_normalize(x, crop=(224, 224), **normalization)
        x = fn.random_resized_crop(x, size=(224, 224))
        return fn.crop_mirror_normalize(x, mirror=fn.random.coin_flip(), **normalization)

    pipeline = define()
    return lambda image: pipeline.run(image=[image])


LIBRARIES = {"Albumentations": albumentations, "DALI": dali}
