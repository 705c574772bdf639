"""Pools: a sum or a maximum over a window along each axis."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import mul, truediv
from typing import Any

from torchloom.dialects.loom_axes import Axis, AxisKind
from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.eager_order import window_sums
from torchloom.lowering.linalg.padding import read_padded
from torchloom.lowering.linalg.reductions import mean
from torchloom.shape_lib.dtypes import INT32, INT64, holding_signed
from torchloom.shape_lib.indices import ravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.pool import any_windows, average_windows
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, maximum, minimum, product, surely
from torchloom.shape_lib.windows import Window, read_windows

Results = tuple[Ranked, Ranked | None]
Counts = Sequence[Callable[[Dim], Dim]]
"""For each axis, its factor in the divisor of an output."""


def _spatial_dims(x: Ranked, rank: int) -> range:
    return range(x.rank - rank, x.rank)


def _spans(
    b: TensorBuilder, axis: Axis, size: Dim, limit: Dim, *ends: Callable[[Dim], Dim]
) -> Taps:
    tables = [b.tabulate(Ranked((size,), INT64), end) for end in ends]
    return Taps(size, axis._replace(kind=AxisKind.RANGE), limit, tables)


def _taps_before(window: Window, output: Dim, position: Dim) -> Dim:
    """How many taps of an endless window would lie before `position`; negative if it is passed."""
    return ceil_div(position - window.position(output), window.dilation)


def _first_inside(window: Window, output: Dim) -> Dim:
    return window.position(output, maximum(_taps_before(window, output, 0), 0))


def _overhanging(window: Window) -> Window:
    """`window` without its padding, unless that is fixed and shorter, as the schedule needs."""
    is_fixed = all(isinstance(n, int) for n in (window.size, window.stride, window.before))
    if is_fixed and surely(window.before < window.extent, window.after < window.extent):
        return window
    return window._replace(before=0, after=0)


def _padded(windows: Sequence[Window], x: Tensor, fill: float) -> Tensor:
    """`x` with the padding that the windows do not overhang."""
    margins: list[tuple[Dim, Dim]] = [(0, 0)] * (x.rank - len(windows))
    margins += [(0, 0) if _overhanging(w) == w else (w.before, w.after) for w in windows]
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, margins))
    if shape == x.shape:
        return x
    return x.builder.tabulate(
        Ranked(shape, x.dtype),
        lambda *index: read_padded(x, [i - m[0] for i, m in zip(index, margins)], fill),
    )


def sliding(b: TensorBuilder, x: Ranked, result: Ranked, windows: Sequence[Window]) -> list[Taps]:
    """The taps on `x` once it is `_padded`."""

    def taps(dim: int, given: Window) -> Taps:
        window = _overhanging(given)
        size, stride, dilation = window.size, window.stride, constant(window.dilation)
        if isinstance(size, int) and isinstance(stride, int):
            axis = Axis(dim, size, stride, constant(window.before), dilation)
            return Taps(result.shape[dim], axis)
        end = given.before + x.shape[dim] + given.after
        return _spans(
            b,
            Axis(dim, dilation=dilation),
            result.shape[dim],
            size,
            window.position,
            lambda o: minimum(window.position(o, size - 1), end - 1),
        )

    return list(map(taps, _spatial_dims(x, len(windows)), windows))


def adaptive(b: TensorBuilder, x: Ranked, result: Ranked, rank: int) -> list[Taps]:
    def taps(dim: int) -> Taps:
        before, after = x.shape[dim], result.shape[dim]
        if isinstance(before, int) and isinstance(after, int) and before % after == 0:
            return Taps(after, Axis(dim, before // after, before // after))
        ends = (lambda o: o * before // after), (lambda o: ceil_div((o + 1) * before, after) - 1)
        return _spans(b, Axis(dim), after, ceil_div(before, after) + 1, *ends)

    return list(map(taps, _spatial_dims(x, rank)))


def average(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    taps: Sequence[Taps],
    counts: Counts,
    is_rounded: bool,
    divides_by_axis: bool = False,
) -> Tensor:
    """Sums the taps, and divides by each axis's count or by their product."""
    dtype = x.dtype.widened
    if is_rounded:
        sums = window_sums(Ranked(result.shape, dtype), x.to(dtype), taps)
    else:
        [sums] = b.separable("sum", [x], taps, dtype)
    return divided(result, sums, [own.axis.dim for own in taps], counts, divides_by_axis)


def divided(
    result: Ranked, sums: Tensor, dims: Sequence[int], counts: Counts, by_axis: bool = False
) -> Tensor:
    b = sums.builder
    divisors = [b.tabulate(Ranked((sums.shape[d],), sums.dtype), n) for d, n in zip(dims, counts)]

    def element(*index: Dim) -> Any:
        factors = (divisor[index[dim]] for divisor, dim in zip(divisors, dims))
        return reduce(truediv, factors if by_axis else [reduce(mul, factors)], sums[index])

    return b.tabulate(result, element)


def window_counts(
    x: Ranked,
    windows: Sequence[Window],
    count_include_pad: bool,
    divisor_override: Dim | None = None,
) -> Counts:
    def count(size: Dim, window: Window, output: Dim) -> Dim:
        ends = (-window.before, size + window.after) if count_include_pad else (0, size)
        skipped, reached = (_taps_before(window, output, end) for end in ends)
        return maximum(minimum(reached, window.size) - maximum(skipped, 0), 0)

    if divisor_override is not None:
        return [lambda _: divisor_override]
    return [partial(count, *pair) for pair in zip(x.shape[-len(windows) :], windows)]


def adaptive_counts(x: Ranked, result: Ranked, rank: int) -> Counts:
    def count(before: Dim, after: Dim, output: Dim) -> Dim:
        return ceil_div((output + 1) * before, after) - output * before // after

    return [partial(count, *pair) for pair in zip(x.shape[-rank:], result.shape[-rank:])]


def _window_average(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    windows: Sequence[Window],
    *divisor: Any,
    is_rounded: bool,
) -> Tensor:
    taps, counts = sliding(b, x, result, windows), window_counts(x, windows, *divisor)
    return average(b, result, _padded(windows, x, -0.0), taps, counts, is_rounded)


def average_pool(
    rank: int, b: TensorBuilder, result: Ranked, x: Tensor, *arguments: Any, is_rounded: bool
) -> Tensor:
    windows = average_windows(rank, *arguments[:4])
    return _window_average(b, result, x, windows, *arguments[4:], is_rounded=is_rounded)


@lowers("torchloom.avg_pool", has_exact_form=True)
def any_average_pool(
    b: TensorBuilder, result: Ranked, x: Tensor, *arguments: Any, is_rounded: bool
) -> Tensor:
    windows = any_windows(*arguments[:5])
    return _window_average(b, result, x, windows, *arguments[5:], is_rounded=is_rounded)


def adaptive_average_pool(
    rank: int, b: TensorBuilder, result: Ranked, x: Tensor, _: object, *, is_rounded: bool
) -> Tensor:
    if product(result.shape[-rank:]) == 1:  # One window is a plain reduction, as it is in eager.
        dims, order = list(_spatial_dims(x, rank)), tuple(range(x.rank))
        return mean(b, result, x, dims, input_order=order, is_rounded=is_rounded)
    taps, counts = adaptive(b, x, result, rank), adaptive_counts(x, result, rank)
    return average(b, result, x, taps, counts, is_rounded, divides_by_axis=is_rounded)


def largest(
    b: TensorBuilder,
    results: Results,
    x: Tensor,
    taps: Sequence[Taps],
    windows: Sequence[Window] = (),
) -> tuple[Tensor, Tensor | None]:
    """The maximum of the taps, and if wanted its offset within one channel."""
    values = x.to(holding_signed(x.dtype).widened)
    values = _padded(windows, values, values.dtype.lowest)
    if results[1] is None:
        [best], offsets = b.separable("max", [values], taps, values.dtype), None
    else:
        sizes = x.shape[-len(taps) :]
        # Offsets travel beside the values, so they are narrow unless they are known not to fit.
        dtype = INT64 if surely(product(sizes) >= 2**31) else INT32
        b.check(
            product(sizes) <= int(dtype.highest), "a channel is too large for a dynamic max pool"
        )
        own = b.tabulate(Ranked(x.shape, dtype), lambda *i: ravel(i[-len(taps) :], sizes))
        best, offsets = b.separable(
            "argmax", [values, _padded(windows, own, -1)], taps, values.dtype
        )
        # A copy, so that one kernel takes both results and widens the offsets as it stores them.
        best, offsets = best.map(lambda value: value), offsets.to(INT64)
    if x.dtype.is_unsigned:
        best = best.map(lambda value: value.maximum(0))  # A dilated window may miss every pixel.
    return best.to(x.dtype), offsets


def max_pool_with_indices(
    rank: int, b: TensorBuilder, results: Results, x: Tensor, *window: Any
) -> tuple[Tensor, Tensor | None]:
    windows = read_windows(rank, *window)
    best, offsets = largest(b, results, x, sliding(b, x, results[0], windows), windows)
    if offsets is None or all(window.dilation == 1 for window in windows):
        return best, offsets

    def offset(*index: Dim) -> Any:
        """A window that misses every pixel reports where its scan would have begun."""
        start = ravel(list(map(_first_inside, windows, index[-rank:])), x.shape[-rank:])
        return b.select(offsets[index] < 0, start, offsets[index])

    return best, b.tabulate(offsets, offset)


def max_pool(rank: int, b: TensorBuilder, result: Ranked, *arguments: Any) -> Tensor:
    return max_pool_with_indices(rank, b, (result, None), *arguments)[0]


@lowers("torchloom.max_pool")
def any_max_pool(
    b: TensorBuilder, results: Results, x: Tensor, *window: Any
) -> tuple[Tensor, Tensor | None]:
    return max_pool_with_indices(len(window[0]), b, results, x, *window)


def adaptive_max_pool(
    rank: int, b: TensorBuilder, results: Results, x: Tensor, _: object
) -> tuple[Tensor, Tensor | None]:
    return largest(b, results, x, adaptive(b, x, results[0], rank))


for _rank in (1, 2, 3):
    lowers(f"avg_pool{_rank}d", has_exact_form=True)(partial(average_pool, _rank))
    lowers(f"max_pool{_rank}d")(partial(max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices")(partial(max_pool_with_indices, _rank))
    lowers(f"adaptive_avg_pool{_rank}d", has_exact_form=True)(partial(adaptive_average_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(adaptive_max_pool, _rank))
for _rank in (2, 3):
    lowers(f"_adaptive_avg_pool{_rank}d", has_exact_form=True)(
        partial(adaptive_average_pool, _rank)
    )
