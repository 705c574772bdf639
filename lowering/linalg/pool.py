"""Pools: a sum or a maximum over a window along each axis."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import mul
from typing import Any

from torchloom.dialects.loom import Axis
from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.reductions import mean
from torchloom.shape_lib.dtypes import INT16, INT32, INT64, UINT8
from torchloom.shape_lib.indices import ravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, maximum, minimum, product, surely
from torchloom.shape_lib.windows import Window, read_windows

Results = tuple[Ranked, Ranked | None]


def _spatial_dims(x: Ranked, rank: int) -> range:
    return range(x.rank - rank, x.rank)


def _spans(
    b: TensorBuilder, axis: Axis, size: Dim, limit: Dim, *ends: Callable[[Dim], Dim]
) -> Taps:
    return Taps(size, axis, limit, [b.tabulate(Ranked((size,), INT64), end) for end in ends])


def _first_inside(window: Window, output: Dim) -> Dim:
    return window.position(output, ceil_div(maximum(-window.position(output), 0), window.dilation))


def sliding(b: TensorBuilder, x: Ranked, result: Ranked, windows: Sequence[Window]) -> list[Taps]:
    def taps(dim: int, window: Window) -> Taps:
        size, stride, padding, dilation = window.size, window.stride, window.before, window.dilation
        if isinstance(size, int) and isinstance(stride, int) and isinstance(padding, int):
            return Taps(result.shape[dim], Axis(dim, size, stride, padding, constant(dilation)))
        return _spans(
            b,
            Axis(dim, dilation=constant(dilation)),
            result.shape[dim],
            size,
            partial(_first_inside, window),
            lambda o: minimum(window.position(o, size - 1), x.shape[dim] - 1),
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
    counts: Sequence[Callable[[Dim], Dim]],
) -> Tensor:
    """Sums the taps, and divides by the product of each axis's count."""
    dtype = x.dtype.widened
    [sums] = b.separable("sum", [x.to(dtype)], taps)
    divisors = [b.tabulate(Ranked((axis.size,), dtype), count) for axis, count in zip(taps, counts)]

    def element(*index: Dim) -> Any:
        return sums[index] / reduce(
            mul, (d[index[axis.axis.dim]] for d, axis in zip(divisors, taps))
        )

    return b.tabulate(result, element)


def average_pool(
    rank: int,
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    kernel_size: Sequence[Dim],
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Dim | None = None,
) -> Tensor:
    def count(size: Dim, window: Window, output: Dim) -> Dim:
        low, high = (-window.before, size + window.after) if count_include_pad else (0, size)
        return minimum(window.position(output, window.size), high) - maximum(
            window.position(output), low
        )

    windows = read_windows(rank, kernel_size, stride, padding, ceil_mode=ceil_mode)
    counts: list[Callable[[Dim], Dim]] = [
        partial(count, *pair) for pair in zip(x.shape[-rank:], windows)
    ]
    if divisor_override is not None:
        counts = [lambda _: divisor_override]
    return average(b, result, x, sliding(b, x, result, windows), counts)


def adaptive_average_pool(
    rank: int, b: TensorBuilder, result: Ranked, x: Tensor, _: object
) -> Tensor:
    def count(before: Dim, after: Dim, output: Dim) -> Dim:
        return ceil_div((output + 1) * before, after) - output * before // after

    if product(result.shape[-rank:]) == 1:  # One window is a plain reduction, as it is in eager.
        return mean(b, result, x, list(_spatial_dims(x, rank)))
    counts = [partial(count, *pair) for pair in zip(x.shape[-rank:], result.shape[-rank:])]
    return average(b, result, x, adaptive(b, x, result, rank), counts)


def largest(
    b: TensorBuilder, results: Results, x: Tensor, taps: Sequence[Taps]
) -> tuple[Tensor, Tensor | None]:
    """The maximum of the taps, and if wanted its offset within one channel."""
    values = x.to(INT16 if x.dtype is UINT8 else x.dtype.widened)
    if results[1] is None:
        [best], offsets = b.separable("max", [values], taps), None
    else:
        sizes = x.shape[-len(taps) :]
        # Offsets travel beside the values, so they are narrow unless they are known not to fit.
        dtype = INT64 if surely(product(sizes) >= 2**31) else INT32
        b.check(
            product(sizes) <= int(dtype.highest), "a channel is too large for a dynamic max pool"
        )
        own = b.tabulate(Ranked(x.shape, dtype), lambda *i: ravel(i[-len(taps) :], sizes))
        best, offsets = b.separable("argmax", [values, own], taps)
        offsets = offsets.to(INT64)
    if x.dtype is UINT8:
        best = best.map(lambda value: value.maximum(0))  # A dilated window may miss every pixel.
    return best.to(x.dtype), offsets


def max_pool_with_indices(
    rank: int, b: TensorBuilder, results: Results, x: Tensor, *window: Any
) -> tuple[Tensor, Tensor | None]:
    windows = read_windows(rank, *window)
    best, offsets = largest(b, results, x, sliding(b, x, results[0], windows))
    if offsets is None or all(window.dilation == 1 for window in windows):
        return best, offsets

    def offset(*index: Dim) -> Any:
        """A window that misses every pixel reports where its scan would have begun."""
        start = ravel(list(map(_first_inside, windows, index[-rank:])), x.shape[-rank:])
        return b.select(offsets[index] < 0, start, offsets[index])

    return best, b.tabulate(offsets, offset)


def max_pool(rank: int, b: TensorBuilder, result: Ranked, *arguments: Any) -> Tensor:
    return max_pool_with_indices(rank, b, (result, None), *arguments)[0]


def adaptive_max_pool(
    rank: int, b: TensorBuilder, results: Results, x: Tensor, _: object
) -> tuple[Tensor, Tensor | None]:
    return largest(b, results, x, adaptive(b, x, results[0], rank))


for _rank in (1, 2, 3):
    lowers[f"avg_pool{_rank}d"] = partial(average_pool, _rank)
    lowers[f"max_pool{_rank}d"] = partial(max_pool, _rank)
    lowers[f"max_pool{_rank}d_with_indices"] = partial(max_pool_with_indices, _rank)
    lowers[f"adaptive_avg_pool{_rank}d"] = partial(adaptive_average_pool, _rank)
    lowers[f"adaptive_max_pool{_rank}d"] = partial(adaptive_max_pool, _rank)
for _rank in (2, 3):
    lowers[f"_adaptive_avg_pool{_rank}d"] = partial(adaptive_average_pool, _rank)
