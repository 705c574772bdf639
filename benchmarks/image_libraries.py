"""Libraries that users pick to resize photos. Each gets the image in its own form beforehand.

None of them gives PyTorch's pixels, so their results are not compared.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Resize(NamedTuple):
    before: tuple[int, int]  # height and width
    after: tuple[int, int]
    mode: str
    antialias: bool

    def __str__(self) -> str:
        sizes = " to ".join("x".join(map(str, size)) for size in (self.before, self.after))
        return f"{sizes}, {self.mode}" + ", antialiased" * self.antialias

    @property
    def always_filtered(self) -> bool:
        """Whether a library that always antialiases does the same work."""
        return self.antialias or self.after >= self.before


Call = Callable[[], Any] | None


def opencv(pixels: NDArray[Any], resize: Resize) -> Call:
    import cv2

    cv2.setNumThreads(1)
    plain = cv2.INTER_CUBIC if resize.mode == "bicubic" else cv2.INTER_LINEAR
    method = cv2.INTER_AREA if resize.antialias else plain
    return partial(cv2.resize, pixels, resize.after[::-1], interpolation=method)


def fast_image_resize(pixels: NDArray[Any], resize: Resize) -> Call:
    from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    kind = {1: PixelType.U8, 3: PixelType.U8x3, 4: PixelType.U8x4}[pixels.shape[2]]
    shape = FilterType.catmull_rom if resize.mode == "bicubic" else FilterType.bilinear
    options = ResizeOptions(ResizeAlg.convolution(shape), use_alpha=False)
    resizer, source = Resizer(), ImageData(*resize.before[::-1], kind, pixels.tobytes())

    def call() -> Any:
        resizer.resize(source, result := ImageData(*resize.after[::-1], kind), options)
        return result

    return call if resize.always_filtered else None


def pic_scale(pixels: NDArray[Any], resize: Resize) -> Call:
    from pic_scale import Plan, Resampling
    from PIL import Image

    image = Image.fromarray(pixels.squeeze())
    shape = getattr(Resampling, resize.mode.upper())
    plan = Plan(image.size, resize.after[::-1], shape, image.mode, premultiply_alpha=False)
    return partial(plan.resize, image) if resize.always_filtered else None


LIBRARIES = {"OpenCV": opencv, "fast_image_resize": fast_image_resize, "pic-scale": pic_scale}
