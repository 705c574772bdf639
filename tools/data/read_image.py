"""Reads an image file as the tensor that a parameter takes."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageOps, UnidentifiedImageError

from torchloom.errors import InputError
from torchloom.runtime.signature import TensorSpec
from torchloom.shape_lib.dtypes import BOOL, UINT8
from torchloom.tools.data.arrays import converted, scaled
from torchloom.tools.data.layouts import MODES, possible_layouts, rearranged, size_of
from torchloom.tools.messages import note


class Picture:
    """An upright image, as `tensor`. `layout` and `white` tell how to write a result like it."""

    def __init__(self, path: Path, spec: TensorSpec, options: Namespace) -> None:
        self._spec, self._options = spec, options
        image = _decoded(path)
        self.layout = _layout(image, spec, options.layout)
        pixels, self.white = self._pixels(image, size_of("C", self.layout, spec.sizes))
        self.tensor = rearranged(self._numbers(np.atleast_3d(pixels)), "HWC", self.layout)

    def _pixels(self, image: Image.Image, channels: int | None) -> tuple[NDArray[Any], int | None]:
        """With the number that stands for white, if the numbers are brightness at all."""
        spec = self._spec
        takes_labels = spec.dtype.kind == "int" and spec.dtype is not UINT8 and channels == 1
        if image.mode in ("P", "PA") and (takes_labels or self._options.indices):
            if channels not in (1, None):
                raise InputError(f"indices are one channel, but {spec.name} has {channels}")
            return np.atleast_3d(np.asarray(image))[..., 0], None
        if image.mode.startswith(("I", "F")):  # Pillow's conversions would clip these to 8 bits.
            grey, white = np.asarray(image), 65535 if image.mode.startswith("I;16") else None
            if channels in (2, 4) and not white:
                raise InputError(f"its numbers have no range, so {spec.name} can be given no alpha")
            planes = [np.full_like(grey, white) if p == "A" else grey for p in MODES[channels or 1]]
            return np.dstack(planes), white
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
            note(f"transparency is ignored for {name}; --background blends it with a colour")
        if image.mode != "RGBA" and not is_grey:
            image = image.convert("RGB")
        if "L" in mode and not is_grey and np.ptp(np.asarray(image)[..., :3], axis=2).any():
            note(f"colours are turned to grey for {name}{hint}")
        return image.convert(mode)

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
        if white == 65535 and spec.dtype is UINT8:
            note(f"16 bits are rounded to 8 for {spec.name}")
            return np.asarray(np.rint(pixels / 257), np.uint8)
        return converted(pixels, spec)


def _decoded(path: Path) -> Image.Image:
    with path.open("rb") as file:
        try:
            image: Image.Image = Image.open(file)
            storage = str([tile.args for tile in getattr(image, "tile", ())])
            if not image.mode.startswith("I") and any(f";16{end}" in storage for end in "BLN"):
                note("Pillow reads only 8 of its 16 bits, as it is not plain grey; .npy keeps all")
            # A camera's further frames are previews and depth maps.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                note("only the first of its frames is read")
            if (image.format, image.mode) == ("PPM", "I"):
                image = image.convert("I;16")
            return ImageOps.exif_transpose(image)
        except UnidentifiedImageError:
            raise InputError("it is not an image that Pillow reads, or a .npy or .npz") from None
        except Exception as error:  # Each decoder has its own.
            raise InputError(f"cannot read it: {error}") from None


def _colour(name: str) -> tuple[int, ...]:
    try:
        return ImageColor.getrgb(name)[:3]
    except ValueError:
        raise InputError(f"--background takes a name or #rrggbb, but is '{name}'") from None


def _layout(image: Image.Image, spec: TensorSpec, chosen: str | None) -> str:
    sizes, subject = spec.sizes, f"{spec.name} is {spec}"
    possible = possible_layouts(sizes, chosen)
    if not possible:
        raise InputError(
            f"{subject}, which is not one image{f' as {chosen}' * bool(chosen)}; use .npy"
        )
    # Whoever fixes a size at 3 means channels, not rows.
    likely = [layout for layout in possible if size_of("C", layout, sizes)] or possible
    wanted = {layout: [size_of(axis, layout, sizes) for axis in "WH"] for layout in likely}
    fitting = [
        layout
        for layout, (width, height) in wanted.items()
        if (width or image.width, height or image.height) == image.size
    ]
    if not fitting:
        width, height = (size or "any" for size in wanted[likely[0]])
        raise InputError(
            f"it is {image.width} x {image.height} pixels, but {subject}, which as {likely[0]} "
            f"takes {width} x {height}; resize it, or export the model with dynamic sizes"
        )
    if len(fitting) > 1:
        raise InputError(f"{subject}, which may be {' or '.join(fitting)}; choose with --layout")
    return fitting[0]
