"""The gradients of the pools over regions. Each pixel gathers from the bins that cover it.

A bin's weight on a pixel is the product of two shares, one for each axis.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.segments import Segments
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.region_bins import (
    BoxAxis,
    Run,
    Samples,
    box_axes,
    image_numbers,
    whole_pixels,
)
from torchloom.lowering.linalg.regions import own_channel
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Float, choose, maximum, surely

# With more, a pixel's vectors of channels pay for its search through the boxes.
_MOST_SPREAD_CHANNELS = 16
_MOST_PIXELS_PER_SAMPLE = 256  # A spread clears and copies all pixels, so it is not for empty maps.


class _Share(NamedTuple):
    """What a pixel gets of a bin's gradient, along one axis. It is stored as one float.

    That is NaN if the bin has no tap there, and is negated if a tap has a weight of zero. Such a
    tap turns an infinite gradient into NaN.
    """

    stored: Value

    @property
    def exists(self) -> Value:
        return ~self.stored.is_nan()

    @property
    def has_zero(self) -> Value:
        return self.stored.bitcast(INT64 if self.stored.dtype.bits == 64 else INT32) < 0


def _tabulate_shares(axis: BoxAxis, share: Callable[[Dim, Dim, Dim], Value]) -> Tensor:
    like = Ranked((axis.rois.shape[0], axis.bins, axis.size), axis.dtype.widened)
    return axis.rois.builder.tabulate(like, share)


def _shares_of_samples(samples: Samples) -> Tensor:
    b, dtype = samples.b, samples.axis.dtype.widened

    def share(box: Dim, bin_: Dim, pixel: Dim) -> Value:
        def add_sample(n: Dim, total: Value, least: Value) -> list[Value]:
            for tap in samples.taps(box, bin_, n):
                lands = b.value(tap.pixel, INT32).eq(pixel) & ~tap.weight.is_nan()
                total += b.select(lands, tap.weight, 0)
                least = b.select(lands & (tap.weight < least), tap.weight, least)
            return [total, least]

        count = b.index(samples.inside.length[box, bin_], 0)
        total, least = b.fold(count, [b.constant(0, dtype), b.constant(2, dtype)], add_sample)
        mean = total / samples.count(box).to(dtype)
        return b.select(least > 1, float("nan"), b.select(least > 0, mean, -mean))

    return _tabulate_shares(samples.axis, share)


def _shares_of_pixels(axis: BoxAxis) -> Tensor:
    """Unlike its forward pass, torchvision's backward pass reaches the last row and column."""
    b, run = axis.rois.builder, whole_pixels(axis, False, axis.size)

    def share(box: Dim, bin_: Dim, pixel: Dim) -> Value:
        first, length = run.first[box, bin_], run.length[box, bin_]
        is_inside = (first <= pixel) & (first + length > pixel)
        return b.select(is_inside, 1 / length.to(axis.dtype.widened), float("nan"))

    return _tabulate_shares(axis, share)


def _covering_bins(shares: Tensor) -> Run:
    """For each box and pixel, from the first bin that has a share in it to the last."""
    b, (boxes, bins, size) = shares.builder, shares.shape
    like = Ranked((boxes, size), INT32)

    def widen(index: Shape, bin_: Shape, first: Value, length: Value) -> list[Value]:
        exists, own = _Share(shares[index[0], *bin_, index[1]]).exists, b.value(bin_[0], INT32)
        first = b.select(length > 0, first, own)
        return [first, b.select(exists, own + 1 - first, length)]

    return Run(*b.reduce([b.full(like, 0)] * 2, [bins], widen))


def _boxes_by_image(
    x: Ranked, rois: Tensor, rows: Dim, covers: Callable[[Dim, Dim], Value]
) -> Segments:
    """For each of the `rows`, the boxes for which `covers(box, row)` holds."""
    b, image, images = rois.builder, image_numbers(x, rois), x.shape[0]
    like = Ranked((rows, rois.shape[0]), integer_type_for(images))

    def key(row: Dim, box: Dim) -> Value:
        return b.select(covers(box, row), b.value(image(box), like.dtype), images)

    return Segments(b.tabulate(like, key), images)


def _with_term(total: Value, grad: Value, down: _Share, across: _Share) -> Value:
    """Taps that do not exist are left out, whatever the gradient is."""
    b, weight, term = total.builder, down.stored * across.stored, grad.to(total.dtype)
    more = b.multiply_add(term, abs(weight), total)
    more = b.select(down.has_zero | across.has_zero, b.multiply_add(term, 0, more), more)
    return b.select(weight.is_nan(), total, more)


def _tables_of_taps(samples: Samples) -> tuple[Tensor, Tensor]:
    """The pixel, or -1, and the weight: for each of two taps, each box, and each sample in it."""
    b, axis, ratio = samples.b, samples.axis, samples.ratio
    shape = (2, axis.rois.shape[0], axis.bins * ratio)

    def tap(side: Dim, box: Dim, sample: Dim) -> tuple[Value, Value]:
        bin_, n = sample // ratio, b.value(sample % ratio, INT32)
        n -= samples.inside.first[box, bin_]
        low, high = samples.taps(box, bin_, b.index(n))
        weight = b.select(side < 1, low.weight, high.weight)
        exists = (n >= 0) & (n < samples.inside.length[box, bin_]) & ~weight.is_nan()
        pixel = b.value(choose(side < 1, low.pixel, high.pixel), INT32)
        return b.select(exists, pixel, -1), weight / ratio

    pixels = b.tabulate(Ranked(shape, INT32), lambda *i: tap(*i)[0])
    return pixels, b.tabulate(Ranked(shape, axis.dtype.widened), lambda *i: tap(*i)[1])


def _spread_samples(
    result: Ranked, grad: Tensor, rois: Tensor, samples: Sequence[Samples]
) -> Tensor:
    """With a fixed number of samples, each is a point with four taps, as in a warp."""
    b, (images, channels, height, width), ratio = grad.builder, result.shape, samples[0].ratio
    (rows, down), (columns, across) = map(_tables_of_taps, samples)
    image, points = image_numbers(result, rois), (rois.shape[0], rows.shape[2], columns.shape[2])
    dtype, index_type = result.dtype.widened, integer_type_for(images * height * width)

    def update(_: Dim, channel: Dim, box: Dim, i: Dim, j: Dim) -> Value:
        return grad[box, channel, i // ratio, j // ratio]

    def position(_: Dim, tap: Dim, box: Dim, i: Dim, j: Dim) -> Value:
        y, x = rows[tap // 2, box, i].to(index_type), columns[tap % 2, box, j].to(index_type)
        return b.select((y >= 0) & (x >= 0), (y + image(box) * height) * width + x, -1)

    def weight(_: Dim, tap: Dim, box: Dim, i: Dim, j: Dim) -> Value:
        return down[tap // 2, box, i] * across[tap % 2, box, j]

    # A tile takes a band of the first of these axes, so one image is cut by its rows.
    places = (images, height, width)[images == 1 :]
    sums = b.spread(
        Ranked((1, channels, *places), dtype),
        b.tabulate(Ranked((1, channels, *points), dtype), update),
        b.tabulate(Ranked((1, 4, *points), index_type), position),
        b.tabulate(Ranked((1, 4, *points), dtype), weight),
    )
    return b.tabulate(result, lambda n, c, *pixel: sums[0, c, *(n, *pixel)[-len(places) :]])


@lowers("torchvision._roi_align_backward")
def roi_align_backward(
    b: TensorBuilder,
    result: Ranked,
    grad: Tensor,
    rois: Tensor,
    scale: Float,
    rows: Dim,
    columns: Dim,
    images: Dim,
    channels: Dim,
    height: Dim,
    width: Dim,
    ratio: Dim,
    aligned: bool,
) -> Tensor:
    if 0 in grad.shape:
        return b.full(result, 0)
    axes = box_axes(result, rois, scale, rows, columns)
    samples = [Samples(axis, ratio, aligned) for axis in axes]
    count = rois.shape[0] * rows * columns * samples[0].ratio ** 2
    is_sparse = surely(count * _MOST_PIXELS_PER_SAMPLE < result.shape[0] * height * width)
    if count != 0 and surely(result.shape[1] <= _MOST_SPREAD_CHANNELS) and not is_sparse:
        return _spread_samples(result, grad, rois, samples)
    down, across = map(_shares_of_samples, samples)
    runs = _covering_bins(down), _covering_bins(across)
    boxes = _boxes_by_image(result, rois, height, lambda box, y: runs[0].length[box, y] > 0)

    def each_bin(
        axis: int, box: Dim, pixel: Dim, total: Value, step: Callable[[Dim, Value], Value]
    ) -> Value:
        run, last = runs[axis], axes[axis].bins - 1

        def take(n: Dim, carried: Value) -> list[Value]:
            return [step(b.index((run.first[box, pixel] + n).minimum(last), 0, last), carried)]

        return b.fold(b.index(run.length[box, pixel], 0), [total], take)[0]

    def element(n: Dim, channel: Dim, y: Dim, x: Dim) -> Value:
        def add_box(box: Dim, total: Value) -> list[Value]:
            def add_column(j: Dim, total: Value) -> Value:
                def add_bin(i: Dim, total: Value) -> Value:
                    shares = _Share(down[box, i, y]), _Share(across[box, j, x])
                    return _with_term(total, grad[box, channel, i, j], *shares)

                return each_bin(0, box, y, total, add_bin)

            return [each_bin(1, box, x, total, add_column)]

        return boxes.fold(y, n, [b.constant(0, result.dtype.widened)], add_box)[0]

    return b.tabulate(result, element)


def _by_own_channels(
    result: Ranked, grad: Tensor, rois: Tensor, mapping: Tensor, shares: Sequence[Tensor]
) -> Tensor:
    """Each channel of the map belongs to one bin."""
    b, (down, across), height = grad.builder, shares, result.shape[2]
    groups, rows, columns = (maximum(size, 1) for size in grad.shape[1:])

    def checked(*index: Dim) -> Value:
        is_own = mapping[index].eq(own_channel(grad, index))
        b.check(is_own, "channel_mapping must be what the forward op gave")
        return grad[index]

    def covers(box: Dim, row: Dim) -> Value:
        return _Share(down[box, row // height, row % height]).exists

    terms, boxes = b.tabulate(grad, checked), _boxes_by_image(result, rois, rows * height, covers)

    def element(n: Dim, channel: Dim, y: Dim, x: Dim) -> Value:
        group, i, j = unravel(channel, (groups, rows, columns))

        def add_box(box: Dim, total: Value) -> list[Value]:
            own = _Share(down[box, i, y]), _Share(across[box, j, x])
            return [_with_term(total, terms[box, group, i, j], *own)]

        return boxes.fold(i * height + y, n, [b.constant(0, result.dtype.widened)], add_box)[0]

    return b.tabulate(result, element)


@lowers("torchvision._ps_roi_align_backward")
def ps_roi_align_backward(
    b: TensorBuilder,
    result: Ranked,
    grad: Tensor,
    rois: Tensor,
    mapping: Tensor,
    scale: Float,
    rows: Dim,
    columns: Dim,
    ratio: Dim,
    *shape: Dim,
) -> Tensor:
    if 0 in grad.shape:
        return b.full(result, 0)
    axes = box_axes(result, rois, scale, rows, columns)
    shares = [_shares_of_samples(Samples(axis, ratio, True)) for axis in axes]
    return _by_own_channels(result, grad, rois, mapping, shares)


@lowers("torchvision._ps_roi_pool_backward")
def ps_roi_pool_backward(
    b: TensorBuilder,
    result: Ranked,
    grad: Tensor,
    rois: Tensor,
    mapping: Tensor,
    scale: Float,
    rows: Dim,
    columns: Dim,
    *shape: Dim,
) -> Tensor:
    if 0 in grad.shape:
        return b.full(result, 0)
    shares = list(map(_shares_of_pixels, box_axes(result, rois, scale, rows, columns)))
    return _by_own_channels(result, grad, rois, mapping, shares)


@lowers("torchvision._roi_pool_backward")
def roi_pool_backward(
    b: TensorBuilder, result: Ranked, grad: Tensor, rois: Tensor, argmax: Tensor, *_: object
) -> Tensor:
    """Each channel has places of its own, and so is spread as a batch of one channel."""
    (images, channels, height, width), bins = result.shape, grad.shape[2:]
    image, plane, dtype = image_numbers(result, rois), height * width, grad.dtype.widened
    shape, index_type = (channels, 1, grad.shape[0], *bins), integer_type_for(images * plane)

    def position(channel: Dim, _: Dim, box: Dim, *bin_: Dim) -> Value:
        at = argmax[box, channel, *bin_].to(index_type)
        b.check((at >= -1) & (at < plane), f"an argmax is outside -1 to {plane - 1}")
        return b.select(at >= 0, at + image(box) * plane, -1)

    sums = b.spread(
        Ranked((channels, 1, images, height, width), dtype),
        b.tabulate(Ranked(shape, dtype), lambda c, _, box, *bin_: grad[box, c, *bin_]),
        b.tabulate(Ranked(shape, index_type), position),
        b.full(Ranked(shape, dtype), 1),
    )
    return b.tabulate(result, lambda n, channel, *pixel: sums[channel, 0, n, *pixel])
