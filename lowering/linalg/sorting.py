"""`topk`, as a stable sort of integer keys."""

from typing import Any

from torchloom.dialects.loom import SortOp
from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.merges import FIRST_WAYS, merged_order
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


def _order(keys: Tensor, axis: int, k: Dim) -> Tensor:
    """The positions of the `k` least keys, from the least."""
    b, length = keys.builder, keys.shape[axis]
    others = (*keys.shape[:axis], *keys.shape[axis + 1 :])

    def key(row: Dim, n: Dim) -> Value:
        index = unravel(row, others)
        return keys[*index[:axis], n, *index[axis:]]

    rows = b.tabulate(Ranked((product(others), length), keys.dtype), key)
    if surely(length <= FIRST_WAYS):  # One pass sorts them, with vectors across the rows.
        order = merged_order(rows)
    else:
        output = b.empty(Ranked((rows.shape[0], k), integer_type_for(length)))
        op = SortOp.create(operands=[rows.ssa, output.ssa], result_types=[output.ssa.type])
        order = b.adopt(b.add(op).results[0], output.shape)
    like = Ranked(replaced(keys.shape, axis, k), order.dtype)
    return b.tabulate(like, lambda *i: order[ravel((*i[:axis], *i[axis + 1 :]), others), i[axis]])


def _picked(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    b, last = x.builder, x.shape[axis] - 1
    like = Ranked(positions.shape, x.dtype)
    return b.tabulate(like, lambda *i: x[replaced(i, axis, b.index(positions[i], 0, last))])


def _least(keys: Tensor, axis: int, k: Dim) -> Tensor:
    """As `_order`. They lie in the `k` blocks whose own least keys come first."""
    b, length, padding = keys.builder, keys.shape[axis], keys.dtype.highest

    def resized(x: Tensor, size: Dim) -> Ranked:
        return Ranked(replaced(x.shape, axis, size), x.dtype)

    if not isinstance(k, int) or surely(length <= 2 * _BLOCK * k):
        return _order(keys, axis, k)

    def lesser(i: Shape, n: Shape, least: Value) -> list[Value]:
        member = replaced(i, axis, i[axis] * _BLOCK + n[0])
        return [least.minimum(read_padded(keys, member, padding))]

    count = ceil_div(length, _BLOCK)
    [minima] = b.reduce([b.full(resized(keys, count), padding)], [_BLOCK], lesser)
    blocks = _least(minima, axis, minimum(k, count))
    in_place = _order(blocks, axis, blocks.shape[axis])  # Ties must keep their order.
    blocks = _picked(blocks, axis, in_place)

    def member(*i: Dim) -> Value:
        return blocks[replaced(i, axis, i[axis] // _BLOCK)].to(INT64) * _BLOCK + i[axis] % _BLOCK

    members = b.tabulate(
        Ranked(replaced(keys.shape, axis, blocks.shape[axis] * _BLOCK), INT64), member
    )
    candidates = b.tabulate(
        Ranked(members.shape, keys.dtype),
        lambda *i: read_padded(keys, replaced(i, axis, b.index(members[i], 0)), padding),
    )
    return _picked(members, axis, _order(candidates, axis, k))


@lowers("topk")
def top(
    b: TensorBuilder, results: Any, x: Tensor, k: Dim, dim: Dim, largest: bool, in_order: bool
) -> list[Tensor]:
    [x], axis, k = with_axis(x), axis_of(dim, x.rank), k if x.rank else 1
    positions = _least(_keys(x, largest), axis, k)
    return [shaped(y, results[0].shape) for y in (_picked(x, axis, positions), positions.to(INT64))]
