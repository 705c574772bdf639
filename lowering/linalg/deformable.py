"""Samples the windows of a deformable convolution. Each tap is placed once for all channels."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from operator import and_, mul, or_

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.eager_order import weighted_sum
from torchloom.lowering.linalg.region_bins import coordinate_type
from torchloom.shape_lib.dtypes import INT32
from torchloom.shape_lib.indices import ravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, maximum
from torchloom.shape_lib.windows import read_windows

Ints = Sequence[Dim]

_NOWHERE = -2  # Both pixels around this position are outside.


@lowers("torchloom.deformed_windows")
def deformed_windows(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: Dim,
) -> Tensor:
    (batch, channels, *sizes), rank, dtype = x.shape, len(kernel), x.dtype.widened
    windows = read_windows(rank, kernel, stride, padding, dilation)
    table = (batch, groups, *kernel, *offset.shape[2:])

    def position(axis: int, n: Dim, group: Dim, *rest: Dim) -> Value:
        tap, output = rest[:rank], rest[rank:]
        first = ravel((group, *tap), (groups, *kernel)) * rank
        moves = (offset[n, first + k, *output].to(coordinate_type(x.dtype)) for k in range(rank))
        places = [
            (move + window.position(at, k)).to(dtype)
            for move, window, at, k in zip(moves, windows, output, tap)
        ]
        is_outside = reduce(or_, ((at <= -1) | (at >= size) for at, size in zip(places, sizes)))
        return b.select(is_outside, _NOWHERE, places[axis])

    def pixel_before(at: Value) -> Value:
        return b.select(at.is_nan(), _NOWHERE, at.math("floor"))

    positions = [b.tabulate(Ranked(table, dtype), partial(position, axis)) for axis in range(rank)]
    lows = [own.map(pixel_before, INT32) for own in positions]
    fractions = [own.map(lambda at: at - at.math("floor")) for own in positions]

    def element(n: Dim, channel: Dim, *point: Dim) -> Value:
        group = channel // maximum(channels // groups, 1) if groups != 1 else 0
        tap, output = zip(*((i % k, i // k) for i, k in zip(point, kernel)))
        entry, values, weights = (n, group, *tap, *output), [], []
        for corner in product((0, 1), repeat=rank):
            pixels = [low[entry] + step for low, step in zip(lows, corner)]
            inside = [i.clamp(0, size - 1) for i, size in zip(pixels, sizes)]
            value = x[n, channel, *(b.index(i, 0, size - 1) for i, size in zip(inside, sizes))]
            values.append(b.select(reduce(and_, map(Value.eq, pixels, inside)), value.to(dtype), 0))
            shares = (f[entry] if step else 1 - f[entry] for f, step in zip(fractions, corner))
            weights.append(reduce(mul, shares))
        sample = weighted_sum(values, weights)
        if mask is None:
            return sample
        return sample * mask[n, ravel((group, *tap), (groups, *kernel)), *output].to(dtype)

    return b.tabulate(result, element)
