"""Reads an image file as the tensor that a parameter takes."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from torchloom.base.errors import InputError
from torchloom.runtime.signature import TensorSpec
from torchloom.shape_lib.dtypes import BOOL, UINT8
from torchloom.tools.data.arrays import as_bytes, converted, scaled
from torchloom.tools.data.decode import decode
from torchloom.tools.data.deep_image import Colour, DeepImage, note_ignored_alpha
from torchloom.tools.data.layouts import MODES, possible_layouts, rearranged, size_of
from torchloom.tools.messages import note


class Picture:
    """An upright image, as `tensor`. `layout` and `white` tell how to write a result like it."""

    def __init__(self, path: Path, spec: TensorSpec, options: Namespace) -> None:
        self._spec, self._options = spec, options
        decoded = decode(path)
        self.layout = _layout(decoded.upright_size, spec, options.layout)
        pixels, self.white = self._pixels(decoded.image, size_of("C", self.layout, spec.sizes))
        numbers = self._numbers(decoded.upright(np.atleast_3d(pixels)))
        self.tensor = rearranged(numbers, "HWC", self.layout)

    def _pixels(
        self, image: Image.Image | DeepImage, channels: int | None
    ) -> tuple[NDArray[Any], int | None]:
        """The pixels, and the value of white. That is None if they are not brightness."""
        spec = self._spec
        if isinstance(image, DeepImage):
            background = _colour(name) if (name := self._options.background) else None
            return image.in_channels(channels, background, spec.name), image.white
        takes_labels = spec.dtype.kind == "int" and spec.dtype is not UINT8 and channels == 1
        if image.mode in ("P", "PA") and (takes_labels or self._options.indices):
            if channels not in (1, None):
                raise InputError(f"indices are one channel, but {spec.name} has {channels}")
            return np.atleast_3d(np.asarray(image))[..., 0], None
        return np.asarray(self._in_channels(image, channels)), 255

    def _in_channels(self, image: Image.Image, channels: int | None) -> Image.Image:
        name, background = self._spec.name, self._options.background
        hint = "; --indices reads a label map" * (image.mode == "P")
        is_grey, has_alpha = Image.getmodebase(image.mode) == "L", image.has_transparency_data
        if has_alpha:
            image = image.convert("RGBA")
        if has_alpha and background:
            image = Image.alpha_composite(Image.new("RGBA", image.size, _colour(background)), image)
            has_alpha = False
        mode = MODES[channels or (1 if is_grey else 3) + has_alpha]
        if has_alpha and "A" not in mode and np.asarray(image.getchannel("A")).min() < 255:
            note_ignored_alpha(name)
        if image.mode not in ("RGB", "RGBA") and not is_grey:
            image = image.convert("RGB")
        if "L" in mode and not is_grey and np.ptp(np.asarray(image)[..., :3], axis=2).any():
            note(f"colours are turned to grey for {name}{hint}")
        return image if image.mode == mode else image.convert(mode)  # `convert` always copies.

    def _numbers(self, pixels: NDArray[Any]) -> NDArray[Any]:
        spec, white, range_ = self._spec, self.white, self._options.range
        if white and spec.dtype.is_float:
            if range_ is None:
                note(f"black to white is 0 to 1 in {spec.name}; --range sets other numbers")
            return scaled(pixels, white, range_ or (0, 1), spec)
        if white and spec.dtype is BOOL:
            if len(np.unique(pixels[pixels != 0])) > 1:
                raise InputError(
                    f"{spec.name} is a mask, but this has several shades besides black"
                )
            return np.asarray(pixels != 0)
        if white and white > 255 and spec.dtype is UINT8:
            note(f"{white.bit_length()} bits are rounded to 8 for {spec.name}")
            return as_bytes(pixels, white)
        return converted(pixels, spec)


def _colour(name: str) -> Colour:
    try:
        return ImageColor.getrgb(name)[:3]
    except ValueError:
        raise InputError(f"--background takes a name or #rrggbb, but is '{name}'") from None


def _layout(size: tuple[int, int], spec: TensorSpec, chosen: str | None) -> str:
    sizes, subject = spec.sizes, f"{spec.name} is {spec}"
    possible = possible_layouts(sizes, chosen)
    if not possible:
        raise InputError(
            f"{subject}, which is not one image{f' as {chosen}' * bool(chosen)}; use .npy"
        )
    # Prefer layouts in which the channels are static: a fixed size of 3 means channels, not rows.
    likely = [layout for layout in possible if size_of("C", layout, sizes)] or possible
    wanted = {layout: [size_of(axis, layout, sizes) for axis in "WH"] for layout in likely}
    fitting = [
        layout
        for layout, (width, height) in wanted.items()
        if (width or size[0], height or size[1]) == size
    ]
    if not fitting:
        width, height = (fixed or "any" for fixed in wanted[likely[0]])
        raise InputError(
            f"it is {size[0]} x {size[1]} pixels, but {subject}, which as {likely[0]} "
            f"takes {width} x {height}; resize it, or export the model with dynamic sizes"
        )
    if len(fitting) > 1:
        raise InputError(f"{subject}, which may be {' or '.join(fitting)}; choose with --layout")
    return fitting[0]
