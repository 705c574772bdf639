"""Finds the memory of an array that is exported by Arrow's C data interface, as Pillow's are."""

import ctypes
from typing import Any


class _Array(ctypes.Structure):
    """The start of an `ArrowArray`."""


_Array._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "nulls", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_Array))),
]
_array_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_Array), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_of_bytes(capsule: Any) -> int:
    """For an array of bytes, or of lists of them. The memory lasts as long as `capsule` does."""
    array = _array_in(capsule, b"arrow_array").contents
    if array.n_children:
        array = array.children[0].contents
    return int(array.buffers[1] + array.offset)  # The first buffer marks nulls.
