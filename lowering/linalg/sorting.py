"""`topk`, as a stable sort of integer keys."""

from typing import Any

from torchloom.lowering.builder.merges import FIRST_WAYS, merged_order
from torchloom.lowering.builder.regions import repeated
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.elementwise import select
from torchloom.lowering.linalg.padding import read_padded
from torchloom.lowering.linalg.views import shaped, with_axis
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import Shape, ravel, replaced, unravel
from torchloom.shape_lib.meta import Ranked, axis_of
from torchloom.shape_lib.symbolic import Dim, ceil_div, minimum, product, surely

# To pick few of many elements, blocks of this size are first ranked by their smallest key.
_BLOCK = 8


def sort_keys(x: Tensor, descending: bool) -> Tensor:
    """Integers that rise in the wanted order. NaN is the greatest number, and zeros are equal."""
    dtype = INT64 if x.dtype.bits == 64 else INT32

    def key(value: Value) -> Value:
        if x.dtype.is_float:
            bits = value.to(x.dtype.widened).bitcast(dtype)
            signed = select(bits < 0, -(bits & dtype.highest), bits)
            value = select(value.is_nan(), dtype.highest, signed)
        return ~value.to(dtype) if descending else value.to(dtype)

    return x.map(key, dtype)


def order_of_keys(keys: Tensor, axis: int, k: Dim) -> Tensor:
    """The positions of the `k` least keys, from the least."""
    b, length = keys.builder, keys.shape[axis]
    others = (*keys.shape[:axis], *keys.shape[axis + 1 :])

    def key(row: Dim, n: Dim) -> Value:
        index = unravel(row, others)
        return keys[*index[:axis], n, *index[axis:]]

    rows = b.tabulate(Ranked((product(others), length), keys.dtype), key)
    # One pass of a merge sorts short rows, with vectors across them.
    order = merged_order(rows) if surely(length <= FIRST_WAYS) else b.sort(rows, k)
    like = Ranked(replaced(keys.shape, axis, k), order.dtype)
    return b.tabulate(like, lambda *i: order[ravel((*i[:axis], *i[axis + 1 :]), others), i[axis]])


def picked(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    b, last = x.builder, x.shape[axis] - 1
    like = Ranked(positions.shape, x.dtype)
    return b.tabulate(like, lambda *i: x[replaced(i, axis, b.index(positions[i], 0, last))])


def _least(keys: Tensor, axis: int, k: Dim) -> Tensor:
    """As `order_of_keys`. They lie in the `k` blocks whose own least keys come first."""
    b, length, padding = keys.builder, keys.shape[axis], keys.dtype.highest

    def resized(x: Tensor, size: Dim) -> Ranked:
        return Ranked(replaced(x.shape, axis, size), x.dtype)

    if not isinstance(k, int) or surely(length <= 2 * _BLOCK * k):
        return order_of_keys(keys, axis, k)

    def lesser(i: Shape, n: Shape, least: Value) -> list[Value]:
        member = replaced(i, axis, i[axis] * _BLOCK + n[0])
        return [least.minimum(read_padded(keys, member, padding))]

    count = ceil_div(length, _BLOCK)
    [minima] = b.reduce([b.full(resized(keys, count), padding)], [_BLOCK], lesser)
    blocks = _least(minima, axis, minimum(k, count))
    in_place = order_of_keys(blocks, axis, blocks.shape[axis])  # Ties must keep their order.
    blocks = picked(blocks, axis, in_place)

    def member(*i: Dim) -> Value:
        return blocks[replaced(i, axis, i[axis] // _BLOCK)].to(INT64) * _BLOCK + i[axis] % _BLOCK

    members = b.tabulate(
        Ranked(replaced(keys.shape, axis, blocks.shape[axis] * _BLOCK), INT64), member
    )
    candidates = b.tabulate(
        Ranked(members.shape, keys.dtype),
        lambda *i: read_padded(keys, replaced(i, axis, b.index(members[i], 0)), padding),
    )
    return picked(members, axis, order_of_keys(candidates, axis, k))


@lowers("topk")
def top(
    b: TensorBuilder, results: Any, x: Tensor, k: Dim, dim: Dim, largest: bool, in_order: bool
) -> list[Tensor]:
    [x], axis, k = with_axis(x), axis_of(dim, x.rank), k if x.rank else 1
    positions = _least(sort_keys(x, largest), axis, k)
    return [shaped(y, results[0].shape) for y in (picked(x, axis, positions), positions.to(INT64))]


@lowers("torchloom.argsort_rows")
def order_of_rows(b: TensorBuilder, result: Ranked, x: Tensor) -> Tensor:
    """A stable sort by each column, from the last to the first."""
    keys, [length, width] = sort_keys(x, descending=False), x.shape

    def by_column(n: Dim, order: Tensor) -> list[Tensor]:
        column = b.tabulate(
            Ranked((length,), keys.dtype),
            lambda i: keys[b.index(order[i], 0, length - 1), width - 1 - n],
        )
        return [picked(order, 0, order_of_keys(column, 0, length))]

    return repeated(b, width, [b.tabulate(result, lambda i: i)], by_column)[0]
