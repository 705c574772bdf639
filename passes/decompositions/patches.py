"""Moving elements between the channels and blocks of pixels."""

from typing import Any

from torchloom.dialects.shorthands import Ops
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.symbolic import Dim, equal


def _image_shape(x: TensorMeta, factor: Dim, name: str) -> Shape:
    require(factor >= 1, f"{name} must be at least 1, but is {factor}")
    require(x.rank >= 3, f"input must have at least 3 dimensions, but has shape {list(x.dims)}")
    return x.dims


def _regrouped(ops: Ops, x: TensorMeta, parts: Shape, order: Shape, merged: Shape) -> Any:
    """Splits the last three axes into `parts`, puts those in `order`, and merges them again."""
    batch = x.dims[:-3]
    axes = [*range(len(batch)), *(len(batch) + axis for axis in order)]
    return ops("view", ops("permute", ops("view", x, [*batch, *parts]), axes), [*batch, *merged])


@decomposes("pixel_shuffle", layout=Layout.LIKE_INPUT, is_cheap_to_repeat=True)
def pixel_shuffle(ops: Ops, x: TensorMeta, factor: Dim) -> Any:
    if x.shape is None:
        return x
    *_, channels, height, width = _image_shape(x, factor, "upscale_factor")
    misfit = f"the square of upscale_factor {factor} must divide the {channels} channels"
    require(equal(channels % (factor * factor), 0), misfit)
    kept = channels // (factor * factor)
    parts = (kept, factor, factor, height, width)
    return _regrouped(ops, x, parts, (0, 3, 1, 4, 2), (kept, height * factor, width * factor))


@decomposes("pixel_unshuffle", layout=Layout.LIKE_INPUT, is_cheap_to_repeat=True)
def pixel_unshuffle(ops: Ops, x: TensorMeta, factor: Dim) -> Any:
    if x.shape is None:
        return x
    *_, channels, height, width = _image_shape(x, factor, "downscale_factor")
    for size in (height, width):
        misfit = f"downscale_factor {factor} must divide the height {height} and the width {width}"
        require(equal(size % factor, 0), misfit)
    rows, columns = height // factor, width // factor
    parts = (channels, rows, factor, columns, factor)
    return _regrouped(ops, x, parts, (0, 2, 4, 1, 3), (channels * factor * factor, rows, columns))
