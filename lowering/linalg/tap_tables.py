"""Tap tables for resizing: which inputs each output mixes, and by what weights.

The tables are ordinary tensors, so they fold to constants when sizes are static and are computed
by the program when they are not. For ATen's ops, coordinates use PyTorch's types and roundings,
fused multiply-add included: computing them more exactly moves pixels.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import NamedTuple

from torchloom.dialects.loom_axes import Axis, AxisKind
from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import FLOAT32, FLOAT64, INT32, DType
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.resize import ResizedAxis
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    Truth,
    all_of,
    equal,
    maximum,
    minimum,
    real,
    trunc,
)


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Value], Value]  # of a distance, which is not negative


def _triangle(d: Value) -> Value:
    return (1 - d).maximum(0)


def _cubic(a: float, fuses_near: Sequence[bool], fuses_far: Sequence[bool], d: Value) -> Value:
    """Rounded as in PyTorch: near a root, that decides the sign that an infinite pixel gets."""

    def step(is_fused: bool, x: Value | float, constant: float) -> Value:
        return d.math("fma", x, constant) if is_fused else d * x + constant

    near = step(fuses_near[1], step(fuses_near[0], a + 2, -(a + 3)) * d, 1)
    far = step(fuses_far[2], step(fuses_far[1], step(fuses_far[0], a, -5 * a), 8 * a), -4 * a)
    return d.builder.select(d < 1, near, d.builder.select(d < 2, far, 0))


def _lanczos(d: Value) -> Value:
    def sinc(x: Value) -> Value:
        return d.builder.select(x.eq(0), 1, (x * math.pi).math("sin") / (x * math.pi))

    return d.builder.select(d < 3, sinc(d) * sinc(d / 3), 0)


def cubic(
    a: float, near: Sequence[bool] = (True, False), far: Sequence[bool] = (True, True, False)
) -> Filter:
    """`near` and `far` tell which steps of Horner's rule are fused, in each of the two pieces."""
    return Filter(2, partial(_cubic, a, near, far))


TRIANGLE = Filter(1, _triangle)
CUBIC = cubic(-0.75)
SOFT_CUBIC = cubic(-0.5, near=(True, True), far=(True, True, True))
LANCZOS = Filter(3, _lanczos)


def step(b: TensorBuilder, axis: ResizedAxis, dtype: DType) -> Value:
    """How far apart two neighbouring outputs are in the input."""
    if axis.align_corners:
        ratio = b.value(axis.before - 1, dtype) / b.value(maximum(axis.after - 1, 1), dtype)
        return b.select(axis.after > 1, ratio, 0)
    if axis.scale is not None:
        return b.value(real("div", 1.0, axis.scale), dtype)
    return b.value(axis.before, dtype) / b.value(axis.after, dtype)


def coordinate(
    b: TensorBuilder, axis: ResizedAxis, output: Dim, dtype: DType, is_fused: Truth = True
) -> Value:
    """Where an output lies in the input."""
    position = b.value(output, dtype)
    if axis.align_corners:
        return step(b, axis, dtype) * position
    scale, centre = step(b, axis, dtype), position + 0.5
    return b.select(is_fused, scale.math("fma", centre, -0.5), scale * centre - 0.5)


def pixel_at(x: Value, axis: ResizedAxis) -> Value:
    """The input pixel at or before coordinate `x`, which PyTorch floors as a float32."""
    floor = x.to(FLOAT32).math("floor").clamp(-1, 2**31 - 128)
    return floor.to(INT32).minimum(axis.before - 1)


def _positions(b: TensorBuilder, axis: ResizedAxis, position: Callable[[Dim], Value]) -> Tensor:
    return b.tabulate(Ranked((axis.after,), INT32), position)


def interpolating(
    b: TensorBuilder,
    kernel: Filter,
    axis: ResizedAxis,
    dtype: DType,
    may_skip: Truth,
    is_fused: Truth,
) -> Taps:
    """A fixed number of taps around each output; those past an edge read the edge.

    If the size does not change and the axis `may_skip`, the scale is ignored.
    """
    radius = kernel.radius
    unchanged = all_of(may_skip, equal(axis.before, axis.after))

    def located(output: Dim) -> tuple[Value, Value]:
        x = coordinate(b, axis, output, dtype, is_fused)
        x = b.select(unchanged, output, x.maximum(0) if radius == 1 else x)
        pixel = pixel_at(x, axis)
        return pixel, (x - pixel.to(dtype)).clamp(0, 1)

    def weight(output: Dim, k: Dim) -> Value:
        fraction = located(output)[1]
        if radius == 1:
            return b.select(equal(k, 0), 1 - fraction, fraction)
        return kernel.weight(abs(b.value(k + 1 - radius, dtype) - fraction))

    def last(output: Dim) -> Value:
        reach = (located(output)[0] + radius).minimum(axis.before - 1)
        return b.select(unchanged, output, reach)

    tables = [
        _positions(b, axis, lambda output: located(output)[0] + (1 - radius)),
        _positions(b, axis, last),
        b.tabulate(Ranked((axis.after, 2 * radius), dtype), weight),
    ]
    return Taps(axis.after, Axis(axis.dim, 2 * radius, kind=AxisKind.WEIGHTED), 2 * radius, tables)


def antialiased(b: TensorBuilder, kernel: Filter, axis: ResizedAxis, dtype: DType) -> Taps:
    """The filter, stretched to cover the inputs between outputs, and cut off at the edges."""
    ratio = real("div", axis.before, maximum(axis.after - int(axis.align_corners), 1))
    ratio = ratio if axis.scale is None or axis.align_corners else real("div", 1.0, axis.scale)
    diameter = 2 * kernel.radius
    limit = minimum(maximum(trunc(real("mul", ratio, diameter)), diameter) + 2, axis.before)
    unchanged = equal(axis.before, axis.after)
    stretch = step(b, axis, dtype).maximum(1)

    def centre(output: Dim) -> Value:
        return step(b, axis, dtype) * (b.value(output, dtype) + 0.5)

    def edge(output: Dim, side: int) -> Value:
        x = (centre(output) + stretch * (side * kernel.radius)).to(FLOAT64) + 0.5
        return x.clamp(0, axis.before).to(INT32)

    first = _positions(b, axis, lambda o: b.select(unchanged, o, edge(o, -1)))
    last = _positions(
        b, axis, lambda o: b.select(unchanged, o, edge(o, 1).minimum(first[o] + limit) - 1)
    )

    def weight(output: Dim, k: Dim) -> Value:
        distance = abs(((first[output] + k).to(dtype) - centre(output) + 0.5) * (1 / stretch))
        share = b.select(unchanged, 1, kernel.weight(distance))
        return b.select(first[output] + k <= last[output], share, 0)

    raw = b.tabulate(Ranked((axis.after, limit), dtype), weight)

    def add_tap(o: Shape, k: Shape, total: Value) -> list[Value]:
        """A conditional step is never reordered, and the weights must be eager's to the bit."""
        return [b.select(first[o] + k[0] <= last[o], total + raw[*o, *k], total)]

    [total] = b.reduce([b.full(Ranked((axis.after,), dtype), 0)], [limit], add_tap)
    weights = b.tabulate(raw, lambda o, k: raw[o, k] / b.select(total[o].eq(0), 1, total[o]))
    return Taps(axis.after, Axis(axis.dim, kind=AxisKind.WEIGHTED), limit, [first, last, weights])


def centred(
    b: TensorBuilder,
    kernel: Filter,
    axis: ResizedAxis,
    dtype: DType,
    centre: Callable[[Dim], Value],
    scale: Float,
    excludes_outside: bool,
    unchanged: Truth,
) -> Taps:
    """The filter around any float64 `centre` that never decreases, widened if `scale` is below 1.

    Taps past an edge read the edge, or are left out. The weights are scaled to add up to 1.
    """
    end, diameter = axis.before - 1, 2 * kernel.radius
    is_fixed = isinstance(scale, float) and scale >= 1
    reach = diameter if is_fixed else maximum(trunc(real("div", diameter, scale)) + 1, diameter)
    squeeze = b.value(scale, FLOAT64).minimum(1)

    def edge(output: Dim, side: int) -> Value:
        """The first tap or the last, wherever the input ends."""
        x = centre(output) + (side * kernel.radius) / squeeze
        return (x.math("floor") + int(side < 0)).minimum(end if side < 0 else math.inf)

    def share(output: Dim, position: Value) -> Value:
        return kernel.weight(abs(position - centre(output)) * squeeze)

    def add_tap(o: Shape, k: Shape, *sums: Value) -> list[Value]:
        position = edge(o[0], -1) + k[0]
        places = position < 0, (position >= 0) & (position <= end), position > end
        return [x + b.select(here, share(o[0], position), 0) for x, here in zip(sums, places)]

    zeros = [b.full(Ranked((axis.after,), FLOAT64), 0) for _ in range(3)]
    below, inside, above = b.reduce(zeros, [reach], add_tap)

    def first(output: Dim) -> Value:
        return edge(output, -1) if is_fixed else edge(output, -1).maximum(0)

    def last(output: Dim) -> Value:
        return (edge(output, -1) + (reach - 1)).minimum(edge(output, 1)).clamp(0, end)

    def weight(o: Dim, k: Dim) -> Value:
        position = first(o) + k
        own, total = share(o, position), inside[o]
        if excludes_outside:
            own = b.select((position >= 0) & (position <= end), own, 0)
        else:
            total += below[o] + above[o]
            if not is_fixed:
                own += b.select(position.eq(0), below[o], 0)
                own += b.select(position.eq(end), above[o], 0)
        # Equal shares of one pixel copy it, where a weight of zero would make NaN of an Inf.
        copy = 1 / diameter if is_fixed else 1
        return b.select(unchanged, copy, own / b.select(total.eq(0), 1, total))

    limit = diameter if is_fixed else minimum(reach, axis.before)
    tables = [
        _positions(b, axis, lambda o: b.select(unchanged, o, first(o))),
        _positions(b, axis, lambda o: b.select(unchanged, o, last(o))),
        b.tabulate(Ranked((axis.after, limit), dtype), weight),
    ]
    return Taps(
        axis.after, Axis(axis.dim, diameter * is_fixed, kind=AxisKind.WEIGHTED), limit, tables
    )


def merged_at_edges(b: TensorBuilder, taps: Taps) -> Taps:
    """The same filter with one tap for each pixel: those that read the same edge are added up."""
    first, last, weights = taps.tables
    start = first.map(lambda position: position.maximum(0))

    def weight(o: Dim, k: Dim) -> Value:
        lands = [(first[o] + j).clamp(0, last[o]).eq(start[o] + k) for j in range(taps.axis.taps)]
        return reduce(add, (b.select(here, weights[o, j], 0) for j, here in enumerate(lands)))

    return Taps(taps.size, taps.axis, taps.limit, [start, last, b.tabulate(weights, weight)])


def fixed_point(b: TensorBuilder, taps: Taps) -> Taps:
    """Weights as PyTorch rounds them for uint8: to the most bits at which all fit an int16."""
    first, last, weights = taps.tables
    [largest] = b.reduce(
        [b.full(Ranked((), FLOAT64), 0)],
        weights.shape,
        lambda _, k, most: [most.maximum(weights[k])],
    )

    def bits(most: Value) -> Value:
        return reduce(add, ((most * 2.0**p + 0.5 < 2**15).to(INT32) for p in range(1, 23)))

    shift = largest.map(bits, INT32)

    def rounded(weight: Value) -> Value:
        scaled = weight * (b.constant(1, INT32) << shift[()]).to(FLOAT64)
        return b.select(scaled < 0, scaled - 0.5, scaled + 0.5)

    axis = taps.axis._replace(kind=AxisKind.FIXED_POINT)
    return Taps(taps.size, axis, taps.limit, [first, last, weights.map(rounded, INT32), shift])
