"""Input pipelines as their users write them.

Each is a function that gives a transform and its samples. A sample is the arguments of one call.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

Pipeline = tuple[Callable[..., Any], list[tuple[Any, ...]]]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def photos(count: int, least: int, most: int) -> list[Image.Image]:
    """Landscape and portrait, and no two of one size. `least` to `most` is the long side."""
    sources = [
        Image.fromarray(x) for x in (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    ]
    draw, result = random.Random(0), []
    for n in range(count):
        long = draw.randint(least, most)
        size = long, int(long * draw.uniform(0.55, 0.9))
        result.append(sources[n % 4].resize(size[::-1] if n % 3 == 0 else size, Image.BICUBIC))
    return result


def decoded(image: Image.Image) -> torch.Tensor:
    """As `torchvision.io.decode_image` gives it: CHW, with the channels last in memory."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_floats() -> list[v2.Transform]:
    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def on_tensors(*steps: Any) -> Pipeline:
    return v2.Compose(steps), [(decoded(x),) for x in photos(32, 400, 640)]


def on_pictures(*steps: Any) -> Pipeline:
    return v1.Compose(steps) if steps[1:] else steps[0], [(x,) for x in photos(32, 400, 640)]


def self_supervised() -> Pipeline:
    return on_tensors(
        v2.RandomResizedCrop(224, (0.3, 1.0), interpolation=v2.InterpolationMode.BICUBIC),
        v2.RandomHorizontalFlip(),
        v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], 0.5),
        v2.RandomSolarize(128, 0.2),
        *to_floats(),
    )


def segmentation() -> Pipeline:
    transform = v2.Compose(
        [
            v2.RandomResize(400, 900),
            v2.RandomCrop(
                512, pad_if_needed=True, fill={tv_tensors.Image: 0, tv_tensors.Mask: 255}
            ),
            v2.RandomHorizontalFlip(),
            v2.RandomPhotometricDistort(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )
    images = map(decoded, photos(16, 600, 1024))
    return transform, [(tv_tensors.Image(x), tv_tensors.Mask(x[0] // 16)) for x in images]


def detection() -> Pipeline:
    transform = v2.Compose(
        [
            v2.RandomZoomOut(fill=114, side_range=(1.0, 2.0)),
            v2.RandomAffine(
                10, (0.1, 0.1), (0.8, 1.2), interpolation=v2.InterpolationMode.BILINEAR
            ),
            v2.RandomHorizontalFlip(),
            v2.Resize((640, 640)),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )

    def sample(image: torch.Tensor, count: int) -> tuple[Any, ...]:
        corners = torch.arange(count)[:, None] * 20 + torch.tensor([5.0, 10, 90, 120])
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.shape[1:])
        return tv_tensors.Image(image), {"boxes": boxes, "labels": torch.arange(count)}

    return transform, [sample(decoded(x), 1 + n % 6) for n, x in enumerate(photos(16, 500, 640))]


def timm_transform(**options: Any) -> Pipeline:
    from timm.data import create_transform

    return on_pictures(create_transform(224, interpolation="bicubic", **options))


def processor(name: str, **options: Any) -> Pipeline:
    import transformers

    call = partial(getattr(transformers, name)(**options), return_tensors="pt")
    return call, [(x,) for x in photos(8, 900, 2000)]


def letterbox(image: torch.Tensor, side: int = 640) -> torch.Tensor:
    height, width = image.shape[1:]
    scale = min(side / height, side / width)
    size = round(height * scale), round(width * scale)
    x = F.interpolate(image[None].float(), size, mode="bilinear")
    top, left = (side - size[0]) // 2, (side - size[1]) // 2
    return F.pad(x, (left, side - size[1] - left, top, side - size[0] - top), value=114) / 255


def video() -> Pipeline:
    steps = v2.RandomShortestSize([128, 144, 160]), v2.RandomCrop(112), v2.RandomHorizontalFlip()
    clips = (decoded(x).expand(8, -1, -1, -1).clone() for x in photos(8, 300, 400))
    return v2.Compose([*steps, *to_floats()]), [(tv_tensors.Video(x),) for x in clips]


def kornia_augmentation() -> Pipeline:
    import kornia.augmentation as K

    transform = K.AugmentationSequential(
        K.RandomResizedCrop((224, 224)),
        K.RandomHorizontalFlip(),
        K.ColorJiggle(0.2, 0.2, 0.2, 0.05, p=0.8),
        K.RandomGaussianBlur((5, 5), (0.1, 2.0)),
        K.Normalize(MEAN, STD),
    )
    return transform, [(decoded(x)[None] / 255,) for x in photos(16, 400, 640)]


def monai_augmentation() -> Pipeline:
    from monai import transforms as M

    transform = M.Compose(
        [
            M.ScaleIntensity(),
            M.RandSpatialCrop((200, 200), random_size=True),
            M.Resize((224, 224)),
            M.RandFlip(0.5, 1),
            M.RandRotate(0.3, prob=0.5),
            M.NormalizeIntensity(),
        ]
    )

    def seeded(x: torch.Tensor) -> Any:
        return transform.set_random_state(random.getrandbits(16))(x)

    return seeded, [(decoded(x),) for x in photos(16, 400, 640)]


PIPELINES: dict[str, Callable[[], Pipeline]] = {
    "validation": lambda: on_tensors(v2.Resize(256), v2.CenterCrop(224), *to_floats()),
    "crop_and_flip": lambda: on_tensors(
        v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *to_floats()
    ),
    "rand_augment": lambda: on_tensors(
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.RandAugment(interpolation=v2.InterpolationMode.BILINEAR),
        *to_floats(),
        v2.RandomErasing(0.25),
    ),
    "self_supervised": self_supervised,
    "segmentation": segmentation,
    "detection": detection,
    "timm_validation": timm_transform,
    "timm_training": partial(timm_transform, is_training=True),
    "clip": partial(processor, "CLIPImageProcessor"),
    "qwen2_vl": partial(processor, "Qwen2VLImageProcessor"),
    "llava_next": partial(processor, "LlavaNextImageProcessor"),
    "detr": partial(processor, "DetrImageProcessor"),
}

OTHERS: dict[str, Callable[[], Pipeline]] = {
    "v1_training": lambda: on_pictures(
        v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)
    ),
    "v1_validation": lambda: on_pictures(
        v1.Resize(256), v1.CenterCrop(224), v1.ToTensor(), v1.Normalize(MEAN, STD)
    ),
    "v1_simclr": lambda: on_pictures(
        v1.RandomResizedCrop(224),
        v1.RandomHorizontalFlip(),
        v1.RandomApply([v1.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
        v1.RandomGrayscale(0.2),
        v1.RandomApply([v1.GaussianBlur(23)], 0.5),
        v1.ToTensor(),
    ),
    "trivial_augment": lambda: on_tensors(
        v2.RandomResizedCrop(176),
        v2.RandomHorizontalFlip(),
        v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
        *to_floats(),
        v2.RandomErasing(0.1),
    ),
    "warps": lambda: on_tensors(
        v2.Resize((320, 320)),
        v2.RandomRotation(30, v2.InterpolationMode.BILINEAR),
        v2.RandomPerspective(0.3),
        v2.RandomAdjustSharpness(2),
        *to_floats(),
    ),
    "scale_jitter": lambda: on_tensors(
        v2.ScaleJitter((768, 768), (0.5, 1.5)),
        v2.RandomCrop(768, pad_if_needed=True),
        v2.RandomHorizontalFlip(),
        *to_floats(),
    ),
    "video": video,
    "letterbox": lambda: (letterbox, [(decoded(x),) for x in photos(8, 900, 2000)]),
    "siglip": partial(processor, "SiglipImageProcessor"),
    "sam": partial(processor, "SamImageProcessor"),
    "segformer": partial(processor, "SegformerImageProcessor"),
    "idefics3": partial(processor, "Idefics3ImageProcessor"),
}

LIBRARIES: dict[str, Callable[[], Pipeline]] = {
    "kornia": kornia_augmentation,
    "monai": monai_augmentation,
}
