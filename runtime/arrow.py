"""Finds the memory of a PIL image, which Pillow exports by Arrow's C data interface."""

import ctypes
from contextlib import suppress
from functools import cache
from typing import Any

from PIL import Image

_LEADING_WORDS = 10  # of Pillow's `Imaging`. They include its pointers to the pixels.


class _Array(ctypes.Structure):
    """The start of an `ArrowArray`."""


_Array._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "nulls", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_Array))),
]
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def exported(core: Any) -> object:
    """An Arrow array that keeps the rows of a core alive, with no gaps. Its bands are bytes."""
    if _is_packed(core):
        with suppress(ValueError):  # It lies in several blocks.
            return core.__arrow_c_array__()
    block = Image.core.new_block(core.mode, core.size)  # type: ignore[attr-defined]
    block.paste(core, (0, 0, *core.size))
    return block.__arrow_c_array__()


def address_of_bytes(capsule: Any) -> int:
    """For an array of bytes, or of lists of them. The memory lasts as long as `capsule` does."""
    array = _Array.from_address(_address_in(capsule, b"arrow_array"))
    if array.n_children:
        array = array.children[0].contents
    return int(array.buffers[1] + array.offset)  # The first buffer marks nulls.


def _is_packed(core: Any) -> bool:
    """Whether the rows lie in Pillow's own memory, with no gaps. Its export does not check that.

    Pillow 12 crashes on mapped memory, and Python cannot tell that: `readonly` is often reset.
    """
    if (places := _places()) is None or not (words := _words(core))[places[1]]:
        return False
    width, height = core.size
    rows = (ctypes.c_size_t * height).from_address(words[places[0]])
    return bool(rows[-1] - rows[0] == (height - 1) * width * (1 if core.bands == 1 else 4))


@cache
def _places() -> tuple[int, int] | None:
    """Which words point to the rows and to the blocks. Releases differ, so two images show it."""
    images = Image.new("L", (3, 2)), Image.frombuffer("L", (3, 2), bytearray(6))
    own, mapped = (list(_words(image.im)) for image in images)
    blocks = [n for n, word in enumerate(own) if word and not mapped[n]]
    # An image of bytes has two pointers to its rows.
    rows = [n for n, word in enumerate(own) if word and word in own[:n]]
    return (rows[0], blocks[0]) if len(rows) == len(blocks) == 1 else None


def _words(core: Any) -> Any:
    return (ctypes.c_void_p * _LEADING_WORDS).from_address(_address_in(core.ptr, b"Pillow Imaging"))
