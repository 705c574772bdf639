"""Encodes a result as an image file."""

import io
from argparse import Namespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchloom.base.errors import InputError
from torchloom.runtime.signature import describe
from torchloom.tools.data.arrays import Range
from torchloom.tools.data.layouts import MODES, possible_layouts, rearranged
from torchloom.tools.messages import note

if TYPE_CHECKING:
    from torchloom.tools.data.read_image import Picture


class _Format(NamedTuple):
    name: str
    modes: tuple[str, ...]  # Pillow would silently convert some others.
    settings: dict[str, Any]


_BYTES = tuple(MODES.values())
_JPEG = _Format("JPEG", ("L", "RGB"), {"quality": 95})
_TIFF = _Format("TIFF", (*_BYTES, "I;16", "I", "F"), {})
FORMATS = {
    ".png": _Format("PNG", (*_BYTES, "I;16"), {}),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".webp": _Format("WEBP", _BYTES, {"lossless": True, "exact": True}),
    ".bmp": _Format("BMP", ("L", "RGB"), {}),
    ".pgm": _Format("PPM", ("L", "I;16"), {}),
    ".ppm": _Format("PPM", ("RGB",), {}),
}

# How far past black or white a sharp filter's ringing may go, as a fraction of the range.
_RINGING = 0.5


def encoded_image(
    name: str, x: NDArray[Any], suffix: str, options: Namespace, source: "Picture | None"
) -> bytes:
    from PIL import Image

    format_, subject = FORMATS[suffix], f"{name} is {describe(x.dtype, x.shape)}"
    pixels = rearranged(x, _layout(subject, x, options.output_layout, source), "HWC")
    is_grey, range_ = pixels.shape[2] == 1, options.output_range
    if x.dtype == np.uint16 and not is_grey and range_ is None:
        if format_ is not _TIFF:
            raise InputError(f"{subject}, and {suffix} is written with 8 bits a colour; use .tif")
        return _deep_tiff(pixels)
    is_held = {"float32": "F", "uint16": "I;16"}.get(x.dtype.name) in format_.modes
    if is_held and is_grey and range_ is None:
        pass
    elif x.dtype.kind == "f" or range_:
        is_deep = source and (source.white or 0) > 255 and is_grey and "I;16" in format_.modes
        pixels = _shades(name, pixels, range_, options.range, np.uint16 if is_deep else np.uint8)
    elif x.dtype != np.uint8 and is_grey and format_ is _JPEG:
        raise InputError(f"{subject}, and JPEG would change its labels; use .png")
    else:
        pixels = _integers(name, pixels)
    image = Image.fromarray(pixels[..., 0] if is_grey else pixels)
    if image.mode not in format_.modes:
        other = ".png" if image.mode in FORMATS[".png"].modes else ".tif"
        raise InputError(f"{subject}, and {suffix} cannot hold mode {image.mode}; use {other}")
    try:
        image.save(stream := io.BytesIO(), format_.name, **format_.settings)
    except (OSError, ValueError) as error:
        raise InputError(f"{subject}, which cannot be written as {suffix}: {error}") from None
    return stream.getvalue()


def _deep_tiff(pixels: NDArray[Any]) -> bytes:
    """Pillow has no mode for several channels of 16 bits."""
    from tifffile import imwrite

    channels, stream = pixels.shape[2], io.BytesIO()
    imwrite(
        stream,
        pixels,
        photometric="rgb" if channels > 2 else "minisblack",
        planarconfig="contig",
        extrasamples=["unassalpha"] if channels % 2 == 0 else None,
    )
    return stream.getvalue()


def _layout(subject: str, x: NDArray[Any], chosen: str | None, source: "Picture | None") -> str:
    possible = possible_layouts(x.shape, chosen)
    if not possible or not x.size:
        raise InputError(f"{subject}, which is not one image; write .npy, or pick with --result")
    if len(possible) == 1:
        return possible[0]
    for layout in possible:
        if source and layout[-3:] == source.layout[-3:]:
            note(f"a result is taken as {layout}, like the input; --output-layout changes that")
            return layout
    raise InputError(
        f"{subject}, which may be {' or '.join(possible)}; choose with --output-layout"
    )


def _shades(
    name: str, x: NDArray[Any], chosen: Range | None, input_range: Range | None, dtype: Any
) -> NDArray[Any]:
    black, white = chosen or input_range or (0, 1)
    if np.isnan(x).any():
        raise InputError(f"{name} has NaNs, which are no shade; write .npy")
    if not 0 < abs(white - black) < np.inf:
        raise InputError(f"black and white cannot be {black:g} and {white:g}; see --output-range")
    shades, steps = (x.astype(np.float64) - black) / (white - black), np.iinfo(dtype).max
    excess = max(-shades.min(), shades.max() - 1)
    if chosen is None:
        if excess > _RINGING:
            raise InputError(
                f"{name} runs from {x.min():g} to {x.max():g}, but black to white is {black:g} to "
                f"{white:g}; set them with --output-range, or write .npy"
            )
        clipped = ", and what lies beyond is clipped" * bool(excess * steps > 0.5)
        note(
            f"{black:g} to {white:g} in {name} is written as black to white{clipped}; "
            "--output-range sets other numbers"
        )
    return np.asarray(np.rint(shades.clip(0, 1) * steps), dtype)


def _integers(name: str, x: NDArray[Any]) -> NDArray[Any]:
    """A mask is black and white. Other numbers stay as they are, in as few bits as hold them."""
    if x.dtype == np.bool:
        return np.asarray(x * 255, np.uint8)
    for dtype in (np.uint8, np.uint16, np.int32)[: 3 if x.shape[2] == 1 else 1]:
        if np.iinfo(dtype).min <= int(x.min()) and int(x.max()) <= np.iinfo(dtype).max:
            return x.astype(dtype)
    raise InputError(
        f"{name} runs from {x.min()} to {x.max()}, which no such image holds; "
        "scale it with --output-range, or write .npy"
    )
