"""The gradients of pools: each input takes its share from the windows that cover it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.pool import Counts, adaptive, adaptive_counts, divided, window_counts
from torchloom.lowering.linalg.transposed import (
    overlaps,
    sum_over_windows,
    transposed,
    transposed_window,
)
from torchloom.lowering.linalg.unpool import scattered
from torchloom.shape_lib.indices import Shape, ravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.pool import average_windows
from torchloom.shape_lib.symbolic import ceil_div, product, surely
from torchloom.shape_lib.windows import Window, read_windows

_MOST_COMPARED = 9  # windows for each input. With more, a scatter does less work.


def _gathered(
    result: Ranked, gradient: Tensor, windows: Sequence[Window], share: Callable[..., Value]
) -> Tensor:
    """Sums `share(index, output)` over the outputs whose windows cover the input at `index`."""
    rank = len(windows)
    return sum_over_windows(
        gradient.builder,
        result,
        range(result.rank - rank, result.rank),
        windows,
        gradient.shape[-rank:],
        lambda index, outputs, _: share(index, (*index[:-rank], *outputs)),
    )


def _spread(b: TensorBuilder, result: Ranked, shares: Tensor, windows: Sequence[Window]) -> Tensor:
    if all(window.size == window.stride == 2 for window in windows):
        return _gathered(result, shares, windows, lambda _, output: shares[output])
    dims = range(result.rank - len(windows), result.rank)
    taps = [
        transposed_window(b, dim, window, result.shape[dim], shares.shape[dim])
        for dim, window in zip(dims, windows)
    ]
    return b.separable("sum", [shares], taps, shares.dtype)[0].to(result.dtype)


def _shares(gradient: Tensor, rank: int, counts: Counts) -> Tensor:
    like = Ranked(gradient.shape, gradient.dtype.widened)
    return divided(like, gradient.to(like.dtype), range(like.rank - rank, like.rank), counts)


def average_pool_backward(
    rank: int, b: TensorBuilder, result: Ranked, gradient: Tensor, _: Tensor, *arguments: Any
) -> Tensor:
    windows = average_windows(rank, *arguments[:4])
    counts = window_counts(result, windows, *arguments[4:])
    return _spread(b, result, _shares(gradient, rank, counts), windows)


def adaptive_average_pool_backward(
    rank: int, b: TensorBuilder, result: Ranked, gradient: Tensor, _: Tensor
) -> Tensor:
    if 0 in gradient.shape:
        return b.full(result, 0)

    def transpose(taps: Taps) -> Taps:
        axis, before = taps.axis, result.shape[taps.axis.dim]
        if axis.is_window:
            return transposed_window(b, axis.dim, Window(axis.taps, axis.stride), before, taps.size)
        return transposed(b, taps, before, ceil_div(taps.size, before) + 1)

    shares = _shares(gradient, rank, adaptive_counts(result, gradient, rank))
    taps = list(map(transpose, adaptive(b, result, gradient, rank)))
    return b.separable("sum", [shares], taps, shares.dtype)[0].to(result.dtype)


def to_indices(
    rank: int, b: TensorBuilder, result: Ranked, gradient: Tensor, *arguments: Any
) -> Tensor:
    """Adds each gradient at its index, which is the last argument."""
    dtype = result.dtype.widened
    sums = scattered("sum", Ranked(result.shape, dtype), gradient.to(dtype), arguments[-1], rank)
    return sums.to(result.dtype)


def max_pool_backward(
    rank: int, b: TensorBuilder, result: Ranked, gradient: Tensor, _: Tensor, *arguments: Any
) -> Tensor:
    *window, indices = arguments
    windows = read_windows(rank, *window)
    if not surely(product(overlaps(windows)) <= _MOST_COMPARED):
        return to_indices(rank, b, result, gradient, indices)

    def share(index: Shape, output: Shape) -> Value:
        has_won = indices[output].eq(ravel(index[-rank:], result.shape[-rank:]))
        return b.select(has_won, gradient[output], 0)

    return _gathered(result, gradient, windows, share)


for _rank in (2, 3):
    lowers.each(
        {
            f"avg_pool{_rank}d_backward": partial(average_pool_backward, _rank),
            f"_adaptive_avg_pool{_rank}d_backward": partial(adaptive_average_pool_backward, _rank),
            f"max_pool{_rank}d_with_indices_backward": partial(max_pool_backward, _rank),
            f"adaptive_max_pool{_rank}d_backward": partial(to_indices, _rank),
            f"fractional_max_pool{_rank}d_backward": partial(to_indices, _rank),
        }
    )
