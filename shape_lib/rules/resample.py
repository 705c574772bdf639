"""Resizing any axes by any of ONNX's conventions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import (
    TensorMeta,
    axis_of,
    require,
    require_at_least,
    require_entries,
    rule,
)
from torchloom.shape_lib.rules.resize import LONGEST_AXIS, ResizedAxis
from torchloom.shape_lib.symbolic import Dim, Float, all_of, any_of, equal, less, real, surely

_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32)
CROPPING = "tf_crop_and_resize"
CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinates": (
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
        *("asymmetric", "tf_half_pixel_for_nn", CROPPING),
    ),
    # "legacy" is ONNX Runtime's before opset 11: in float32, ceil when shrinking, else floor.
    "rounding": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "legacy"),
}


class Conventions(NamedTuple):
    """The op's last arguments. `fill` is for outputs that a crop puts outside the input."""

    mode: str
    coordinates: str
    rounding: str
    cubic_a: float
    antialias: bool
    exclude_outside: bool
    fill: Float

    def aten_mode(self, axis: ResizedAxis) -> str | None:
        """The mode of `F.interpolate` that means the same for `axis`, in exact arithmetic."""
        grows = surely(axis.after >= axis.before) and axis.scale in (None, *_POWERS_OF_TWO)
        is_centred = self.coordinates == "half_pixel" or (
            self.coordinates == "pytorch_half_pixel" and (grows or surely(axis.after > 1))
        )
        if self.mode == "linear":
            return "linear" if is_centred and (grows or not self.antialias) else None
        if self.mode == "cubic":
            is_plain = self.cubic_a == -0.75 and not self.antialias and not self.exclude_outside
            return "cubic" if is_centred and is_plain else None
        if self.coordinates == "asymmetric":
            is_floor = self.rounding == "floor" or (self.rounding == "legacy" and grows)
            return "nearest" if is_floor else None
        has_no_ties = grows and power_of_two(axis) is not None
        rounds_up = self.rounding == "round_prefer_ceil" or (
            self.rounding == "round_prefer_floor" and has_no_ties
        )
        return "nearest-exact" if is_centred and rounds_up else None


def power_of_two(axis: ResizedAxis) -> float | None:
    """The scale, if it is known to be a small power of two, for which float32 is exact."""
    for factor in _POWERS_OF_TWO:
        if axis.scale == factor or (axis.scale is None and axis.after == axis.before * factor):
            return float(factor)
        if axis.scale == 1 / factor or (axis.scale is None and axis.before == axis.after * factor):
            return 1 / factor
    return None


@rule("torchloom.resample")
def resample(
    x: TensorMeta,
    dims: Sequence[Dim],
    sizes: Sequence[Dim],
    scales: Sequence[Float] | None,
    roi: Sequence[Float] | None,
    *options: Any,
) -> TensorMeta:
    """Without `scales`, they follow from the sizes. `roi` lists all starts, then all ends."""
    how = Conventions(*options)
    for name, known in CHOICES.items():
        given = getattr(how, name)
        require(given in known, f"{name} must be one of {', '.join(known)}, but is '{given}'")
    require(isinstance(how.cubic_a, float), "cubic_a must be a constant")
    if how.mode != "nearest":
        x.require_dtype(*dtypes.FLOATS, *dtypes.INTEGERS)
    axes = [axis_of(dim, x.rank, "an axis") for dim in dims]
    require(len(set(axes)) == len(axes) <= x.rank, f"axes must differ, but are {list(dims)}")
    require((roi is None) != (how.coordinates == CROPPING), f"roi goes with {CROPPING}")
    for name, values, each in (("sizes", sizes, 1), ("scales", scales, 1), ("roi", roi, 2)):
        if values is not None:
            require_entries(values, each * len(axes), name)
    for end in roi or ():
        require(all_of(less(-math.inf, end), less(end, math.inf)), f"roi must be finite: {roi}")
    require_at_least(sizes, 0, "sizes")
    shape = list(x.dims)
    for n, (axis, size) in enumerate(zip(axes, sizes)):
        for length in (shape[axis], size):
            require(length <= LONGEST_AXIS, f"a resized axis of {length} exceeds {LONGEST_AXIS}")
        is_empty = equal(size, 0)
        require(any_of(is_empty, shape[axis] >= 1), f"axis {axis} is empty and cannot be enlarged")
        if scales is not None:
            scaled = real("mul", shape[axis], scales[n])
            is_near = all_of(less(real("sub", size, 0.75), scaled), less(scaled, size + 2))
            require(any_of(is_empty, is_near), f"scales {scales} do not give sizes {list(sizes)}")
        shape[axis] = size
    return TensorMeta(tuple(shape), x.dtype)
