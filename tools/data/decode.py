"""Decodes an image file: a TIFF with tifffile, and any other with Pillow."""

from pathlib import Path

from PIL import Image, UnidentifiedImageError

from torchloom.base.errors import InputError
from torchloom.tools.data.decode_image import TOO_LARGE, Decoded, decode_with_pillow

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def decode(path: Path) -> Decoded:
    with path.open("rb") as file:
        try:
            if not file.peek().startswith(_TIFF_MAGIC):
                return decode_with_pillow(file)
            from torchloom.tools.data.decode_tiff import decode_tiff

            return decode_tiff(file)
        except (InputError, ImportError, MemoryError):
            raise
        except UnidentifiedImageError:
            raise InputError("it is not an image that Pillow reads, or a .npy or .npz") from None
        except Image.DecompressionBombError:
            raise InputError(TOO_LARGE) from None
        except Exception as error:  # Each decoder raises its own types.
            raise InputError(f"cannot read it: {error}") from None
