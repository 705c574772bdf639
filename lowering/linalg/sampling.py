"""Sampling at the points of a grid. Each point's taps are tabulated once for all channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from operator import and_, mul
from typing import NamedTuple

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.eager_order import weighted_sum
from torchloom.lowering.linalg.factories import linspace
from torchloom.lowering.linalg.resample import mixing_type, saturated
from torchloom.lowering.linalg.tap_tables import cubic
from torchloom.shape_lib.dtypes import BOOL, INT32, DType, promote
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.sampling import MODES, PADDINGS
from torchloom.shape_lib.symbolic import Dim, constant, equal, maximum, minimum

_TAP_COUNTS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
_SHARPNESS = -0.75
_CUBIC = cubic(_SHARPNESS, near=(True, True), far=(False, False, False))


@dataclass(frozen=True)
class SampledAxis:
    """One spatial axis of the input. Eager treats NaN and rounds differently in a volume."""

    b: TensorBuilder
    size: Dim
    mode: str
    padding: str
    align_corners: bool
    in_volume: bool
    rounds_first: bool  # as ONNX does, which matters to a tie that is reflected
    keeps_nan: bool = False  # which a padding would otherwise move to a border

    @property
    def tap_count(self) -> int:
        return _TAP_COUNTS[self.mode]

    def position(self, coordinate: Value) -> Value:
        """Where in the input a coordinate from -1 to 1 lies."""
        at = self._unpadded(coordinate)
        if self.mode == "nearest" and self.rounds_first:
            at = at.math("roundeven")
        return at if self.mode == "bicubic" else self._padded(at)

    def rate(self, coordinate: Value) -> Value:
        """The derivative of `position`. On a border it is 0, as beyond one."""
        b, half = self.b, self.b.value(self._span, coordinate.dtype) * 0.5
        if self.mode == "bicubic" or self.padding == "zeros":
            return half
        if self.padding == "reflection":
            rest, period = self._within_period(at := self._unpadded(coordinate))
            half = b.select((rest > period - rest) ^ (at < self._edge), -half, half)
        at = self.position(coordinate)
        return b.select((at > 0) & (at < self.size - 1), half, 0)

    def pixel(self, at: Value, tap: Dim) -> Value:
        """The pixel that a tap reads, or -1 if it is outside."""
        if self.mode == "nearest":
            at = at.math("roundeven")
        elif self.mode == "bilinear":
            at = at.math("floor") + tap
        else:
            at = self._padded(at.math("floor") + (tap - 1))
        return self.b.select((at >= 0) & (at < self.size), at, -1)

    def left_pixel(self, at: Value) -> Value:
        """The first of a linear sample's two pixels, or -2 if both are outside."""
        return self.b.select((at >= -1) & (at < self.size), at.math("floor"), -2).to(INT32)

    def pair_start(self, left: Value) -> Value:
        """A linear sample always reads two neighbours that are inside, so they need one address.

        At a border that pair is moved by one, and the two taps change places.
        """
        return left.clamp(0, maximum(self.size - 2, 0))

    def tap_in_pair(self, at: Value, place: Dim) -> Value:
        """Whether a `place` in the pair holds the second tap, and not the first."""
        left = self.left_pixel(at)
        return self.pair_start(left).ne(left) ^ self.b.value(equal(place, 1), BOOL)

    def place(self, pixel: Value, tap: int) -> tuple[Dim, Value]:
        """An index that is inside, and whether the tap is there. A pair has its left `pixel`."""
        b, size = self.b, self.size
        if self.mode != "bilinear":
            return b.index(pixel.maximum(0), 0, size - 1), pixel >= 0
        last_start = maximum(size - 2, 0)
        is_tap = (pixel >= tap - 1) & (pixel <= last_start + tap)
        index = b.index(self.pair_start(pixel), 0, last_start) + minimum(tap, size - 1)
        return index, is_tap & b.value(tap < size, BOOL)

    def weight(self, at: Value, tap: Dim | Value) -> Value:
        b, fraction = self.b, at - at.math("floor")
        if self.mode == "nearest":
            return b.constant(1, at.dtype)
        if self.mode == "bicubic":
            return b.select(fraction.is_nan(), fraction, _CUBIC.weight(abs(fraction - (tap - 1))))
        weight = b.select(b.value(tap, BOOL), fraction, 1 - fraction)
        return b.select(weight.is_nan(), 0, weight) if self.in_volume else weight

    def slope(self, at: Value, tap: Dim | Value) -> Value:
        """The derivative of `weight` by the position."""
        b, a = self.b, _SHARPNESS
        if self.mode == "bilinear":
            return b.select(b.value(tap, BOOL), b.constant(1, at.dtype), -1)
        d = abs(offset := at - at.math("floor") - (tap - 1))
        near, far = (d * (3 * (a + 2)) - 2 * (a + 3)) * d, (d * (3 * a) - 10 * a) * d + 8 * a
        slope = b.select(d < 1, near, far)
        return b.select(offset < 0, -slope, slope)

    @property
    def _span(self) -> Dim:
        return self.size - 1 if self.align_corners else self.size

    @property
    def _edge(self) -> float:
        return 0 if self.align_corners else -0.5

    def _unpadded(self, coordinate: Value) -> Value:
        shifted, half = coordinate + 1, self.b.value(self._span, coordinate.dtype) * 0.5
        if self.align_corners:
            return shifted * half
        return shifted * half - 0.5 if self.in_volume else shifted.math("fma", half, -0.5)

    def _padded(self, at: Value) -> Value:
        if self.padding == "zeros":
            return at
        b, last = self.b, self.b.value(self.size - 1, at.dtype)
        if self.padding == "reflection":
            rest, period = self._within_period(at)
            at = b.select(equal(self._span, 0), last, rest.minimum(period - rest) + self._edge)
        if self.keeps_nan:
            return at.clamp(0, last)
        return b.select(at.is_nan(), last if self.in_volume else 0, at.clamp(0, last))

    def _within_period(self, at: Value) -> tuple[Value, Value]:
        """Where a position is within a period of the reflections, and that period."""
        distance, period = abs(at - self._edge), self.b.value(2 * self._span, at.dtype)
        return (-(distance / period).math("floor")).math("fma", period, distance), period


def sampled_axes(x: Tensor, mode: Dim, pad: Dim, corners: bool, as_onnx: bool) -> list[SampledAxis]:
    sizes, name, padding = x.shape[2:], MODES[constant(mode)], PADDINGS[constant(pad)]
    in_volume = as_onnx or len(sizes) == 3  # ONNX's coordinates round as a volume's do.
    return [SampledAxis(x.builder, n, name, padding, corners, in_volume, as_onnx) for n in sizes]


class _Taps(NamedTuple):
    """Tables by batch, tap and point. A single tap has no weights.

    A pair has only its left pixel, and the weight of its second place.
    """

    axis: SampledAxis
    pixels: Tensor
    weights: Tensor | None

    def place(self, n: Dim, tap: int, point: Sequence[Dim]) -> tuple[Dim, Value]:
        row = 0 if self.axis.mode == "bilinear" else tap
        return self.axis.place(self.pixels[n, row, *point], tap)

    def weight(self, n: Dim, tap: int, point: Sequence[Dim]) -> Value:
        assert self.weights is not None
        if self.axis.mode != "bilinear":
            return self.weights[n, tap, *point]
        return self.weights[n, 0, *point] if tap else 1 - self.weights[n, 0, *point]


def _tabulate_taps(axis: SampledAxis, grid: Tensor, coordinate: int, dtype: DType) -> _Taps:
    b, (batch, *points, _) = axis.b, grid.shape
    at = b.tabulate(
        Ranked((batch, *points), dtype), lambda *i: axis.position(grid[*i, coordinate].to(dtype))
    )
    is_pair = axis.mode == "bilinear"
    shape = (batch, 1 if is_pair else axis.tap_count, *points)

    def pixel(n: Dim, tap: Dim, *point: Dim) -> Value:
        return axis.left_pixel(at[n, *point]) if is_pair else axis.pixel(at[n, *point], tap)

    def weight(n: Dim, tap: Dim, *point: Dim) -> Value:
        return axis.weight(own := at[n, *point], axis.tap_in_pair(own, 1) if is_pair else tap)

    pixels = b.tabulate(Ranked(shape, INT32), pixel)
    weights = None if axis.mode == "nearest" else b.tabulate(Ranked(shape, dtype), weight)
    return _Taps(axis, pixels, weights)


def grid_sample(
    as_onnx: bool,
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    grid: Tensor,
    mode: Dim,
    pad: Dim,
    corners: bool,
    *,
    is_rounded: bool,
) -> Tensor:
    axes = sampled_axes(x, mode, pad, corners, as_onnx)
    name, padding, in_volume = axes[0].mode, axes[0].padding, axes[0].in_volume
    dtype = grid.dtype.widened
    dtype = dtype if name == "nearest" else promote(dtype, mixing_type(x.dtype))
    tables = [_tabulate_taps(axis, grid, len(axes) - 1 - n, dtype) for n, axis in enumerate(axes)]
    # On the last pixel a linear sample has a tap outside, whatever the padding.
    stays_inside = padding != "zeros" and name != "bilinear"
    as_eager = is_rounded and not as_onnx

    def element(n: Dim, channel: Dim, *point: Dim) -> Value:
        def read(taps: Sequence[int]) -> Value:
            index, exist = zip(*(own.place(n, k, point) for own, k in zip(tables, taps)))
            value = x[n, channel, *index]
            return value if stays_inside else b.select(reduce(and_, exist), value, 0)

        def blend(*chosen: int) -> Value:
            """The sample along the axes for which no tap is chosen yet."""
            if len(chosen) == len(axes):
                return read(chosen)
            own = tables[len(chosen)]
            taps = [blend(*chosen, k) for k in range(_TAP_COUNTS[name])]
            if own.weights is None:
                return taps[0]
            terms = (
                [tap.to(dtype) for tap in taps],
                [own.weight(n, k, point) for k in range(len(taps))],
            )
            is_eagers_row = as_eager and len(chosen) == 1
            return weighted_sum(*terms, (1, 0, 2, 3), 1) if is_eagers_row else weighted_sum(*terms)

        def by_corners() -> Value:
            """Eager gives each corner one weight, and in a volume fuses nothing."""
            values, weights = [], []
            for corner in product((0, 1), repeat=len(axes)):
                taps = list(zip(tables, corner))
                values.append(read(corner).to(dtype))
                factors = [own.weight(n, k, point) for own, k in taps[::-1]]
                weights.append(reduce(mul, factors))
            return weighted_sum(values, weights, fused=0 if in_volume else None)

        return saturated(by_corners() if as_eager and name == "bilinear" else blend(), x.dtype)

    return b.tabulate(result, element)


for _name in ("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"):
    lowers(_name, has_exact_form=True)(partial(grid_sample, False))
lowers("torchloom.grid_sample", has_exact_form=True)(partial(grid_sample, True))


def pixel_centres(b: TensorBuilder, size: Dim, align_corners: bool, dtype: DType) -> Tensor:
    """The coordinate, from -1 to 1, of each pixel along an axis.

    It rounds as in eager. On a pixel, the last bit decides which neighbour a warp's gradient takes.
    """
    corners = linspace(b, Ranked((size,), dtype), -1, 1, size)
    return corners.map(
        lambda at: b.select(size > 1, at if align_corners else at * (size - 1) / size, 0)
    )


@lowers("affine_grid_generator", depends_on_build=True)
def affine_grid(
    b: TensorBuilder,
    result: Ranked,
    theta: Tensor,
    size: Sequence[Dim],
    align_corners: bool,
    *,
    is_unfused: bool,
    has_one_thread: bool,
) -> Tensor:
    dtype = theta.dtype.widened
    centres = [pixel_centres(b, extent, align_corners, dtype) for extent in size[2:]]

    def element(n: Dim, *index: Dim) -> Value:
        *point, row = index
        *scales, shift = (theta[n, row, k].to(dtype) for k in range(len(point) + 1))
        at = [centre[i] for centre, i in zip(centres, point)][::-1]
        return weighted_sum(at, scales, fused=0 if is_unfused else None) + shift

    return b.tabulate(result, element)
