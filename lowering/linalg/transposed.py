"""The transposes of filters, which are their gradients.

Where a filter's output has a tap on an input, that input takes a share of the output's gradient.
Each input gathers its shares in a fixed order, so no two threads add into one place.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from torchloom.dialects.loom_axes import Axis, AxisKind
from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import (
    Dim,
    Truth,
    all_of,
    ceil_div,
    choose,
    clamp,
    equal,
    maximum,
    minimum,
    product,
    within,
)
from torchloom.shape_lib.windows import Window

_MOST_UNROLLED = 9  # windows over one element


def transposed_window(b: TensorBuilder, dim: int, window: Window, before: Dim, after: Dim) -> Taps:
    """For undilated windows that turn `before` inputs into `after` outputs."""
    taps, stride, padding = window.size, window.stride, window.before
    if stride == 1 and isinstance(taps, int) and isinstance(padding, int) and padding < taps:
        return Taps(before, Axis(dim, taps, padding=taps - 1 - padding))
    ends = (
        lambda i: clamp(ceil_div(i + padding - taps + 1, stride), 0, after),
        lambda i: minimum((i + padding) // stride, after - 1),
    )
    tables = [b.tabulate(Ranked((before,), INT64), end) for end in ends]
    return Taps(before, Axis(dim, kind=AxisKind.RANGE), ceil_div(taps, stride), tables)


def transposed(b: TensorBuilder, taps: Taps, before: Dim, limit: Dim) -> Taps:
    """For undilated tap tables on `before` inputs. At most `limit` outputs read one input."""
    axis, limit = taps.axis, minimum(limit, taps.size)
    first, last, *weights = [*taps.tables] * (2 if axis.kind is AxisKind.LOOKUP else 1)
    start, end = _count_below(last, before, 0), _count_below(first, before, 1)

    def last_reader(i: Dim) -> Value:
        b.check(end[i] - start[i] <= limit, "the gradient of a filter has too many taps")
        return end[i].minimum(start[i] + limit) - 1

    ends = [start, b.tabulate(end, last_reader)]
    if not weights:
        return Taps(before, Axis(axis.dim, kind=AxisKind.RANGE), limit, ends)
    [table] = weights

    def weight(i: Dim, n: Dim) -> Value:
        reader = start[i] + n
        output = b.index(reader.minimum(taps.size - 1), 0, taps.size - 1)
        if axis.taps:  # Several of them may be clamped to the same input.
            lands = [(first[output] + k).clamp(0, last[output]).eq(i) for k in range(axis.taps)]
            share = reduce(add, (b.select(x, table[output, k], 0) for k, x in enumerate(lands)))
        else:
            most = maximum(taps.limit - 1, 0)
            share = table[output, b.index((i - first[output]).clamp(0, most), 0, most)]
        return b.select(reader < end[i], share, 0)

    shares = b.tabulate(Ranked((before, limit), table.dtype), weight)
    return Taps(before, Axis(axis.dim, kind=AxisKind.WEIGHTED), limit, [*ends, shares])


def _count_below(table: Tensor, size: Dim, offset: int) -> Tensor:
    """For each i below `size`: how many of a sorted `table` are below `i + offset`. It bisects."""
    b, [length] = table.builder, table.shape
    bits = length.bit_length() if isinstance(length, int) else choose(length < 2**12, 12, 31)

    def step(index: Shape, k: Shape, count: Value) -> list[Value]:
        more = count + (b.constant(1, INT32) << b.value(bits - 1 - k[0], INT32))
        entry = table[b.index(more.minimum(length) - 1, 0, length - 1)]
        return [b.select((more <= length) & (entry < index[0] + offset), more, count)]

    return b.reduce([b.full(Ranked((size,), INT32), 0)], [bits], step)[0]


def overlaps(windows: Sequence[Window]) -> list[Dim]:
    """How many windows may cover one input, along each axis."""
    return [ceil_div(window.extent, window.stride) for window in windows]


def _covering(window: Window, count: Dim, position: Dim, nth: Dim) -> tuple[Dim, Dim, Truth]:
    """The `nth` window back from a position, its tap there, and whether it has such a tap."""
    output = (position + window.before) // window.stride - nth
    offset = position - window.position(output)
    is_tap = all_of(offset < window.extent, equal(offset % window.dilation, 0))
    return output, offset // window.dilation, all_of(within(output, count), is_tap)


Share = Callable[[Shape, Shape, Shape], Value]
"""What an element gets from a window: from its index, the window's index, and its tap there."""


def sum_over_windows(
    b: TensorBuilder,
    like: Ranked,
    dims: Sequence[int],
    windows: Sequence[Window],
    counts: Shape,
    share: Share,
) -> Tensor:
    """Each element adds its shares of the windows that have a tap on it.

    There are `counts` windows along `dims`.
    """
    dtype, extents = like.dtype.widened, overlaps(windows)
    if 0 in (*counts, *extents):
        return b.full(like, 0)

    def term(index: Shape, nth: Sequence[Dim]) -> Value:
        positions = [index[dim] for dim in dims]
        outputs, taps, exists = zip(*map(_covering, windows, counts, positions, nth))
        # A branch saves work for a whole row. Within one, a clamp keeps the loads plain.
        outputs = (*outputs[:-1], clamp(outputs[-1], 0, counts[-1] - 1))
        taps = (*taps[:-1], clamp(taps[-1], 0, windows[-1].size - 1))
        return b.when(
            all_of(*exists[:-1]),
            lambda: b.select(exists[-1], share(index, outputs, taps).to(dtype), 0),
            lambda: b.value(0, dtype),
        )

    if isinstance(count := product(extents), int) and count <= _MOST_UNROLLED:
        places = [unravel(n, extents) for n in range(count)]
        return b.tabulate(like, lambda *index: reduce(add, (term(index, nth) for nth in places)))
    return b.sum(Ranked(like.shape, dtype), extents, term).to(like.dtype)
