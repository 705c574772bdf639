"""The backward ops of pools. Each checks its arguments by the pool's own rule."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import TensorMeta, require_entries, require_shape, rule
from torchloom.shape_lib.operands import require_gradient_of
from torchloom.shape_lib.rules import pool
from torchloom.shape_lib.symbolic import Dim


def average_pool_backward(
    rank: int, gradient: TensorMeta, x: TensorMeta, *arguments: Any
) -> TensorMeta:
    require_gradient_of(pool.average_pool(rank, x, *arguments), gradient)
    return x


def adaptive_pool_backward(rank: int, gradient: TensorMeta, x: TensorMeta) -> TensorMeta:
    sizes = gradient.with_rank(rank + 1, rank + 2, name="grad_output")[-rank:]
    require_gradient_of(pool.adaptive_average_pool(rank, x, sizes), gradient)
    return x


def _require_indices(indices: TensorMeta, gradient: TensorMeta) -> None:
    indices.require_dtype(dtypes.INT64, name="indices")
    if indices.shape is not None and gradient.shape is not None:
        require_shape(indices.shape, gradient.shape, "indices")


def max_pool_backward(
    rank: int, gradient: TensorMeta, x: TensorMeta, *arguments: Any
) -> TensorMeta:
    *window, indices = arguments
    require_gradient_of(pool.max_pool(rank, x, *window), gradient)
    _require_indices(indices, gradient)
    return x


def adaptive_max_pool_backward(
    rank: int, gradient: TensorMeta, x: TensorMeta, indices: TensorMeta
) -> TensorMeta:
    _require_indices(indices, gradient)
    return adaptive_pool_backward(rank, gradient, x)


def fractional_max_pool_backward(
    rank: int,
    gradient: TensorMeta,
    x: TensorMeta,
    kernel_size: Sequence[Dim],
    output_size: Sequence[Dim],
    indices: TensorMeta,
) -> TensorMeta:
    require_entries(kernel_size, rank, "kernel_size")
    require_gradient_of(pool.adaptive_average_pool(rank, x, output_size), gradient)
    _require_indices(indices, gradient)
    return x


for _rank in (2, 3):
    rule.each(
        {
            f"avg_pool{_rank}d_backward": partial(average_pool_backward, _rank),
            f"_adaptive_avg_pool{_rank}d_backward": partial(adaptive_pool_backward, _rank),
            f"max_pool{_rank}d_with_indices_backward": partial(max_pool_backward, _rank),
            f"adaptive_max_pool{_rank}d_backward": partial(adaptive_max_pool_backward, _rank),
            f"fractional_max_pool{_rank}d_backward": partial(fractional_max_pool_backward, _rank),
        },
        reads_sizes_of=(1,),
    )
