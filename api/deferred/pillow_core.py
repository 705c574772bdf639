"""A stand-in for the core in C that holds a PIL image's pixels."""

import ctypes
import operator
from time import perf_counter
from typing import Any, NoReturn

import PIL
import torch
from PIL import Image

from torchloom.deferred.buffers import Buffer
from torchloom.deferred.layouts import Eager, dense
from torchloom.deferred.nodes import PILLOW_RESIZE, Node, Size, Varying, call, given
from torchloom.deferred.record import Record
from torchloom.deferred.steps import permuted, reshaped, sliced
from torchloom.runtime.arrow import address_of_bytes, exported

RELEASE = tuple(map(int, PIL.__version__.split(".")[:2]))
CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4, "RGBa": 4}
# The axes of rows and columns that each method flips, and whether it then swaps the two.
_TRANSPOSITIONS = {
    Image.Transpose.FLIP_LEFT_RIGHT: ((1,), False),
    Image.Transpose.FLIP_TOP_BOTTOM: ((0,), False),
    Image.Transpose.ROTATE_180: ((0, 1), False),
    Image.Transpose.ROTATE_90: ((1,), True),
    Image.Transpose.ROTATE_270: ((0,), True),
    Image.Transpose.TRANSPOSE: ((), True),
    Image.Transpose.TRANSVERSE: ((0, 1), True),
}
_MOST_PIXELS = 2**28
# Since 13, Pillow filters the columns first if that is less work. Our op does as 13 does.
_GOES_ACROSS_FIRST = RELEASE < (13, 0)


class Core:
    """`pixels` has rows, columns and channels.

    With a `lender`, it reads Pillow's own memory. That may change once the method has returned.
    """

    readonly = False

    def __init__(self, record: Record, mode: str, pixels: Node, lender: object = None) -> None:
        self._record, self._pixels, self._lender = record, pixels, lender
        self.mode, self.size = mode, (pixels.shape[1], pixels.shape[0])

    @classmethod
    def borrowing(cls, record: Record, core: Any) -> "Core":
        lender, (width, height) = exported(core), core.size
        depth = 1 if core.mode == "L" else 4  # RGB has a fourth byte.
        memory = (ctypes.c_uint8 * (height * width * depth)).from_address(address_of_bytes(lender))
        layout = dense((height, width, depth), torch.uint8)
        pixels = given(Buffer.of(torch.frombuffer(memory, dtype=torch.uint8), layout))
        return cls(record, core.mode, pixels, lender)

    def _with(self, pixels: Node) -> "Core":
        return Core(self._record, self.mode, self._record.bounded(pixels))

    def owned(self) -> "Core":
        return self if self._lender is None else self._with(self.pixels())

    def pixels(self) -> Node:
        """Without a fourth byte, and apart from Pillow's memory."""
        if self._lender is None:
            return self._pixels
        colours, record = sliced(self._pixels, 2, 0, CHANNELS[self.mode]), self._record
        with record.owner.lock:
            return record.keep(record.evaluator.copy(colours))

    def array_interface(self) -> dict[str, Any]:
        data = self._record.lend(pixels := self.pixels()).data.toreadonly()
        shape = pixels.shape[: 2 if self.mode == "L" else 3]
        return {"version": 3, "data": data, "shape": shape, "typestr": "|u1"}

    def real(self) -> Any:
        data = self._record.store(self.pixels()).tensor().numpy().reshape(-1).data
        start = perf_counter()
        core = Image.frombytes(self.mode, self.size, data).im
        self._record.ledger.copied(8 * len(data), perf_counter() - start)  # It goes pixel by pixel.
        return core

    # What Pillow's Python calls

    def __getattr__(self, name: str) -> NoReturn:
        raise Eager(f"Pillow's {name} is not compiled")

    def pixel_access(self, readonly: object) -> None:
        """`load` returns this, and the methods that we wrap ignore it."""

    def copy(self) -> "Core":
        return self

    def crop(self, box: tuple[int, int, int, int]) -> "Core":
        left, top, right, bottom = box
        if not (0 <= left < right <= self.size[0] and 0 <= top < bottom <= self.size[1]):
            raise Eager("the box is empty or reaches outside")
        pixels = sliced(sliced(self._pixels, 0, top, bottom - top), 1, left, right - left)
        return Core(self._record, self.mode, pixels, self._lender)

    def transpose(self, method: int) -> "Core":
        flipped, swaps = _TRANSPOSITIONS[Image.Transpose(operator.index(method))]
        x = self.pixels()
        x = call(x.shape, x.dtype, "flip", x, flipped) if flipped else x
        return self._with(permuted(x, (1, 0, 2)) if swaps else x)

    def resize(self, size: tuple[int, int], resample: int, box: tuple[float, ...]) -> "Core":
        (width, height), (left, top, right, bottom) = map(operator.index, size), box
        is_inside = 0 <= left < right <= self.size[0] and 0 <= top < bottom <= self.size[1]
        if not (is_inside and min(width, height) > 0 and width * height <= _MOST_PIXELS):
            raise Eager("the size or the box is empty, or reaches outside")
        name = Image.Resampling(operator.index(resample)).name.lower()
        if name == "nearest" and self._lender is not None:
            raise Eager("Pillow is quicker")
        planes = permuted(self.pixels(), (2, 0, 1))
        x = reshaped(planes, (1, *planes.shape))
        if _GOES_ACROSS_FIRST and name != "nearest":
            x = _resized(x, x.shape[2], width, name, (left, 0, right, x.shape[2]))
            box = 0, top, width, bottom
        x = _resized(x, height, width, name, box)
        return self._with(permuted(reshaped(x, x.shape[1:]), (1, 2, 0)))


def _resized(x: Node, height: int, width: int, name: str, box: tuple[float, ...]) -> Node:
    size, edges = (Size(height), Size(width)), tuple([Varying(float(edge)) for edge in box])
    return call((*x.shape[:2], height, width), torch.uint8, PILLOW_RESIZE, x, size, name, edges)
