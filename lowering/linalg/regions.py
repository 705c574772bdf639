"""Pools over regions of a map. Each result loops over its own bin, whose size depends on data."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.region_bins import (
    Run,
    Samples,
    Tap,
    box_axes,
    image_numbers,
    whole_pixels,
)
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Float

Pixels = Callable[[Dim, Dim], Value]
"""One channel of one image, in the type that arithmetic runs in."""

_LOWEST_FLOAT32 = -3.4028234663852886e38


def _planes(x: Tensor, rois: Tensor, by_bin: Ranked | None = None) -> Callable[[Shape], Pixels]:
    """What the result at an index reads. If it is given `by_bin`, each bin has its own channels."""
    image = image_numbers(x, rois)

    def plane(index: Shape) -> Pixels:
        number, channel = image(index[0]), own_channel(by_bin, index) if by_bin else index[1]
        return lambda row, column: x[number, channel, row, column].to(x.dtype.widened)

    return plane


def own_channel(result: Ranked, index: Shape) -> Dim:
    (_, channel, i, j), (*_, height, width) = index, result.shape
    return (channel * height + i) * width + j


def _with_own_channels(b: TensorBuilder, pooled: Tensor) -> list[Tensor]:
    channels = b.tabulate(Ranked(pooled.shape, INT32), lambda *i: own_channel(pooled, i))
    return [pooled, channels]


def _fold_bin(
    runs: Sequence[Run],
    index: Shape,
    initial: Sequence[Value],
    step: Callable[..., Sequence[Value]],
) -> list[Value]:
    """Runs `step(m, n, *state)` for the `m`th of a bin's rows and the `n`th of its columns."""
    b, (box, _, *bins) = runs[0].length.builder, index
    rows, columns = (b.index(run.length[box, at], 0) for run, at in zip(runs, bins))

    def row(m: Dim, *state: Value) -> list[Value]:
        return b.fold(columns, state, lambda n, *carried: step(m, n, *carried))

    return b.fold(rows, initial, row)


def _fold_samples(
    axes: Sequence[Samples],
    index: Shape,
    initial: Value,
    step: Callable[[Value, list[Tap], list[Tap]], Value],
) -> Value:
    """Runs `step(state, rows, columns)` with the taps of each sample that is inside the map."""
    (box, _, i, j), (down, across) = index, axes

    def sample(m: Dim, n: Dim, state: Value) -> list[Value]:
        return [step(state, down.taps(box, i, m), across.taps(box, j, n))]

    return _fold_bin([axis.inside for axis in axes], index, [initial], sample)[0]


def _terms(pixels: Pixels, rows: list[Tap], columns: list[Tap]) -> Iterator[Value]:
    return (pixels(r.pixel, c.pixel) * (r.weight * c.weight) for r in rows for c in columns)


def _sum_of_samples(axes: Sequence[Samples], index: Shape, pixels: Pixels) -> Value:
    """Rounds as torchvision does. A pooled mask is often exactly at its threshold."""

    def add(total: Value, rows: list[Tap], columns: list[Tap]) -> Value:
        return total + reduce(Value.__add__, _terms(pixels, rows, columns))

    return _fold_samples(axes, index, axes[0].b.constant(0, axes[0].axis.dtype.widened), add)


def _sample_count(axes: Sequence[Samples], box: Dim) -> Value:
    """The product of two counts wraps around only where there are no samples."""
    b, dtype, (rows, columns) = axes[0].b, axes[0].axis.dtype.widened, (a.count(box) for a in axes)
    has_samples = (rows > 0) & (columns > 0)
    return b.select(has_samples, rows.to(dtype) * columns.to(dtype), (rows * columns).to(dtype))


def _has_samples_outside(axes: Sequence[Samples], index: Shape) -> Value:
    (box, _, i, j), (down, across) = index, axes
    rows, columns = down.count(box), across.count(box)
    is_cut = (down.inside.length[box, i] < rows) | (across.inside.length[box, j] < columns)
    return is_cut & (rows > 0) & (columns > 0)


@lowers("torchvision.roi_align")
def roi_align(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    rois: Tensor,
    scale: Float,
    height: Dim,
    width: Dim,
    ratio: Dim,
    aligned: bool,
) -> Tensor:
    axes = [Samples(axis, ratio, aligned) for axis in box_axes(x, rois, scale, height, width)]
    plane = _planes(x, rois)

    def element(*index: Dim) -> Value:
        pixels = plane(index)
        total = _sum_of_samples(axes, index, pixels)
        # Torchvision gives such samples the first pixel, at a weight of 0. A NaN there shows.
        total = b.when(
            _has_samples_outside(axes, index), lambda: total + pixels(0, 0) * 0, lambda: total
        )
        return total / _sample_count(axes, index[0]).maximum(1)

    return b.tabulate(result, element)


@lowers("torchloom.roi_align_max")
def roi_align_max(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    rois: Tensor,
    scale: Float,
    height: Dim,
    width: Dim,
    ratio: Dim,
    aligned: bool,
) -> Tensor:
    """ONNX takes the greatest weighted pixel, and not the greatest sample. Outside, that is 0."""
    axes = [Samples(axis, ratio, aligned) for axis in box_axes(x, rois, scale, height, width)]
    plane = _planes(x, rois)

    def element(*index: Dim) -> Value:
        pixels, (box, *_) = plane(index), index

        def greater(most: Value, rows: list[Tap], columns: list[Tap]) -> Value:
            return reduce(Value.maximum, _terms(pixels, rows, columns), most)

        is_empty = (axes[0].count(box) <= 0) | (axes[1].count(box) <= 0)
        lowest = b.constant(-float("inf"), x.dtype.widened)
        initial = b.select(is_empty | _has_samples_outside(axes, index), 0, lowest)
        return _fold_samples(axes, index, initial, greater)

    return b.tabulate(result, element)


@lowers("torchvision.ps_roi_align")
def ps_roi_align(
    b: TensorBuilder,
    results: Any,
    x: Tensor,
    rois: Tensor,
    scale: Float,
    height: Dim,
    width: Dim,
    ratio: Dim,
) -> list[Tensor]:
    axes = [Samples(axis, ratio, True) for axis in box_axes(x, rois, scale, height, width)]
    plane = _planes(x, rois, by_bin=results[0])

    def element(*index: Dim) -> Value:
        return _sum_of_samples(axes, index, plane(index)) / _sample_count(axes, index[0])

    return _with_own_channels(b, b.tabulate(results[0], element))


def _fold_pixels(
    runs: Sequence[Run],
    sizes: Shape,
    index: Shape,
    initial: Sequence[Value],
    step: Callable[..., Sequence[Value]],
) -> list[Value]:
    """Runs `step(row, column, *state)` for each pixel of a bin."""
    b, (box, _, *bins) = runs[0].length.builder, index
    firsts = [run.first[box, at] for run, at in zip(runs, bins)]

    def pixel(m: Dim, n: Dim, *state: Value) -> Sequence[Value]:
        places = zip(firsts, (m, n), sizes)
        row, column = (b.index((at + k).minimum(size - 1), 0, size - 1) for at, k, size in places)
        return step(row, column, *state)

    return _fold_bin(runs, index, initial, pixel)


def _area(runs: Sequence[Run], index: Shape) -> Value:
    box, _, i, j = index
    return runs[0].length[box, i].to(INT64) * runs[1].length[box, j].to(INT64)


@lowers("torchvision.roi_pool")
def roi_pool(
    b: TensorBuilder, results: Any, x: Tensor, rois: Tensor, scale: Float, height: Dim, width: Dim
) -> list[Tensor]:
    """A NaN is never the greatest, and nor is anything below the lowest float32."""
    runs = [whole_pixels(a, True, a.size) for a in box_axes(x, rois, scale, height, width)]
    plane, result = _planes(x, rois), results[0]
    lowest = _LOWEST_FLOAT32 if x.dtype.bits >= 32 else -float("inf")

    def search(index: Shape, finds_place: bool) -> list[Value]:
        pixels = plane(index)

        def greater(row: Dim, column: Dim, *state: Value) -> list[Value]:
            found = pixels(row, column), row * x.shape[3] + column
            return [b.select(found[0] > state[0], new, old) for new, old in zip(found, state)]

        most = b.select(_area(runs, index).eq(0), 0, b.constant(lowest, x.dtype.widened))
        initial = [most, b.constant(-1, INT32)][: 1 + finds_place]
        return _fold_pixels(runs, x.shape[2:], index, initial, greater)

    return [
        b.tabulate(result, lambda *i: search(i, False)[0]),
        b.tabulate(Ranked(result.shape, INT32), lambda *i: search(i, True)[1]),
    ]


@lowers("torchvision.ps_roi_pool")
def ps_roi_pool(
    b: TensorBuilder, results: Any, x: Tensor, rois: Tensor, scale: Float, height: Dim, width: Dim
) -> list[Tensor]:
    """Torchvision's CPU kernel never reads the last row or column."""
    runs = [whole_pixels(a, False, a.size - 1) for a in box_axes(x, rois, scale, height, width)]
    plane = _planes(x, rois, by_bin=results[0])

    def element(*index: Dim) -> Value:
        pixels, zero = plane(index), b.constant(0, x.dtype.widened)
        [total] = _fold_pixels(
            runs, x.shape[2:], index, [zero], lambda row, column, s: [s + pixels(row, column)]
        )
        return total / _area(runs, index).maximum(1).to(total.dtype)

    return _with_own_channels(b, b.tabulate(results[0], element))
