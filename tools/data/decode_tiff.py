"""Decodes a TIFF with tifffile. For many kinds of TIFF, Pillow silently gives wrong numbers."""

import logging
import re
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PREDICTOR, TiffFile, TiffPage

from torchloom.base.errors import InputError
from torchloom.tools.data.arrays import as_bytes
from torchloom.tools.data.decode_image import (
    Decoded,
    decode_with_pillow,
    note_further_frames,
    orientation_from,
    require_within_limit,
)
from torchloom.tools.data.deep_image import DeepImage
from torchloom.tools.messages import counted, note

_COLOUR_SAMPLES: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,  # CMYK
}
_UNPREDICTED = (COMPRESSION.NONE, COMPRESSION.PACKBITS)


def _as_note(record: logging.LogRecord) -> bool:
    """Turns tifffile's log messages, about damage that it tolerates, into notes."""
    note(record.getMessage())
    return False


logging.getLogger("tifffile").addFilter(_as_note)


def decode_tiff(file: BinaryIO) -> Decoded:
    with TiffFile(file) as tiff:
        if not tiff.pages:
            raise InputError("cannot read it: it is a TIFF that holds no image, or is cut short")
        page = tiff.pages.first
        require_within_limit(page.imagewidth * page.imagelength * page.imagedepth)
        _repair_tags(page, tiff.filehandle.size)
        _check_completeness(page, tiff.filehandle.size)
        if _needs_pillows_colours(page):
            return decode_with_pillow(file)
        if tiff.pages.is_multipage or page.imagedepth > 1:
            note_further_frames()
        return Decoded(_image(page), orientation_from(_orientation_tag(page)))


def _repair_tags(page: TiffPage, file_size: int) -> None:
    """Some writers omit tags, or copy ones that no longer apply. Tolerate both, as libtiff does."""
    if page.photometric != PHOTOMETRIC.YCBCR:
        page.subsampling = None
    if page.compression in _UNPREDICTED and page.predictor != PREDICTOR.NONE:
        note("its predictor is ignored, as it does not go with its compression")
        page.predictor = PREDICTOR.NONE
    if not ("StripByteCounts" in page.tags or "TileByteCounts" in page.tags):
        page.databytecounts = tuple(np.diff([*page.dataoffsets, file_size]).tolist())


def _check_completeness(page: TiffPage, file_size: int) -> None:
    # A JPEG decoder would invent the missing data. Uncompressed pixels are counted when they are
    # read, whatever the tags say.
    ends = (start + count for start, count in zip(page.dataoffsets, page.databytecounts))
    if page.compression != COMPRESSION.NONE and max(ends, default=0) > file_size:
        raise InputError("cannot read it: it is cut short")
    if not all(page.databytecounts):
        note(f"some of its strips or tiles hold no data, and are read as {page.nodata}")


def _needs_pillows_colours(page: TiffPage) -> bool:
    """Whether it is 8-bit YCbCr or Lab, which Pillow converts to RGB and tifffile does not."""
    if page.compression == COMPRESSION.NONE and page.is_subsampled:
        raise InputError("its colours are subsampled but not compressed, which is not supported")
    if page.photometric == PHOTOMETRIC.CIELAB and page.axes.startswith("S"):  # Pillow misreads it.
        raise InputError("its Lab colours are in separate planes, which is not supported")
    is_encoded = page.photometric in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
    return (is_encoded or page.compression == COMPRESSION.OJPEG) and page.bitspersample == 8


def _orientation_tag(page: TiffPage) -> object:
    in_xmp = re.search(r'tiff:Orientation(?:="|>)(\d)', str(page.tags.valueof("XMP")))
    return page.tags.valueof("Orientation", int(in_xmp[1]) if in_xmp else 1)


def _unsupported(page: TiffPage) -> InputError:
    kind = getattr(page.photometric, "name", page.photometric)
    dtype = "an unknown type" if page.dtype is None else page.dtype
    samples = f"{counted(page.samplesperpixel, 'sample')} of {page.bitspersample} bits"
    return InputError(f"a TIFF of the kind {kind} with {samples} ({dtype}) is not supported")


def _image(page: TiffPage) -> Image.Image | DeepImage:
    colour, alpha = _samples(page)
    # Only unsigned numbers of up to 16 bits are taken for shades from black to white.
    is_shaded = colour.dtype.kind == "u" and page.bitspersample <= 16
    white = 2**page.bitspersample - 1 if is_shaded else None
    if page.photometric == PHOTOMETRIC.PALETTE:
        if page.colormap is None or not white or white > 255:
            raise _unsupported(page)
        image = _as_pillows(np.dstack([colour, as_bytes(alpha, white)]))
        shift = 8 if page.colormap.max() > 255 else 0  # Some writers store bytes, as libtiff knows.
        image.putpalette((page.colormap.T >> shift).astype(np.uint8).tobytes())
        return image
    if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
        colour = _unpremultiplied(page, colour, alpha, white)
    colour = _brightness(page, colour, white)
    pixels = np.dstack([colour, alpha]) if alpha.size else colour
    if white and white <= 255:
        return _as_pillows(as_bytes(pixels, white))
    return DeepImage(pixels, white)


def _samples(page: TiffPage) -> tuple[NDArray[Any], NDArray[Any]]:
    """The colour and the alpha, as HWC. The alpha may have no channel."""
    count = _COLOUR_SAMPLES.get(page.photometric)
    is_real = page.dtype is not None and page.dtype.kind in "biuf"
    if not count or count > page.samplesperpixel or not is_real:
        raise _unsupported(page)
    planes = page.asarray(squeeze=False)[:, 0]  # Either its first axis or its last has the samples.
    samples = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    samples = samples.astype(np.uint8) if samples.dtype == np.bool else samples
    used = count + (page.extrasamples[:1] != (EXTRASAMPLE.UNSPECIFIED,))
    if page.samplesperpixel > used:
        note(
            f"it is read as the first {used} of its {page.samplesperpixel} channels; .npy keeps all"
        )
    return samples[..., :count], samples[..., count:used]


def _unpremultiplied(
    page: TiffPage, colour: NDArray[Any], alpha: NDArray[Any], white: int | None
) -> NDArray[Any]:
    """The colour before it was multiplied by the alpha."""
    if colour.dtype.kind == "f":
        return np.asarray(np.divide(colour, alpha, out=np.zeros_like(colour), where=alpha != 0))
    if not white:
        raise _unsupported(page)
    plain = np.minimum(colour.astype(np.uint32) * white // np.maximum(alpha, 1), white)
    return np.asarray(plain * (alpha != 0), colour.dtype)


def _brightness(page: TiffPage, colour: NDArray[Any], white: int | None) -> NDArray[Any]:
    """Grey or RGB. Samples that measure ink (CMYK, or white as zero) are inverted."""
    if page.photometric == PHOTOMETRIC.SEPARATED:
        if not white:
            raise _unsupported(page)
        light = white - colour.astype(np.uint32)
        return np.asarray((light[..., :3] * light[..., 3:] + white // 2) // white, colour.dtype)
    # Without the tag, assume that zero is white up to 8 bits (scans), and black above
    # (instruments).
    is_guessed = "PhotometricInterpretation" not in page.tags and page.bitspersample > 8
    if page.photometric != PHOTOMETRIC.MINISWHITE or is_guessed:
        return colour
    if white:
        return np.asarray(white - colour)
    note("its 0 is white, but its numbers have no range, so they are not inverted")
    return colour


def _as_pillows(pixels: NDArray[Any]) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
