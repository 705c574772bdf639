"""The gradients of sampling at the points of a grid.

The input's gradient spreads each point's over its taps. The grid's gathers from those taps.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import and_, mul
from typing import Any, NamedTuple

from torchloom.dialects.loom_axes import Axis, AxisKind
from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.eager_order import weighted_sum
from torchloom.lowering.linalg.sampling import SampledAxis, pixel_centres, sampled_axes
from torchloom.shape_lib import symbolic
from torchloom.shape_lib.dtypes import BOOL, INT32, INT64
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, choose, equal


def _coordinates(grid: Tensor, n: Dim, point: Sequence[Dim]) -> list[Value]:
    """In the order of the input's axes."""
    return [grid[n, *point, k].to(grid.dtype.widened) for k in reversed(range(len(point)))]


def _for_input(like: Ranked, grad: Tensor, grid: Tensor, axes: Sequence[SampledAxis]) -> Tensor:
    b, (batch, _, *points), dtype = grad.builder, grad.shape, grad.dtype.widened
    counts, index_type = (
        [axis.tap_count for axis in axes],
        integer_type_for(symbolic.product(like.shape[2:])),
    )

    def taps(n: Dim, tap: Dim, point: Sequence[Dim]) -> list[tuple[SampledAxis, Value, Dim]]:
        positions = map(SampledAxis.position, axes, _coordinates(grid, n, point))
        return list(zip(axes, positions, unravel(tap, counts)))

    def position(n: Dim, tap: Dim, *point: Dim) -> Value:
        pixels = [axis.pixel(at, k).to(index_type) for axis, at, k in taps(n, tap, point)]
        flat = pixels[0]
        for axis, pixel in zip(axes[1:], pixels[1:]):
            flat = flat * axis.size + pixel
        return b.select(reduce(Value.__or__, pixels) >= 0, flat, -1)

    def weight(n: Dim, tap: Dim, *point: Dim) -> Value:
        return reduce(mul, (axis.weight(at, k) for axis, at, k in taps(n, tap, point)))

    shape = (batch, symbolic.product(counts), *points)
    positions = b.tabulate(Ranked(shape, index_type), position)
    weights = b.tabulate(Ranked(shape, dtype), weight)
    return b.spread(Ranked(like.shape, dtype), grad.to(dtype), positions, weights).to(like.dtype)


class _Tap(NamedTuple):
    """Along one axis. `slope` is the derivative of its weight by the position."""

    pixel: Dim
    exists: Value
    weight: Value
    slope: Value


def _taps(axis: SampledAxis, coordinate: Value) -> list[_Tap]:
    at = axis.position(coordinate)

    def tap(k: int) -> _Tap:
        own: Value | int
        if axis.mode == "bilinear":
            pixel, own = axis.left_pixel(at), axis.tap_in_pair(at, k)
        else:
            pixel, own = axis.pixel(at, k).to(INT32), k
        return _Tap(*axis.place(pixel, k), axis.weight(at, own), axis.slope(at, own))

    return [tap(k) for k in range(axis.tap_count)]


def _for_grid(
    like: Ranked, grad: Tensor, x: Tensor, grid: Tensor, axes: list[SampledAxis]
) -> Tensor:
    """An infinite pixel or gradient gives what eager's form of each sum gives."""
    b, dtype, (batch, channels, *points) = grad.builder, grad.dtype.widened, grad.shape

    def add_channel(index: Shape, channel: Shape, *sums: Value) -> list[Value]:
        n, *point = index
        taps = list(map(_taps, axes, _coordinates(grid, n, point)))
        scale = grad[n, *channel, *point].to(dtype)

        def exists(corner: Sequence[_Tap]) -> Value:
            return reduce(and_, (tap.exists for tap in corner))

        def read(*corner: _Tap) -> Value:
            value = x[n, *channel, *(tap.pixel for tap in corner)].to(dtype)
            return b.select(exists(corner), value, 0)

        def by_differences(along: int) -> Value:
            (first, second), across = taps[along], taps[1 - along]
            order = 1 - 2 * along
            steps = [read(*(second, k)[::order]) - read(*(first, k)[::order]) for k in across]
            weights = [tap.weight * second.slope for tap in across]
            return b.multiply_add(weighted_sum(steps, weights), scale, sums[along])

        def by_corners(along: int) -> Value:
            total = sums[along]
            for corner in product(*taps):
                factors = (tap.slope if k == along else tap.weight for k, tap in enumerate(corner))
                more = b.multiply_add(read(*corner) * scale, reduce(mul, factors), total)
                total = b.select(exists(corner), more, total) if axes[0].in_volume else more
            return total

        is_bilinear = axes[0].mode == "bilinear" and len(axes) == 2
        return list(map(by_differences if is_bilinear else by_corners, range(len(axes))))

    zeros = b.full(Ranked((batch, *points), dtype), 0)
    sums = b.reduce([zeros] * len(axes), [channels], add_channel)

    def element(n: Dim, *index: Dim) -> Value:
        *point, wanted = index
        own = zip(axes, _coordinates(grid, n, point), sums)
        result, *others = [total[n, *point] * axis.rate(at) for axis, at, total in own][::-1]
        for k, other in enumerate(others, 1):
            result = b.select(b.value(equal(wanted, k), BOOL), other, result)
        return result

    return b.tabulate(like, element)


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    b: TensorBuilder,
    results: Any,
    grad: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: Dim,
    pad: Dim,
    corners: bool,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    axes = sampled_axes(x, mode, pad, corners, as_onnx=False)
    # In a volume, eager's forward pass moves a NaN to the border. Its backward pass does not.
    axes = [replace(axis, keeps_nan=axis.in_volume) for axis in axes]
    for_input = _for_input(x, grad, grid, axes) if wanted[0] else None
    if results[1] is None or axes[0].mode == "nearest":
        return [for_input, b.full(grid, 0)]
    return [for_input, _for_grid(grid, grad, x, grid, axes)]


@lowers("affine_grid_generator_backward")
def affine_grid_backward(
    b: TensorBuilder, result: Ranked, grad: Tensor, size: Sequence[Dim], align_corners: bool
) -> Tensor:
    """A separable sum with two outputs on each axis: plain, and weighted by the pixels' centres."""
    dtype, axes = grad.dtype.widened, range(1, grad.rank - 1)
    if 0 in grad.shape:
        return b.full(result, 0)

    def taps(axis: int) -> Taps:
        centres = pixel_centres(b, extent := grad.shape[axis], align_corners, dtype)
        first, last = (b.tabulate(Ranked((2,), INT64), lambda _: n) for n in (0, extent - 1))
        like = Ranked((2, extent), dtype)
        weights = b.tabulate(like, lambda output, k: b.select(output > 0, centres[k], 1))
        return Taps(2, Axis(axis, kind=AxisKind.WEIGHTED), extent, [first, last, weights])

    [sums] = b.separable("sum", [grad], list(map(taps, axes)), dtype)

    def element(n: Dim, row: Dim, column: Dim) -> Value:
        return sums[n, *(choose(equal(column, len(axes) - axis), 1, 0) for axis in axes), row]

    return b.tabulate(result, element)
