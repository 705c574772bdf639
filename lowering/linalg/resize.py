"""Resizing. Nearest modes look pixels up; every other mode is a tap table for each axis."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from torchloom.dialects.loom_axes import Axis, AxisKind
from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg import tap_tables as tables
from torchloom.lowering.linalg.eager_order import EAGER_LANES, weighted_sum
from torchloom.shape_lib.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType, promote
from torchloom.shape_lib.indices import Order, Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.resize import OVERLOADS, Resize, ResizedAxis, resized_axes
from torchloom.shape_lib.symbolic import Dim, Truth, all_of, any_of, equal, surely

Lookup = Callable[[Dim], Dim]

_ANTIALIASING = {
    "bilinear": tables.TRIANGLE,
    "bicubic": tables.SOFT_CUBIC,
    "lanczos": tables.LANCZOS,
}


def resize(
    kind: Resize,
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    *arguments: Any,
    input_order: Order,
    is_rounded: bool,
    is_unfused: bool = False,
    has_one_thread: bool = False,
) -> Tensor:
    axes = resized_axes(kind, x.shape, *arguments)
    by_pixel = _eager_goes_by_pixel(x, input_order, axes)
    if has_one_thread and kind.mode == "bilinear" and x.dtype is not UINT8:
        by_pixel = any_of(by_pixel, x.shape[1] == 3)
    if kind.copies:
        centred = kind.mode == "nearest-exact"
        sources = partial(nearest_sources, b, centred, x.dtype, by_pixel)
        return copy_pixels(b, result, x, axes, sources, partial(without_rounding, centred=centred))
    if kind.antialias or x.dtype is UINT8:
        axes = [axis for axis in axes if axis.before != axis.after]
    if not axes:
        return x
    is_fused = any_of(by_pixel, not is_unfused or x.dtype is not FLOAT32)
    taps = [_taps(b, kind, axis, x.dtype, by_pixel, is_fused) for axis in axes]
    [mixed] = b.separable("sum", [x], taps, INT32 if x.dtype is UINT8 else x.dtype.widened)
    is_plain_bilinear = kind.mode == "bilinear" and not kind.antialias and x.dtype is FLOAT32
    if is_rounded and is_plain_bilinear and by_pixel is not False:
        return b.tabulate(
            result, lambda *i: b.when(by_pixel, lambda: _by_corners(x, taps, i), lambda: mixed[i])
        )
    return mixed.to(x.dtype)


def _by_corners(x: Tensor, taps: Sequence[Taps], index: Shape) -> Value:
    """One pixel of eager's channels-last kernel. Its last few channels add in another order."""
    b, (batch, channel, *point) = x.builder, index

    def ends(axis: Taps, output: Dim) -> list[tuple[Dim, Value]]:
        *pixels, weights = axis.tables
        last = x.shape[axis.axis.dim] - 1
        return [(b.index(own[output], 0, last), weights[output, k]) for k, own in enumerate(pixels)]

    corners = list(product(*map(ends, taps, point)))
    values = [x[batch, channel, row, column] for (row, _), (column, _) in corners]
    weights = [down * across for (_, down), (_, across) in corners]
    return b.when(
        channel < x.shape[1] - x.shape[1] % EAGER_LANES,
        lambda: weighted_sum(values, weights, (2, 3, 1, 0)),
        lambda: weighted_sum(values, weights, (1, 0, 2, 3)),
    )


def _eager_goes_by_pixel(x: Tensor, order: Order, axes: Sequence[ResizedAxis]) -> Truth:
    """Whether eager uses its channels-last kernels, which round unlike the general one."""
    is_channels_last = len(axes) > 1 and order == (0, *range(2, x.rank), 1)
    is_small = len(axes) == 2 and axes[0].after + axes[1].after <= 128
    return any_of(is_small, all_of(is_channels_last, x.shape[1] >= 4))


def filter_of(kind: Resize) -> tables.Filter:
    if kind.antialias:
        return _ANTIALIASING[kind.mode]
    return tables.CUBIC if kind.mode == "bicubic" else tables.TRIANGLE


def _taps(
    b: TensorBuilder,
    kind: Resize,
    axis: ResizedAxis,
    dtype: DType,
    by_pixel: Truth,
    is_fused: Truth,
) -> Taps:
    kernel, weight_type = filter_of(kind), FLOAT64 if dtype is UINT8 else dtype.widened
    if kind.antialias:
        taps = tables.antialiased(b, kernel, axis, weight_type)
        return tables.fixed_point(b, taps) if dtype is UINT8 else taps
    is_cubic = kind.mode == "bicubic"
    taps = tables.interpolating(
        b, kernel, axis, weight_type, dtype is UINT8 or not is_cubic, is_fused
    )
    if dtype is UINT8:
        return tables.fixed_point(b, tables.merged_at_edges(b, taps))
    if dtype is weight_type:
        return taps
    first, last, exact = taps.tables

    def stored(weight: Value) -> Value:
        return weight.to(dtype).to(weight_type)

    def weight(o: Dim, k: Dim) -> Value:
        """Eager's general kernel keeps its weights in the 16-bit type."""
        if is_cubic:
            return stored(exact[o, k])
        second = stored(exact[o, 1])
        return b.select(by_pixel, exact[o, k], b.select(equal(k, 0), stored(1 - second), second))

    return replace(taps, tables=[first, last, b.tabulate(exact, weight)])


def copy_pixels(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    axes: Sequence[ResizedAxis],
    sources: Callable[[ResizedAxis], Tensor],
    formula: Callable[[ResizedAxis], Lookup | None],
) -> Tensor:
    """Looks pixels up by each axis's `formula` if it has one, or else in its table of `sources`."""
    if formula(axes[-1]) is None and not surely(axes[-1].after <= axes[-1].before):
        # Enlarging would gather each pixel several times; one axis at a time gathers less.
        taps = [
            Taps(a.after, Axis(a.dim, taps=1, kind=AxisKind.LOOKUP), 1, [sources(a)]) for a in axes
        ]
        dtype = x.dtype.widened if x.dtype.is_float else promote(x.dtype, INT32)
        [copied] = b.separable("copy", [x], taps, dtype)
        return copied.to(x.dtype)

    def lookup(axis: ResizedAxis) -> Lookup:
        if exact := formula(axis):
            return exact
        table = sources(axis)
        return lambda output: b.index(table[output], 0, axis.before - 1)

    lookups = {axis.dim: lookup(axis) for axis in axes}
    return b.tabulate(
        result,
        lambda *index: x[[lookups[d](i) if d in lookups else i for d, i in enumerate(index)]],
    )


def nearest_sources(
    b: TensorBuilder, centred: bool, dtype: DType, by_pixel: Truth, axis: ResizedAxis
) -> Tensor:
    """Which input pixel each output along `axis` copies."""
    precise = FLOAT64 if dtype is FLOAT64 else FLOAT32

    def source(output: Dim) -> Value:
        position = b.value(output, FLOAT32)
        quick = tables.step(b, axis, FLOAT32) * (position + 0.5 if centred else position)
        if centred:
            general = tables.coordinate(b, axis, output, precise).maximum(0) + 0.5
            return tables.pixel_at(b.select(by_pixel, quick, general.to(FLOAT32)), axis)
        general = tables.step(b, axis, precise) * b.value(output, precise)
        pixel = tables.pixel_at(b.select(by_pixel, quick, general.to(FLOAT32)), axis)
        for factor in (1, 2):
            shortcut = all_of(by_pixel, equal(axis.after, factor * axis.before))
            pixel = b.select(shortcut, output // factor, pixel)
        return pixel

    return b.tabulate(Ranked((axis.after,), INT32), source)


def _exact_factors(axis: ResizedAxis) -> list[int]:
    """For a power of two, float32 is exact."""
    return [] if surely(axis.before + axis.after >= 2**22) else [2**power for power in range(6)]


def whole_factor(axis: ResizedAxis) -> int | None:
    """How many copies a nearest resize makes of each pixel, if no rounding can change that."""
    fitting = (n for n in _exact_factors(axis) if axis.after == axis.before * n)
    return next((n for n in fitting if axis.scale in (None, n)), None)


def without_rounding(axis: ResizedAxis, centred: bool) -> Lookup | None:
    """The lookup as integer arithmetic, which needs no gather."""
    if copies := whole_factor(axis):
        return lambda output: output // copies
    for factor in _exact_factors(axis):
        divides = axis.scale is None and axis.before == axis.after * factor
        if divides or (axis.scale == 1 / factor and axis.after == axis.before // factor):
            return lambda output: output * factor + factor // 2 * centred
    return None


lowers.each({name: partial(resize, kind) for name, kind in OVERLOADS.items()}, has_exact_form=True)
