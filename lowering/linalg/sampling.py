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
from torchloom.lowering.linalg.resample import mixing_type, saturated
from torchloom.lowering.linalg.tap_tables import cubic
from torchloom.shape_lib.dtypes import INT32, DType, promote
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.sampling import MODES, PADDINGS
from torchloom.shape_lib.symbolic import Dim, constant, equal, maximum

_TAP_COUNTS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
_CUBIC = cubic(-0.75, near=(True, True), far=(False, False, False))


@dataclass(frozen=True)
class _SampledAxis:
    """One spatial axis of the input. Eager treats NaN and rounds differently in a volume."""

    b: TensorBuilder
    size: Dim
    mode: str
    padding: str
    align_corners: bool
    in_volume: bool
    rounds_first: bool  # as ONNX does, which matters to a tie that is reflected

    def position(self, coordinate: Value) -> Value:
        """Where in the input a coordinate from -1 to 1 lies."""
        shifted, half = coordinate + 1, self.b.value(self._span, coordinate.dtype) * 0.5
        if self.align_corners:
            at = shifted * half
        else:
            at = shifted * half - 0.5 if self.in_volume else shifted.math("fma", half, -0.5)
        if self.mode == "nearest" and self.rounds_first:
            at = at.math("roundeven")
        return at if self.mode == "bicubic" else self._padded(at)

    def pixel(self, at: Value, tap: Dim) -> Value:
        """The pixel that a tap reads, or -1 if it is outside."""
        if self.mode == "nearest":
            at = at.math("roundeven")
        elif self.mode == "bilinear":
            at = at.math("floor") + tap
        else:
            at = self._padded(at.math("floor") + (tap - 1))
        return self.b.select((at >= 0) & (at < self.size), at, -1)

    def weight(self, at: Value, tap: Dim) -> Value:
        b, fraction = self.b, at - at.math("floor")
        if self.mode == "bicubic":
            return b.select(fraction.is_nan(), fraction, _CUBIC.weight(abs(fraction - (tap - 1))))
        weight = b.select(equal(tap, 0), 1 - fraction, fraction)
        return b.select(weight.is_nan(), 0, weight) if self.in_volume else weight

    @property
    def _span(self) -> Dim:
        return self.size - 1 if self.align_corners else self.size

    def _padded(self, at: Value) -> Value:
        if self.padding == "zeros":
            return at
        at = self._reflected(at) if self.padding == "reflection" else at
        last = self.b.value(self.size - 1, at.dtype)
        return self.b.select(at.is_nan(), last if self.in_volume else 0, at.clamp(0, last))

    def _reflected(self, at: Value) -> Value:
        edge = 0 if self.align_corners else -0.5
        distance, period = abs(at - edge), self.b.value(2 * self._span, at.dtype)
        rest = (-(distance / period).math("floor")).math("fma", period, distance)
        return rest.minimum(period - rest) + edge


class _Taps(NamedTuple):
    """Tables by batch, tap and point. A single tap has no weights."""

    pixels: Tensor
    weights: Tensor | None


def _tabulate_taps(axis: _SampledAxis, grid: Tensor, coordinate: int, dtype: DType) -> _Taps:
    b, (batch, *points, _) = axis.b, grid.shape
    at = b.tabulate(
        Ranked((batch, *points), dtype), lambda *i: axis.position(grid[*i, coordinate].to(dtype))
    )
    shape = (batch, _TAP_COUNTS[axis.mode], *points)
    pixels = b.tabulate(Ranked(shape, INT32), lambda n, tap, *i: axis.pixel(at[n, *i], tap))
    if axis.mode == "nearest":
        return _Taps(pixels, None)
    weights = b.tabulate(Ranked(shape, dtype), lambda n, tap, *i: axis.weight(at[n, *i], tap))
    return _Taps(pixels, weights)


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
    sizes, name, padding = x.shape[2:], MODES[constant(mode)], PADDINGS[constant(pad)]
    in_volume = as_onnx or len(sizes) == 3  # ONNX's coordinates round as a volume's do.
    axes = [_SampledAxis(b, size, name, padding, corners, in_volume, as_onnx) for size in sizes]
    dtype = grid.dtype.widened
    dtype = dtype if name == "nearest" else promote(dtype, mixing_type(x.dtype))
    tables = [_tabulate_taps(axis, grid, len(axes) - 1 - n, dtype) for n, axis in enumerate(axes)]
    # On the last pixel a linear sample has a tap outside, whatever the padding.
    stays_inside = padding != "zeros" and name != "bilinear"
    as_eager = is_rounded and not as_onnx

    def element(n: Dim, channel: Dim, *point: Dim) -> Value:
        def read(pixels: Sequence[Value]) -> Value:
            index = (b.index(pixel.maximum(0), 0, size - 1) for pixel, size in zip(pixels, sizes))
            value, is_inside = x[n, channel, *index], reduce(and_, (p >= 0 for p in pixels))
            return value if stays_inside else b.select(is_inside, value, 0)

        def blend(*chosen: Value) -> Value:
            """The sample along the axes for which no pixel is chosen yet."""
            if len(chosen) == len(axes):
                return read(chosen)
            pixels, weights = tables[len(chosen)]
            taps = [blend(*chosen, pixels[n, k, *point]) for k in range(_TAP_COUNTS[name])]
            if weights is None:
                return taps[0]
            terms = (
                [tap.to(dtype) for tap in taps],
                [weights[n, k, *point] for k in range(len(taps))],
            )
            is_eagers_row = as_eager and len(chosen) == 1
            return weighted_sum(*terms, (1, 0, 2, 3), 1) if is_eagers_row else weighted_sum(*terms)

        def by_corners() -> Value:
            """Eager gives each corner one weight, and in a volume fuses nothing."""
            values, weights = [], []
            for corner in product((0, 1), repeat=len(axes)):
                taps = list(zip(tables, corner))
                values.append(read([own.pixels[n, k, *point] for own, k in taps]).to(dtype))
                factors = [own.weights[n, k, *point] for own, k in taps[::-1] if own.weights]
                weights.append(reduce(mul, factors))
            return weighted_sum(values, weights, fused=0 if in_volume else None)

        return saturated(by_corners() if as_eager and name == "bilinear" else blend(), x.dtype)

    return b.tabulate(result, element)


for _name in ("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"):
    lowers(_name, has_exact_form=True)(partial(grid_sample, False))
lowers("torchloom.grid_sample", has_exact_form=True)(partial(grid_sample, True))


def _pixel_centres(b: TensorBuilder, size: Dim, align_corners: bool, dtype: DType) -> Tensor:
    """The coordinate, from -1 to 1, of each pixel along an axis."""
    span = maximum(size - 1, 1) if align_corners else size
    return b.tabulate(Ranked((size,), dtype), lambda i: b.value(2 * i + 1 - size, dtype) / span)


@lowers("affine_grid_generator")
def affine_grid(
    b: TensorBuilder, result: Ranked, theta: Tensor, size: Sequence[Dim], align_corners: bool
) -> Tensor:
    dtype = theta.dtype.widened
    centres = [_pixel_centres(b, extent, align_corners, dtype) for extent in size[2:]]

    def element(n: Dim, *index: Dim) -> Value:
        *point, row = index
        *scales, shift = (theta[n, row, k].to(dtype) for k in range(len(point) + 1))
        return weighted_sum([centre[i] for centre, i in zip(centres, point)][::-1], scales) + shift

    return b.tabulate(result, element)
