"""The ops behind `F.interpolate`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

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
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.symbolic import Dim, Float, real, trunc

# Tap tables hold positions as int32; float32 coordinates are meaningless long before that.
LONGEST_AXIS = 2**31 - 2**8


class Resize(NamedTuple):
    mode: str
    rank: int
    antialias: bool = False

    @property
    def copies(self) -> bool:
        return self.mode in ("nearest", "nearest-exact")


RESIZES = {
    **{f"upsample_nearest{rank}d": Resize("nearest", rank) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": Resize("nearest-exact", rank) for rank in (1, 2, 3)},
    "upsample_linear1d": Resize("linear", 1),
    "upsample_bilinear2d": Resize("bilinear", 2),
    "upsample_trilinear3d": Resize("trilinear", 3),
    "upsample_bicubic2d": Resize("bicubic", 2),
    "_upsample_bilinear2d_aa": Resize("bilinear", 2, antialias=True),
    "_upsample_bicubic2d_aa": Resize("bicubic", 2, antialias=True),
    "_upsample_lanczos2d_aa": Resize("lanczos", 2, antialias=True),
}
OVERLOADS = {name + suffix: kind for name, kind in RESIZES.items() for suffix in ("", ".vec")}


class ResizedAxis(NamedTuple):
    dim: int
    before: Dim
    after: Dim
    scale: Float | None
    align_corners: bool


def scaled_sizes(sizes: Shape, scales: Sequence[Float]) -> list[Dim]:
    require_entries(scales, len(sizes), "scale_factors")
    for scale in scales:
        message = f"scale_factors must be finite and not negative, but is {list(scales)}"
        require(not isinstance(scale, float) or 0 <= scale < math.inf, message)
    return [trunc(real("mul", size, scale)) for size, scale in zip(sizes, scales)]


def resized_axes(
    kind: Resize, shape: Shape, output_size: Sequence[Dim] | None, *options: Any
) -> list[ResizedAxis]:
    """Reads either overload's arguments: `.vec` has a list of scales, the other one per axis."""
    scales: list[Any]
    align_corners, *scales = (False, *options) if kind.copies else options
    if output_size is None or isinstance(scales[0], list):
        require(
            (output_size is None) != (scales[0] is None),
            "exactly one of output_size and scale_factors must be given",
        )
        scales = scales[0]
        output_size = scaled_sizes(shape[2:], scales)
    require_entries(output_size, kind.rank, "output_size")
    require_at_least(output_size, 1, "output_size")
    # PyTorch ignores a scale that is not positive.
    usable = [None if isinstance(s, float | int) and not s > 0 else s for s in scales]
    return [
        ResizedAxis(dim, shape[dim], size, scale, bool(align_corners))
        for dim, (size, scale) in enumerate(zip(output_size, usable + [None] * kind.rank), 2)
    ]


def resize(kind: Resize, x: TensorMeta, *arguments: Any) -> TensorMeta:
    shape = x.with_rank(kind.rank + 2)
    x.require_dtype(*dtypes.FLOATS, *([dtypes.UINT8] if kind.copies or kind.rank == 2 else []))
    require_filled(shape[1:], shape)
    axes = resized_axes(kind, shape, *arguments)
    for size in (size for axis in axes for size in (axis.before, axis.after)):
        require(size <= LONGEST_AXIS, f"a resized axis of {size} exceeds {LONGEST_AXIS}")
    return TensorMeta((*shape[:2], *(axis.after for axis in axes)), x.dtype)


for _name, _kind in OVERLOADS.items():
    rule(
        _name,
        is_resize=True,
        depends_on_layout=True,
        depends_on_build="linear" in _kind.mode and not _kind.antialias,
        layout=Layout.LIKE_IMAGE if _kind.rank == 2 and not _kind.copies else Layout.LIKE_INPUT,
        float32_under_autocast=() if _kind.mode == "lanczos" else ("cuda",),
    )(partial(resize, _kind))
