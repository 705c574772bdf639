"""More kernels than `workloads.py` has: other sizes, windows, ranks, layouts and neighbours."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, randn
from workloads import Workload, kernel, photo


def channels_last(*shape: int) -> Tensor:
    return randn(shape).contiguous(memory_format=torch.channels_last)


def planes(*shape: int) -> Tensor:
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def resize(size: tuple[int, ...], mode: str = "bilinear", **options: bool) -> Callable[..., Tensor]:
    return partial(F.interpolate, size=size, mode=mode, **options)


def letterbox(image: Tensor) -> Tensor:
    small = resize((360, 640))(image.permute(2, 0, 1)[None].float())
    return F.pad(small / 255, (0, 0, 140, 140), value=0.5)


VARIATIONS: dict[str, Callable[[], Workload]] = {
    "avg_pool_wide_window": lambda: kernel(
        lambda x: F.avg_pool2d(x, (3, 7), (2, 3), (1, 3)), randn(4, 32, 97, 131)
    ),
    "avg_pool_channels_last": lambda: kernel(
        lambda x: F.avg_pool2d(x, 3, 2, 1), channels_last(8, 96, 56, 56)
    ),
    "avg_pool_1d": lambda: kernel(lambda x: F.avg_pool1d(x, 5, 2, 2), randn(8, 64, 8000)),
    "max_pool_3d": lambda: kernel(lambda x: F.max_pool3d(x, 3, 2, 1), randn(1, 32, 16, 56, 56)),
    "max_pool_indices": lambda: kernel(
        lambda x: F.max_pool2d(x, 2, return_indices=True), randn(4, 64, 112, 112)
    ),
    "max_pool_small_planes": lambda: kernel(
        lambda x: F.max_pool2d(x, 3, 1, 1), randn(16, 832, 7, 7)
    ),
    "global_pool": lambda: kernel(lambda x: F.adaptive_avg_pool2d(x, 1), randn(16, 2048, 7, 7)),
    "area": lambda: kernel(resize((300, 400), "area"), randn(1, 3, 1080, 1920)),
    "nearest_uneven": lambda: kernel(resize((100, 152), "nearest"), randn(1, 256, 38, 57)),
    "linear_1d": lambda: kernel(resize((22050,), "linear"), randn(8, 16, 16000)),
    "bilinear_down": lambda: kernel(resize((224, 224)), randn(8, 3, 480, 640)),
    "bilinear_channels_last": lambda: kernel(resize((96, 96)), channels_last(1, 128, 40, 40)),
    "bilinear_small_planes": lambda: kernel(resize((14, 14)), randn(4, 1024, 7, 7)),
    "bilinear_uint8_planar": lambda: kernel(resize((360, 640)), planes(1, 3, 720, 1280)),
    "antialias_uint8_planar": lambda: kernel(
        resize((256, 341), antialias=True), planes(4, 3, 768, 1024)
    ),
    "antialias_4k": lambda: kernel(
        resize((1080, 1920), "bicubic", antialias=True), torch.rand(1, 3, 2160, 3840)
    ),
    "resize_into_pad": lambda: kernel(letterbox, photo(1080, 1920)),
    "resize_into_cat": lambda: kernel(
        lambda low, skip: torch.cat([resize((128, 128))(low), skip], 1),
        randn(1, 64, 64, 64),
        randn(1, 32, 128, 128),
    ),
}
