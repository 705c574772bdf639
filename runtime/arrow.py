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
    """An Arrow array with the rows of an image's core, one after the other. It keeps them alive."""
    if _owns_blocks(core) and Image.core.get_alignment() == 1:
        with suppress(ValueError):  # It lies in several blocks.
            return core.__arrow_c_array__()
    block: Any = Image.core.new_block(core.mode, core.size)
    block.paste(core, (0, 0, *core.size))
    return block.__arrow_c_array__()


def address_of_bytes(capsule: Any) -> int:
    """For an array of bytes, or of lists of them. The memory lasts as long as `capsule` does."""
    array = _Array.from_address(_address_in(capsule, b"arrow_array"))
    if array.n_children:
        array = array.children[0].contents
    return int(array.buffers[1] + array.offset)  # The first buffer marks nulls.


def _owns_blocks(core: Any) -> bool:
    """False for mapped memory, whose export crashes Pillow 12, and ignores the stride in 13.

    Python cannot tell: `readonly` is often reset, by users and by `thumbnail`.
    """
    return (word := _word_for_blocks()) is not None and bool(_words(core)[word])


@cache
def _word_for_blocks() -> int | None:
    """Its place differs between releases. It alone is null for just the mapped one of two images."""
    own, mapped = Image.new("L", (1, 1)), Image.frombuffer("L", (1, 1), bytearray(1))
    pairs = enumerate(zip(_words(own.im), _words(mapped.im)))
    found = [n for n, (word, other) in pairs if word and not other]
    return found[0] if len(found) == 1 else None


def _words(core: Any) -> Any:
    return (ctypes.c_void_p * _LEADING_WORDS).from_address(_address_in(core.ptr, b"Pillow Imaging"))
