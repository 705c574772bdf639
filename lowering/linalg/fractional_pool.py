"""Fractional max pools. Each channel has windows of its own, so they are not separable."""

import math
from collections.abc import Sequence

from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.elementwise import select
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Shape, ravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, equal, maximum, product


def _starts(samples: Tensor, column: int, leading: Shape, count: Dim, last: Dim) -> Tensor:
    """Where each channel's windows begin along one axis. Each step rounds to the samples' dtype."""
    b, dtype = samples.builder, samples.dtype

    def start(*index: Dim) -> Value:
        *_, n, channel, output = 0, *index
        sample = samples[n, channel, column]
        step = b.value(last, dtype) / maximum(count - 1, 1)
        ends = ((sample + output) * step, sample * step)
        own, first = (end.to(dtype.widened).math("trunc") for end in ends)
        position = b.select(equal(output, count - 1), last, own - first)
        is_inside = (position >= 0) & (position <= last)
        b.check(is_inside, "fractional_max_pool: _random_samples put a window outside the input")
        return select(is_inside, position, 0)

    return b.tabulate(Ranked((*leading, count), integer_type_for(last)), start)


@lowers("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(
    b: TensorBuilder,
    results: tuple[Ranked, Ranked | None],
    x: Tensor,
    kernel_size: Sequence[Dim],
    output_size: Sequence[Dim],
    samples: Tensor,
) -> tuple[Tensor, Tensor | None]:
    rank = len(kernel_size)
    leading, sizes = x.shape[:-rank], x.shape[-rank:]
    lasts = [size - taps for size, taps in zip(sizes, kernel_size)]
    columns = (1, 0) if rank == 2 else (0, 1, 2)  # Only an image has its width's sample first.
    starts = [_starts(samples, n, leading, *axis) for n, *axis in zip(columns, output_size, lasts)]

    def pixel(i: Shape, tap: Sequence[Dim]) -> list[Dim]:
        return [
            b.index(table[*i[:-rank], output].clamp(0, last), 0, last) + offset
            for table, output, last, offset in zip(starts, i[-rank:], lasts, tap)
        ]

    def step(i: Shape, tap: Shape, best: Value, *offset: Value) -> list[Value]:
        value = x[*i[:-rank], *pixel(i, tap)].to(best.dtype)
        wins, own = (value > best) | value.is_nan(), ravel(pixel(i, tap), sizes)
        return [select(wins, value, best), *(b.select(wins, own, old) for old in offset)]

    initial = [b.full(Ranked(results[0].shape, x.dtype.widened), -math.inf)]
    if results[1]:
        like = Ranked(results[1].shape, integer_type_for(product(sizes)))
        initial.append(b.tabulate(like, lambda *i: ravel(pixel(i, [0] * rank), sizes)))
    best, *offsets = b.reduce(initial, kernel_size, step)
    return best.to(x.dtype), offsets[0].to(INT64) if offsets else None
