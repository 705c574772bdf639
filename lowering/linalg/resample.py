"""Resizing by ONNX's conventions, which only say where each output lies in the input.

Coordinates are float64 with a single division, so one that is whole or a half comes out exactly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from torchloom.lowering.builder.control import Condition
from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg import tap_tables as tables
from torchloom.lowering.linalg.resize import Lookup, copy_pixels, without_rounding
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType
from torchloom.shape_lib.meta import Ranked, axis_of
from torchloom.shape_lib.rules.resample import CROPPING, Conventions
from torchloom.shape_lib.rules.resize import ResizedAxis
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    Truth,
    all_of,
    choose,
    equal,
    less,
    negate,
    real,
)


def mixing_type(dtype: DType) -> DType:
    """The type in which pixels of `dtype` are weighted and added."""
    return dtype.widened if dtype.is_float else FLOAT32 if dtype.size == 1 else FLOAT64


def saturated(x: Value, dtype: DType) -> Value:
    """`x` as a `dtype`: for integers the nearest one, or on a tie the even one."""
    if x.dtype.is_float and dtype.kind == "int":
        x = x.to(FLOAT64) if dtype.bits > 16 else x
        highest = min(dtype.highest, math.nextafter(2.0**63, 0))
        x = x.builder.select(x.is_nan(), 0, x.math("roundeven").clamp(dtype.lowest, highest))
    return x.to(dtype)


@dataclass(frozen=True)
class _Placement:
    """Where the outputs lie along one axis. Those of a backward crop are made in reverse."""

    b: TensorBuilder
    how: Conventions
    axis: ResizedAxis
    start: Float = 0.0
    end: Float = 1.0

    @property
    def scale(self) -> Float:
        axis = self.axis
        return real("div", axis.after, axis.before) if axis.scale is None else axis.scale

    @property
    def unchanged(self) -> Truth:
        known = [(self.start, 0.0), (self.end, 1.0)]
        known += [] if self.axis.scale is None else [(self.axis.scale, 1.0)]
        differ = (less(a, b) for pair in known for a, b in (pair, pair[::-1]))
        return all_of(equal(self.axis.before, self.axis.after), *map(negate, differ))

    def ascending(self, output: Dim) -> Dim:
        """Maps an output to its row in the tables, and back. A backward crop is reversed there."""
        return choose(less(self.end, self.start), self.axis.after - 1 - output, output)

    def coordinate(self, output: Dim) -> Value:
        b, axis, name, is_long = self.b, self.axis, self.how.coordinates, self.axis.after > 1
        numbers = output, axis.before, axis.after, self.scale, self.start, self.end
        x, before, after, scale, start, end = (b.value(number, FLOAT64) for number in numbers)
        if name in ("align_corners", CROPPING):
            spread = start * (before - 1) + x * (end - start) * (before - 1) / (after - 1)
            middle = (start + end) * 0.5 * (before - 1) if name == CROPPING else 0
            return b.select(is_long, spread, middle)
        x = x if name == "asymmetric" else x + 0.5
        x = x * before / after if axis.scale is None else x / scale
        if name in ("asymmetric", "tf_half_pixel_for_nn"):
            return x
        if name == "half_pixel_symmetric" and axis.scale is not None:
            x = before / 2 * (1 - after / (scale * before)) + x
        return b.select(is_long if name == "pytorch_half_pixel" else True, x - 0.5, 0)

    def outside(self) -> Tensor:
        def is_outside(output: Dim) -> Value:
            x = self.coordinate(output)
            return (x < 0) | (x > self.axis.before - 1)

        return self.b.tabulate(Ranked((self.axis.after,), BOOL), is_outside)

    def centre(self, row: Dim) -> Value:
        """The coordinate for a row of a table. Only a crop's can be far outside."""
        x = self.coordinate(self.ascending(row))
        margin = int(self.how.coordinates != CROPPING)
        return self.b.select(x.is_nan(), 0, x).clamp(-margin, self.axis.before - 1 + margin)

    def sources(self) -> Tensor:
        def source(row: Dim) -> Value:
            x = self.centre(row)
            x = x.to(FLOAT32) if self.how.rounding == "legacy" else x
            fraction = x - x.math("floor")
            goes_up: dict[str, Condition] = {
                "round_prefer_floor": fraction > 0.5,
                "round_prefer_ceil": fraction >= 0.5,
                "floor": False,
                "ceil": fraction > 0,
                "legacy": (fraction > 0) & less(self.scale, 1.0),
            }
            pixel = x.math("floor").to(INT32) + self.b.value(goes_up[self.how.rounding], INT32)
            return self.b.select(self.unchanged, row, pixel.clamp(0, self.axis.before - 1))

        return self.b.tabulate(Ranked((self.axis.after,), INT32), source)

    def formula(self) -> Lookup | None:
        mode = self.how.aten_mode(self.axis)
        return None if mode is None else without_rounding(self.axis, mode == "nearest-exact")

    def taps(self, dtype: DType) -> Taps:
        how = self.how
        kernel = tables.TRIANGLE if how.mode == "linear" else tables.cubic(how.cubic_a)
        scale = self.scale if how.antialias else 1.0
        return tables.centred(
            self.b,
            kernel,
            self.axis,
            dtype,
            self.centre,
            scale,
            how.exclude_outside,
            self.unchanged,
        )


@lowers("torchloom.resample")
def resample(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    dims: Sequence[Dim],
    sizes: Sequence[Dim],
    scales: Sequence[Float] | None,
    roi: Sequence[Float] | None,
    *options: Any,
) -> Tensor:
    how, placements = Conventions(*options), {}
    for dim, n in sorted((axis_of(dim, x.rank), n) for n, dim in enumerate(dims)):
        axis = ResizedAxis(
            dim, x.shape[dim], result.shape[dim], scales[n] if scales else None, False
        )
        placement = _Placement(b, how, axis, *(roi or ())[n :: len(dims)])
        # A lone pixel lies at 0 in any crop, and is all that any filter reads.
        if placement.unchanged is not True and (axis.before, axis.after) != (1, 1):
            placements[dim] = placement
    if not placements:
        return x
    if how.mode == "nearest":
        resized = copy_pixels(
            b,
            result,
            x,
            [placement.axis for placement in placements.values()],
            lambda axis: placements[axis.dim].sources(),
            lambda axis: placements[axis.dim].formula(),
        )
    else:
        dtype = mixing_type(x.dtype)
        [resized] = b.separable("sum", [x], [p.taps(dtype) for p in placements.values()], dtype)
    if roi is None and resized.dtype is x.dtype:
        return resized
    if roi is None:
        return resized.map(lambda value: saturated(value, x.dtype), x.dtype)
    outside = {dim: placement.outside() for dim, placement in placements.items()}

    def cropped(*index: Dim) -> Value:
        rows = [placements[d].ascending(i) if d in placements else i for d, i in enumerate(index)]
        is_outside = reduce(or_, (table[index[dim]] for dim, table in outside.items()))
        fill = saturated(b.value(how.fill, FLOAT64), x.dtype)
        return b.select(is_outside, fill, saturated(resized[rows], x.dtype))

    return b.tabulate(result, cropped)
