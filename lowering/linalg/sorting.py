"""A stable merge sort of integer keys, in which every element finds its place by itself."""

from typing import Any

from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.control import Condition
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.elementwise import select
from torchloom.lowering.linalg.indexing import scatter_along
from torchloom.lowering.linalg.padding import read_padded
from torchloom.lowering.linalg.views import shaped, with_axis
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.meta import Ranked, axis_of
from torchloom.shape_lib.symbolic import Dim, ceil_div, maximum, minimum, surely

# How many sorted runs a pass merges. Runs of one element need no search, so more of them pay.
_FIRST_WAYS, _WAYS = 32, 8

# With a dynamic length the passes must end somewhere: the one that meets such runs merges all.
_LONGEST_DYNAMIC_RUN = 1 << 20

# To pick few of many elements, blocks of this size are first ranked by their smallest key.
_BLOCK = 8


def _keys(x: Tensor, descending: bool) -> Tensor:
    """Integers that rise in the wanted order. NaN is the greatest number, and zeros are equal."""
    dtype = INT64 if x.dtype.bits == 64 else INT32

    def key(value: Value) -> Value:
        if x.dtype.is_float:
            bits = value.to(x.dtype.widened).bitcast(dtype)
            signed = select(bits < 0, -(bits & dtype.highest), bits)
            value = select(value.is_nan(), dtype.highest, signed)
        return ~value.to(dtype) if descending else value.to(dtype)

    return x.map(key, dtype)


def _merged_places(keys: Tensor, axis: int, run: int, ways: Dim) -> Tensor:
    """Where each key goes when every `ways` sorted runs of `run` keys become one."""
    b, length, halvings = keys.builder, keys.shape[axis], run.bit_length() - 1
    like = Ranked(keys.shape, integer_type_for(2 * length + run * ways))
    runs = ceil_div(length, run)

    def first(i: Shape) -> Dim:
        return 0 if surely(runs <= ways) else i[axis] // (run * ways) * (run * ways)

    def precedes(i: Shape, at: Dim, is_earlier: Condition) -> Value:
        own, other = keys[i], keys[replaced(i, axis, at)]
        return b.select(is_earlier, other <= own, other < own)

    def compare(i: Shape, k: Shape) -> Value:
        at = first(i) + k[0]
        return (precedes(i, minimum(at, length - 1), at < i[axis]) & (at < length)).to(like.dtype)

    if run == 1:
        counts = b.sum(like, [minimum(ways, runs)], compare)
        return b.tabulate(like, lambda *i: counts[i] + first(i))

    def search(i: Shape, k: Shape, place: Value, found: Value) -> list[Value]:
        """Step `k[1]` of a binary search for how much of another run, the `k[0]`th, precedes."""
        own, start = (b.value(n, like.dtype) for n in (i[axis], first(i)))
        start += b.value(k[0] * run, like.dtype)
        start = select(start + run > own, start + run, start)
        found = b.select(k[1] > 0, found, 0)
        step = (b.constant(run // 2, like.dtype) >> k[1]).maximum(1)
        at = start + found + step - 1
        within = b.index(at.minimum(length - 1), 0, length - 1)
        step = select(precedes(i, within, at < own) & (at < length), step, 0)
        return [place + step, found + step]

    in_own_run = b.tabulate(like, lambda *i: first(i) + i[axis] % run)
    others = maximum(minimum(ways, runs) - 1, 0)
    return b.reduce([in_own_run, b.full(like, 0)], [others, halvings + 1], search)[0]


def _order(keys: Tensor, axis: int) -> Tensor:
    """The positions of the keys from least to greatest."""
    b, length, run = keys.builder, keys.shape[axis], 1
    order = b.tabulate(Ranked(keys.shape, integer_type_for(length)), lambda *i: i[axis])
    while not surely(length <= run):
        is_last = run >= _LONGEST_DYNAMIC_RUN and not isinstance(length, int)
        ways = _FIRST_WAYS if run == 1 else _WAYS
        places = _merged_places(keys, axis, run, ceil_div(length, run) if is_last else ways)
        moves = scatter_along(keys, axis, places)
        order = moves.apply("replace", order, order.__getitem__)
        if is_last or surely(length <= run * ways):
            break
        keys, run = moves.apply("replace", keys, keys.__getitem__), run * ways
    return order


def _picked(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    b, last = x.builder, x.shape[axis] - 1
    like = Ranked(positions.shape, x.dtype)
    return b.tabulate(like, lambda *i: x[replaced(i, axis, b.index(positions[i], 0, last))])


def _least(keys: Tensor, axis: int, k: Dim) -> Tensor:
    """The first `k` of `_order`. They lie in the `k` blocks whose own least keys come first."""
    b, length, padding = keys.builder, keys.shape[axis], keys.dtype.highest

    def resized(x: Tensor, size: Dim) -> Ranked:
        return Ranked(replaced(x.shape, axis, size), x.dtype)

    def first(x: Tensor) -> Tensor:
        return b.tabulate(resized(x, k), lambda *i: x[i])

    if not isinstance(k, int) or surely(length <= 2 * _BLOCK * k):
        return first(_order(keys, axis))

    def lesser(i: Shape, n: Shape, least: Value) -> list[Value]:
        member = replaced(i, axis, i[axis] * _BLOCK + n[0])
        return [least.minimum(read_padded(keys, member, padding))]

    count = ceil_div(length, _BLOCK)
    [minima] = b.reduce([b.full(resized(keys, count), padding)], [_BLOCK], lesser)
    blocks = _least(minima, axis, minimum(k, count))
    blocks = _picked(blocks, axis, _order(blocks, axis))  # Ties must keep their order.

    def member(*i: Dim) -> Value:
        return blocks[replaced(i, axis, i[axis] // _BLOCK)].to(INT64) * _BLOCK + i[axis] % _BLOCK

    members = b.tabulate(
        Ranked(replaced(keys.shape, axis, blocks.shape[axis] * _BLOCK), INT64), member
    )
    candidates = b.tabulate(
        Ranked(members.shape, keys.dtype),
        lambda *i: read_padded(keys, replaced(i, axis, b.index(members[i], 0)), padding),
    )
    return _picked(members, axis, first(_order(candidates, axis)))


@lowers("topk")
def top(
    b: TensorBuilder, results: Any, x: Tensor, k: Dim, dim: Dim, largest: bool, in_order: bool
) -> list[Tensor]:
    [x], axis, k = with_axis(x), axis_of(dim, x.rank), k if x.rank else 1
    positions = _least(_keys(x, largest), axis, k)
    return [shaped(y, results[0].shape) for y in (_picked(x, axis, positions), positions.to(INT64))]
