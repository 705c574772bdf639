"""Convolutions and matrix products, all as one `loom.convolution`."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torchloom.dialects.loom_axes import Axis
from torchloom.dialects.unrolling import LONGEST_SHORT_AXIS, is_short
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.eager_order import weighted_sum
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Shape, ravel, replaced, unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.contraction import convolution_windows
from torchloom.shape_lib.symbolic import (
    Dim,
    Truth,
    all_of,
    constant,
    equal,
    product,
    surely,
    within,
)
from torchloom.shape_lib.windows import Window

# A group of one channel with fewer filters than this becomes depthwise, with the channel repeated.
_FEWEST_FILTERS = 8


def _contract(
    b: TensorBuilder,
    like: Ranked,
    x: Tensor,
    axes: Sequence[Axis],
    weight: Callable[[Shape, Dim, Dim, Shape, Dim], Value],
    batch: Ranked,
    groups: int = 1,
) -> Tensor:
    """`weight(batch, group, filter, taps, channel)` has the dtype of `batch`, and its sizes.

    Those may be ones.
    """
    split, dtype = batch.rank, like.dtype.widened
    channels, filters = x.shape[split] // groups, like.shape[split] // groups
    taps, like = [axis.taps for axis in axes], Ranked(like.shape, dtype)
    if channels == 0:
        return b.full(like, 0)

    def element(*index: Dim) -> Value:
        group, filter_, *tap, channel = index[split:]
        return weight(index[:split], group, filter_, tuple(tap), channel)

    shape = (*batch.shape, groups, filters, *taps, channels)
    weights = b.tabulate(Ranked(shape, batch.dtype), element)
    return b.convolution(like, x, weights, axes, depthwise=False)


def _pointwise_axes(start: int, rank: int) -> list[Axis]:
    return [Axis(dim, taps=1) for dim in range(start, rank)]


def _forward(
    b: TensorBuilder, like: Ranked, x: Tensor, w: Tensor, windows: Sequence[Window], groups: int
) -> Tensor:
    axes = [
        Axis(
            dim,
            constant(window.size),
            constant(window.stride),
            constant(window.before),
            constant(window.dilation),
        )
        for dim, window in enumerate(windows, 2)
    ]
    for axis in [axis for axis in axes if (axis.taps, axis.padding) == (1, 0) and axis.stride > 1]:
        # A single tap skips pixels, which then need not be fetched at all.
        source, dim = x, axis.dim
        picked = Ranked(replaced(x.shape, dim, like.shape[dim]), x.dtype)
        x = b.tabulate(picked, lambda *i: source[replaced(i, dim, i[dim] * axis.stride)])
        axes[dim - 2] = axis._replace(stride=1)
    filters, dtype = like.shape[1] // groups, like.dtype.widened
    if groups == 1 or w.shape[1] != 1 or not surely(filters < _FEWEST_FILTERS):
        batch = Ranked((1,), w.dtype)
        return _contract(
            b, like, x, axes, lambda _, g, f, k, c: w[g * filters + f, c, *k], batch, groups
        )
    repeated = Ranked(replaced(x.shape, 1, like.shape[1]), x.dtype)
    channels = b.tabulate(repeated, lambda n, c, *at: x[n, c // filters, *at])
    weights = b.tabulate(
        Ranked((*w.shape[2:], like.shape[1]), w.dtype.widened), lambda *i: w[i[-1], 0, *i[:-1]]
    )
    return b.convolution(Ranked(like.shape, dtype), channels, weights, axes, depthwise=True)


@dataclass(frozen=True)
class _Phases:
    """Some of the phases of a transposed convolution along one axis, all with as many taps.

    Tap `phase + j * period` of the kernel is tap `j` of that phase. All taps of one phase land on
    the same outputs, every stride-th, so a phase is a plain convolution.
    """

    window: Window
    first: int
    count: int
    taps: int

    @classmethod
    def of(cls, window: Window) -> list["_Phases"]:
        period = _period(window)
        taps, longer = divmod(constant(window.size), period)
        kinds = [cls(window, 0, longer, taps + 1), cls(window, longer, period - longer, taps)]
        return [kind for kind in kinds if kind.count and kind.taps]

    def axis(self, dim: int) -> Axis:
        dilation = constant(self.window.dilation * _period(self.window) // self.window.stride)
        return Axis(dim, self.taps, padding=(self.taps - 1) * dilation, dilation=dilation)

    def tap(self, phase: Dim, k: Dim) -> Dim:
        return self.first + phase + (self.taps - 1 - k) * _period(self.window)

    def source(self, output: Dim, size: Dim) -> tuple[Dim, Dim, Truth]:
        """Which of these phases, and which of its `size` pixels, gives an output; and if any."""
        stride, dilation = constant(self.window.stride), constant(self.window.dilation)
        position, period = output + self.window.before, _period(self.window)
        common = stride // period
        phase = position // common * pow(dilation // common, -1, period) % period
        pixel = position // stride if dilation == 1 else (position - phase * dilation) // stride
        lands = all_of(
            equal(position % common, 0), within(phase - self.first, self.count), within(pixel, size)
        )
        return phase - self.first, pixel, lands


def _period(window: Window) -> int:
    return constant(window.stride) // math.gcd(constant(window.stride), constant(window.dilation))


def _transposed(
    b: TensorBuilder, like: Ranked, x: Tensor, w: Tensor, windows: Sequence[Window], groups: int
) -> Tensor:
    """A convolution with a set of filters for each phase, whose results are then interleaved."""
    channels, filters = x.shape[1] // groups, w.shape[1]

    def convolved(kinds: Sequence[_Phases]) -> Tensor:
        counts, axes = [kind.count for kind in kinds], [k.axis(d) for d, k in enumerate(kinds, 2)]

        def weight(_: Shape, group: Dim, number: Dim, taps: Shape, channel: Dim) -> Value:
            own = map(_Phases.tap, kinds, unravel(number // filters, counts), taps)
            return w[group * channels + channel, number % filters, *own]

        sizes = (x.shape[axis.dim] + axis.padding for axis in axes)
        spread = Ranked((x.shape[0], groups * product(counts) * filters, *sizes), x.dtype)
        return _contract(b, spread, x, axes, weight, Ranked((1,), w.dtype), groups)

    parts = [(kinds, convolved(kinds)) for kinds in itertools.product(*map(_Phases.of, windows))]

    def element(index: Shape, left: Sequence[tuple[Sequence[_Phases], Tensor]]) -> Value:
        if not left:
            return b.constant(0, x.dtype.widened)
        (n, filter_, *at), (kinds, sums) = index, left[0]
        phases, pixels, lands = zip(*map(_Phases.source, kinds, at, sums.shape[2:]))
        counts = [groups, *(kind.count for kind in kinds), filters]
        number = ravel([filter_ // filters, *phases, filter_ % filters], counts)
        return b.when(
            all_of(*lands), lambda: sums[n, number, *pixels], lambda: element(index, left[1:])
        )

    return b.tabulate(Ranked(like.shape, x.dtype.widened), lambda *index: element(index, parts))


@lowers("convolution")
def convolution(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    dilation: Sequence[Dim],
    transposed: bool,
    output_padding: Sequence[Dim],
    groups: Dim,
) -> Tensor:
    windows = convolution_windows(weight, stride, padding, dilation)
    convolve = _transposed if transposed else _forward
    sums = convolve(b, result, x, weight, windows, constant(groups))
    if bias is None:
        return sums.to(result.dtype)
    return b.tabulate(result, lambda *index: sums[index] + bias[index[1]].to(sums.dtype))


def is_short_product(left: Shape, right: Shape) -> bool:
    is_small = is_short(left[-1]) and surely(right[-1] <= LONGEST_SHORT_AXIS)
    return len(right) > 1 and (left[-1] == 1 or is_small)


def _short_product(x: Tensor, y: Tensor, dtype: DType, index: Shape) -> Value:
    """As an elementwise op, a product of points and a small matrix fuses with its readers."""
    *rows, column = index
    batch = rows[: len(rows) - (x.rank > 1)]
    terms = range(constant(x.shape[-1]))
    return weighted_sum(
        [x.broadcast_at((*rows, k)).to(dtype) for k in terms],
        [y.broadcast_at((*batch, k, column)).to(dtype) for k in terms],
    )


def _product(b: TensorBuilder, like: Ranked, x: Tensor, y: Tensor) -> Callable[[Shape], Value]:
    """The elements of `x @ y`, not yet rounded. The columns of `y` are the filters."""
    has_columns = y.rank > 1
    rows = like.shape[: like.rank - has_columns]
    if is_short_product(x.shape, y.shape):
        return partial(_short_product, x, y, like.dtype.widened)
    # The axes along which `y` changes are the batch; along the others, rows of `x` are pixels.
    split = like.rank - 1 - (x.rank > 1) if y.rank > 2 else 0

    def pixel(*index: Dim) -> Value:
        return x.broadcast_at((*index[:split], *index[split + 1 :], index[split]))

    def weight(batch: Shape, group: Dim, column: Dim, taps: Shape, channel: Dim) -> Value:
        return y.broadcast_at((*batch, channel, column)) if has_columns else y[channel]

    def with_channels(count: Dim, dtype: DType) -> Ranked:
        return Ranked((*rows[:split], count, *rows[split:]), dtype)

    pixels = b.tabulate(with_channels(x.shape[-1], x.dtype), pixel)
    batch = Ranked((*[1] * (split - len(y.shape[:-2])), *y.shape[:-2]), y.dtype)
    columns = with_channels(y.shape[-1] if has_columns else 1, like.dtype)
    sums = _contract(b, columns, pixels, _pointwise_axes(split + 1, pixels.rank), weight, batch)
    return lambda i: sums[*i[:split], i[-1] if has_columns else 0, *i[split : len(rows)]]


@lowers("matmul", "torchloom.precise_matmul")
def matmul(b: TensorBuilder, result: Ranked, x: Tensor, y: Tensor) -> Tensor:
    element = _product(b, result, x, y)
    return b.tabulate(result, lambda *index: element(index))


@lowers("linear")
def linear(
    b: TensorBuilder, result: Ranked, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    turned = b.tabulate(
        Ranked(weight.shape[::-1], weight.dtype), lambda *index: weight[index[::-1]]
    )
    element = _product(b, result, x, turned)
    if bias is None:
        return b.tabulate(result, lambda *index: element(index))
    return b.tabulate(result, lambda *i: element(i) + bias.broadcast_at(i).to(bias.dtype.widened))
