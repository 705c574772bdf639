"""Resizing bytes as Pillow's `Image.resize` does."""

from collections.abc import Sequence
from typing import NamedTuple

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import (
    TensorMeta,
    require,
    require_at_least,
    require_entries,
    require_filled,
    rule,
)
from torchloom.shape_lib.rules.resize import LONGEST_AXIS
from torchloom.shape_lib.symbolic import Dim, Float, all_of, less, negate, real

FILTERS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos", "mks2013", "mks2021")


class BoxedAxis(NamedTuple):
    """An axis whose part from `start` to `end` is resized. Pillow keeps those two in float32."""

    dim: int
    before: Dim
    after: Dim
    start: Float
    end: Float

    @property
    def length(self) -> Float:
        return real("float32", real("sub", self.end, self.start))

    @property
    def step(self) -> Float:
        """How far apart two neighbouring outputs are in the input."""
        return real("div", self.length, self.after)


def boxed_axes(shape: Shape, size: Sequence[Dim], box: Sequence[Float]) -> list[BoxedAxis]:
    """The height and the width."""
    left, upper, right, lower = (real("float32", edge) for edge in box)
    return [
        BoxedAxis(2, shape[2], size[0], upper, lower),
        BoxedAxis(3, shape[3], size[1], left, right),
    ]


@rule("torchloom.pillow_resize")
def pillow_resize(
    x: TensorMeta, size: Sequence[Dim], filter_: str, box: Sequence[Float]
) -> TensorMeta:
    shape = x.with_rank(4)
    x.require_dtype(dtypes.UINT8)
    require(filter_ in FILTERS, f"filter must be one of {', '.join(FILTERS)}, but is '{filter_}'")
    require_entries(size, 2, "size")
    require_entries(box, 4, "box")
    require_at_least(size, 1, "size")
    require_filled(shape[1:], shape)
    for axis in boxed_axes(shape, size, box):
        for length in (axis.before, axis.after):
            require(length <= LONGEST_AXIS, f"a resized axis of {length} exceeds {LONGEST_AXIS}")
        is_outside = less(axis.start, 0.0), less(real("float32", axis.before), axis.end)
        require(all_of(*map(negate, is_outside)), f"box {list(box)} must be inside the input")
        # The first test fails for NaN.
        is_ordered = all_of(less(-1.0, axis.length), negate(less(axis.length, 0.0)))
        require(is_ordered, f"box {list(box)} must not end before it starts")
    return TensorMeta((*shape[:2], *size), x.dtype)
