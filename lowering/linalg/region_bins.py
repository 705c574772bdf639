"""Where the bins of each box lie along one axis of a map, rounded as torchvision rounds them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torchloom.lowering.builder.segments import bisect
from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import BFLOAT16, FLOAT32, INT32, INT64, DType
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Float, constant


def coordinate_type(dtype: DType) -> DType:
    """Torchvision computes coordinates in float16 too. It has no kernels for bfloat16."""
    return FLOAT32 if dtype is BFLOAT16 else dtype


def _as_int32(x: Value, rounding: str) -> Value:
    """What does not fit becomes the lowest number, as it does in torchvision on x86."""
    whole = x.to(x.dtype.widened).math(rounding)
    return x.builder.select(abs(whole) < 2.0**31, whole, INT32.lowest).to(INT32)


@dataclass(frozen=True)
class BoxAxis:
    """The boxes along one axis of `size` pixels. Each box has so many `bins`."""

    rois: Tensor
    column: int  # of the boxes' starts
    scale: Float
    size: Dim
    bins: Dim

    @property
    def dtype(self) -> DType:
        return coordinate_type(self.rois.dtype)

    def ends(self, box: Dim) -> list[Value]:
        return [self.rois[box, self.column + n].to(self.dtype) * self.scale for n in (0, 2)]

    def per_box(self, dtype: DType, element: Callable[[Dim], Value]) -> Tensor:
        return self.rois.builder.tabulate(Ranked(self.rois.shape[:1], dtype), element)

    def per_bin(self, dtype: DType, element: Callable[[Dim, Dim], Value]) -> Tensor:
        return self.rois.builder.tabulate(Ranked((self.rois.shape[0], self.bins), dtype), element)


def box_axes(x: Ranked, rois: Tensor, scale: Float, height: Dim, width: Dim) -> list[BoxAxis]:
    return [BoxAxis(rois, 2, scale, x.shape[2], height), BoxAxis(rois, 1, scale, x.shape[3], width)]


def image_numbers(x: Ranked, rois: Tensor) -> Callable[[Dim], Dim]:
    """The image that each box lies in. A fraction is cut off."""
    b, count = rois.builder, x.shape[0]

    def checked(box: Dim) -> Value:
        number = rois[box, 0].to(rois.dtype.widened)
        is_valid = (number > -1) & (number < count)
        b.check(is_valid, f"a box's batch index is out of range for a batch of {count}")
        return b.select(is_valid, number, 0).to(INT64).minimum(count - 1)

    numbers = b.tabulate(Ranked(rois.shape[:1], INT64), checked)
    return lambda box: b.index(numbers[box], 0, count - 1)


class Run(NamedTuple):
    """For each box and bin, a run of pixels or of samples."""

    first: Tensor
    length: Tensor


class Tap(NamedTuple):
    pixel: Dim
    weight: Value


class Samples:
    """The evenly spaced points at which each bin is sampled.

    Only those of the run `inside` are near a pixel. A NaN counts as inside, and so shows.
    """

    def __init__(self, axis: BoxAxis, ratio: Dim, aligned: bool) -> None:
        self.b, self.axis, self.ratio = axis.rois.builder, axis, max(constant(ratio), 0)

        def ends(box: Dim) -> list[Value]:
            return [end - 0.5 if aligned else end for end in axis.ends(box)]

        def bin_length(box: Dim) -> Value:
            start, end = ends(box)
            return (end - start if aligned else (end - start).maximum(1)) / axis.bins

        self.lengths = axis.per_box(axis.dtype, bin_length)
        self.starts = axis.per_bin(axis.dtype, lambda k, n: ends(k)[0] + n * self.lengths[k])
        first = axis.per_bin(INT32, lambda k, n: self._count_before(k, n, is_far_end=False))
        count = axis.per_bin(INT32, lambda k, n: self._count_before(k, n, True) - first[k, n])
        self.inside = Run(first, count)

    def count(self, box: Dim) -> Value:
        """Of the samples in each of a box's bins. It may be negative."""
        if self.ratio:
            return self.b.constant(self.ratio, INT32)
        return _as_int32(self.lengths[box], "ceil")

    def position(self, box: Dim, bin_: Dim, sample: Value) -> Value:
        dtype = self.axis.dtype
        middle = (sample.to(FLOAT32) + 0.5).to(dtype)
        at = self.starts[box, bin_] + middle * self.lengths[box] / self.count(box).to(dtype)
        return at.to(dtype.widened)

    def taps(self, box: Dim, bin_: Dim, n: Dim) -> list[Tap]:
        """The two pixels around the `n`th sample that is inside."""
        last = self.axis.size - 1
        at = self.position(box, bin_, self.inside.first[box, bin_] + n).clamp(0, last)
        low = self.b.select(at > 0, at, 0).to(INT64).minimum(last)
        fraction, pixels = at - low.to(at.dtype), (low, (low + 1).minimum(last))
        weights = 1 - fraction, fraction
        return [Tap(self.b.index(i, 0, last), weight) for i, weight in zip(pixels, weights)]

    def _count_before(self, box: Dim, bin_: Dim, is_far_end: bool) -> Value:
        """How many samples precede an end of the map. Halving finds that quickly in any box."""
        size, falls = self.axis.size, self.lengths[box] < 0

        def precedes(sample: Value) -> Value:
            at = self.position(box, bin_, sample)
            sides = (~(at < -1), ~(at > size)) if is_far_end else (at > size, at < -1)
            return self.b.select(falls, *sides)

        return bisect(self.b, self.ratio or self.count(box).maximum(0), precedes)


def whole_pixels(axis: BoxAxis, is_inclusive: bool, limit: Dim) -> Run:
    """The pixels below `limit` that each bin overlaps, once the box's ends are rounded."""
    dtype = axis.dtype

    def edge(box: Dim, n: Dim, rounding: str) -> Value:
        start, end = (_as_int32(end, "round") for end in axis.ends(box))
        length = (end - start + int(is_inclusive)).maximum(1).to(dtype) / axis.bins
        return (start + _as_int32(n * length, rounding)).clamp(0, limit)

    first = axis.per_bin(INT32, lambda k, n: edge(k, n, "floor"))
    count = axis.per_bin(INT32, lambda k, n: (edge(k, n + 1, "ceil") - first[k, n]).maximum(0))
    return Run(first, count)
