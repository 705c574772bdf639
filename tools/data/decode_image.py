"""The result of decoding an image, and decoding with Pillow."""

import io
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from torchloom.base.errors import InputError
from torchloom.tools.data.deep_image import DeepImage
from torchloom.tools.messages import note

# A small file can claim any size, so there is a limit. Pillow's default is below a phone's photos.
MOST_PIXELS = Image.MAX_IMAGE_PIXELS = 500_000_000

TOO_LARGE = f"it has more than {MOST_PIXELS:,} pixels, which is the limit"
_JPEG_MAGIC = b"\xff\xd8"


class Decoded(NamedTuple):
    """An image as it is stored, and the EXIF `orientation` that says how it is to be seen."""

    image: Image.Image | DeepImage
    orientation: int

    @property
    def upright_size(self) -> tuple[int, int]:
        width, height = self.image.size
        return (height, width) if self.orientation > 4 else (width, height)

    def upright(self, pixels: NDArray[Any]) -> NDArray[Any]:
        pixels = pixels.swapaxes(0, 1) if self.orientation > 4 else pixels
        pixels = pixels[::-1] if self.orientation in (3, 4, 7, 8) else pixels
        pixels = pixels[:, ::-1] if self.orientation in (2, 3, 6, 7) else pixels
        return np.ascontiguousarray(pixels)


def require_within_limit(pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise InputError(TOO_LARGE)


def note_further_frames() -> None:
    note("only the first of its frames is read")


def orientation_from(tag: object) -> int:
    for orientation in range(9):
        if tag == orientation:
            return orientation or 1  # Some cameras write 0 when they cannot tell.
    note("its orientation tag is damaged, so it is not turned upright")
    return 1


def _opened(file: BinaryIO) -> Image.Image:
    """Opens an image.

    A JPEG's malformed EXIF data is hidden from Pillow, which would give up on it.
    """
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(2) != _JPEG_MAGIC:
            raise
    head, mark, rest = (_JPEG_MAGIC + file.read()).partition(b"Exif\0\0")
    image = Image.open(io.BytesIO(head + bytes(len(mark)) + rest))
    image.info["exif"] = mark + rest[: int.from_bytes(head[-2:]) - 2 - len(mark)]
    return image


def decode_with_pillow(file: BinaryIO) -> Decoded:
    image = _opened(file)
    require_within_limit(image.width * image.height)
    storage = str([tile.args for tile in getattr(image, "tile", ())])
    if not image.mode.startswith("I") and any(f";16{end}" in storage for end in "BLN"):
        note("Pillow reads only 8 of its 16 bits, as it is not plain grey; .npy keeps all")
    # A camera's further frames are previews and depth maps.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        note_further_frames()
    image.load()
    orientation = orientation_from(_orientation_tag(image))
    if not image.mode.startswith(("I", "F")):
        return Decoded(image, orientation)
    grey = np.asarray(image)[..., None]
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        return Decoded(DeepImage(grey.astype(np.uint16), 65535), orientation)
    return Decoded(DeepImage(grey, None), orientation)


def _orientation_tag(image: Image.Image) -> object:
    """Reads just this tag. `exif_transpose` rewrites all tags, and fails on any of a wrong type."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Damage to the metadata leaves the pixels good.
        return None
