"""Pillow's tap tables. All is float64 and unfused, and the order of each sum and product counts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchloom.dialects.loom_axes import Axis, AxisKind
from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import tap_tables
from torchloom.shape_lib.dtypes import FLOAT64, INT32, INT64
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.pillow import BoxedAxis
from torchloom.shape_lib.symbolic import Dim, Truth, bounds, choose, maximum, minimum, real, trunc

_WEIGHT_BITS = 22
_FRACTION_BITS = 52  # of a float64


class Filter(NamedTuple):
    radius: float
    weight: Callable[[Value], Value]  # of a tap's offset from the centre, which has a sign


def _symmetric(radius: float, weight: Callable[[Value], Value]) -> Filter:
    return Filter(radius, lambda offset: weight(abs(offset)))


def _box(offset: Value) -> Value:
    return ((offset > -0.5) & (offset <= 0.5)).to(FLOAT64)


def _hamming(d: Value) -> Value:
    angle, level, swing = d * math.pi, float(np.float32(0.54)), float(np.float32(0.46))
    windowed = angle.math("sin") / angle * (angle.math("cos") * swing + level)
    return d.builder.select(d.eq(0), 1, d.builder.select(d < 1, windowed, 0))


def _spline(d: Value, *pieces: Value) -> Value:
    """Piece n holds up to a distance of n + 1/2."""
    weight = d.builder.constant(0, d.dtype)
    for n, piece in reversed(list(enumerate(pieces))):
        weight = d.builder.select(d < n + 0.5, piece, weight)
    return weight


def _magic_sharp_2013(d: Value) -> Value:
    return _spline(d, 17 / 16 - d * d * (7 / 4), (1 - d) * (7 / 4 - d), (d - 2.5) * (d - 2.5) / -8)


def _magic_sharp_2021(d: Value) -> Value:
    return _spline(
        d,
        577 / 576 - d * d * (239 / 144),
        (d - 1) * (35 / 36) * (d - 239 / 140),
        (d - 2) * (1 / 6) * (65 / 24 - d),
        (d - 3) * (1 / 36) * (d - 15 / 4),
        (d - 4.5) * (d - 4.5) * (-1 / 288),
    )


FILTERS = {
    "box": Filter(0.5, _box),
    "bilinear": _symmetric(*tap_tables.TRIANGLE),
    "hamming": _symmetric(1, _hamming),
    "bicubic": _symmetric(*tap_tables.cubic(-0.5, near=[False] * 2, far=[False] * 3)),
    "lanczos": _symmetric(*tap_tables.LANCZOS),
    "mks2013": _symmetric(2.5, _magic_sharp_2013),
    "mks2021": _symmetric(4.5, _magic_sharp_2021),
}


def filtered(b: TensorBuilder, kernel: Filter, axis: BoxedAxis, copies: Truth) -> Taps:
    """The taps along `axis`. If it `copies`, each output is one input, from the box's start on."""
    stretch = real("max", axis.step, 1.0)
    reach, end = real("mul", stretch, kernel.radius), axis.before - 1
    limit = choose(copies, 1, minimum(maximum(trunc(real("mul", reach, 2)), 0) + 2, axis.before))

    def centre(output: Dim) -> Value:
        return (b.value(output, INT32).to(FLOAT64) + 0.5) * axis.step + axis.start

    def edge(side: int) -> Tensor:
        def position(output: Dim) -> Value:
            x = (centre(output) + real("mul", reach, side) + 0.5).math("floor") - int(side > 0)
            copied = b.value(output, INT32).to(FLOAT64) + axis.start
            return b.select(copies, copied, x).clamp(0, end)

        return b.tabulate(Ranked((axis.after,), INT32), position)

    first, last = edge(-1), edge(1)

    def share(k: Dim, o: Dim) -> Value:
        position = first[o] + k
        offset = (position.to(FLOAT64) - centre(o) + 0.5) * real("div", 1.0, stretch)
        return b.select(position <= last[o], b.select(copies, 1, kernel.weight(offset)), 0)

    # Outputs are innermost, because an output has too few taps to fill a vector.
    shares = b.tabulate(Ranked((limit, axis.after), FLOAT64), share)

    def add_tap(o: Shape, k: Shape, total: Value) -> list[Value]:
        """A conditional step is never reordered."""
        return [b.select(shares[*k, *o].eq(0), total, total + shares[*k, *o])]

    [total] = b.reduce([b.full(Ranked((axis.after,), FLOAT64), 0)], [limit], add_tap)

    def weight(o: Dim, k: Dim) -> Value:
        scaled = shares[k, o] / b.select(total[o].eq(0), 1, total[o]) * (1 << _WEIGHT_BITS)
        return scaled + b.constant(0.5, FLOAT64).math("copysign", scaled)

    weights = b.tabulate(Ranked((axis.after, limit), INT32), weight)
    tables = [first, last, weights, b.full(Ranked((), INT32), _WEIGHT_BITS)]
    return Taps(axis.after, Axis(axis.dim, kind=AxisKind.WIDE_FIXED_POINT), limit, tables)


def nearest(b: TensorBuilder, axis: BoxedAxis) -> Tensor:
    """Which input each output copies. That is `axis.before` if it lies past the last one.

    Pillow adds the step to a coordinate once for each output, and rounds each time. Between two
    powers of two, all additions but the first round alike. So each such stretch takes one round.
    """
    like, step = Ranked((axis.after,), FLOAT64), axis.step

    def next_power(x: Value) -> Value:
        return ((x.bitcast(INT64) >> _FRACTION_BITS) + 1 << _FRACTION_BITS).bitcast(FLOAT64)

    def advance(x: Value, left: Value) -> list[Value]:
        for _ in range(2):
            previous, x, left = x, b.select(left > 0, x + step, x), (left - 1).maximum(0)
        stride, border = x + step - x, next_power(previous)
        count = b.select(x < border, ((border - x) / stride).math("floor").minimum(left), 0)
        return [x + count * stride, left - count]

    def one_round(_: Shape, __: Shape, x: Value, left: Value) -> list[Value]:
        return b.branch(left > 0, lambda: advance(x, left), lambda: [x, left])

    initial = [
        b.full(like, real("add", axis.start, real("mul", step, 0.5))),
        b.tabulate(like, lambda output: output),
    ]
    # The first coordinate is at least half a step, which bounds the powers of two after it.
    rounds = int(min(bounds(axis.after)[1], INT32.highest)).bit_length() + 3
    coordinates, _ = b.reduce(initial, [rounds], one_round)
    return coordinates.map(lambda x: x.clamp(0, axis.before), INT32)
