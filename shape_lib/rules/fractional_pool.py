"""Max pools whose windows lie at uneven steps, which given random numbers decide."""

from collections.abc import Sequence
from functools import partial

from torchloom.shape_lib.dtypes import FLOATS, INT64
from torchloom.shape_lib.meta import (
    TensorMeta,
    require,
    require_at_least,
    require_entries,
    require_filled,
    require_shape,
    rule,
)
from torchloom.shape_lib.operands import require_same_dtype
from torchloom.shape_lib.symbolic import Dim


def fractional_max_pool(
    rank: int,
    x: TensorMeta,
    kernel_size: Sequence[Dim],
    output_size: Sequence[Dim],
    samples: TensorMeta,
) -> tuple[TensorMeta, TensorMeta]:
    x.require_dtype(*FLOATS)
    shape = x.with_rank(rank + 1, rank + 2)
    require_filled(shape[-rank - 1 :], shape)
    for name, sizes, least in (("kernel_size", kernel_size, 1), ("output_size", output_size, 0)):
        require_entries(sizes, rank, name)
        require_at_least(sizes, least, name)
    spare = 1 if rank == 3 else 0  # Eager's volumes need one more than their windows do.
    for size, taps, count in zip(shape[-rank:], kernel_size, output_size):
        require(
            count + taps - 1 + spare <= size,
            f"{list(output_size)} windows of {list(kernel_size)} exceed an input of {list(shape)}",
        )
    *_, batch, channels = 1, *shape[:-rank]
    require_same_dtype(x, samples, "_random_samples")
    given = samples.with_rank(3, name="_random_samples")
    require(given[0] >= batch, f"_random_samples needs a batch of {batch}, but has {given[0]}")
    require_shape(given, (given[0], channels, rank), "_random_samples")
    pooled = (*shape[:-rank], *output_size)
    return TensorMeta(pooled, x.dtype), TensorMeta(pooled, INT64)


for _rank in (2, 3):
    rule(f"fractional_max_pool{_rank}d", float32_under_autocast=("cpu",))(
        partial(fractional_max_pool, _rank)
    )
