"""Views, splits and joins in terms of `permute`, `slice`, `expand` and `cat`."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

from torchloom.dialects.shorthands import Ops, converted
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.indices import replaced
from torchloom.shape_lib.meta import TensorMeta, axis_of, require, require_at_least
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.rules.views import select, wrapped
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    all_of,
    ceil_div,
    constant,
    equal,
    maximum,
    total,
)


@decomposes("transpose.int", "swapaxes", "swapdims")
def transpose(ops: Ops, x: TensorMeta, dim0: Dim, dim1: Dim) -> Any:
    if x.shape is None:
        return x
    a, b = axis_of(dim0, x.rank, "dim0"), axis_of(dim1, x.rank, "dim1")
    return ops("permute", x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@decomposes("t")
def matrix_transpose(ops: Ops, x: TensorMeta) -> Any:
    if x.shape is not None:
        x.with_rank(0, 1, 2)
    return ops("transpose.int", x, 0, -1)


@decomposes("narrow")
def narrow(ops: Ops, x: TensorMeta, dim: Dim, start: Dim, length: Dim) -> Any:
    require(x.rank > 0, "a tensor without dimensions cannot be narrowed")
    size = x.dims[axis_of(dim, x.rank)]
    first = wrapped(start, size)
    fits = all_of(first >= 0, length >= 0, first + length <= size)
    require(fits, f"start {start} and length {length} do not fit a dimension of size {size}")
    return ops("slice.Tensor", x, dim, first, first + length, 1)


@decomposes("stack", is_cheap_to_repeat=True)
def stack(ops: Ops, tensors: Sequence[TensorMeta], dim: Dim) -> Any:
    return ops("cat", [ops("unsqueeze", x, dim) for x in tensors], dim)


@decomposes("pad_sequence")
def pad_sequence(
    ops: Ops, sequences: Sequence[TensorMeta], batch_first: bool, value: Float, side: str
) -> Any:
    require(side in ("left", "right"), f"padding_side must be 'left' or 'right', but is '{side}'")
    require(bool(sequences) and all(x.rank for x in sequences), "needs sequences with a length")
    longest = reduce(maximum, (x.dims[0] for x in sequences))

    def padded(x: TensorMeta) -> Any:
        margins = [0, longest - x.dims[0]] if side == "right" else [longest - x.dims[0], 0]
        x = converted(ops, x, sequences[0].dtype)
        return ops("constant_pad_nd", x, [0, 0] * (x.rank - 1) + margins, value)

    return ops("stack", [padded(x) for x in sequences], 0 if batch_first else 1)


@decomposes("mT")
def transpose_matrices(ops: Ops, x: TensorMeta) -> Any:
    return transpose(ops, x, -2, -1) if x.rank else x


@decomposes("numpy_T")
def reverse_axes(ops: Ops, x: TensorMeta) -> Any:
    return ops("permute", x, list(reversed(range(x.rank))))


@decomposes("movedim.int", "movedim.intlist")
def move_axes(ops: Ops, x: TensorMeta, *dims: Dim | Sequence[Dim]) -> Any:
    old, new = ([axis_of(d, x.rank) for d in (n if isinstance(n, Sequence) else [n])] for n in dims)
    paired = len(old) == len(new) == len(set(old)) == len(set(new))
    require(paired, f"source {old} and destination {new} must pair up different dimensions")
    moved, others = dict(zip(new, old)), (axis for axis in range(x.rank) if axis not in old)
    return ops("permute", x, [moved[n] if n in moved else next(others) for n in range(x.rank)])


@decomposes("view_as", layout=Layout.VIEW)
@decomposes("reshape_as", layout=Layout.VIEW, may_be_view=True)
def reshape_as(ops: Ops, x: TensorMeta, other: TensorMeta) -> Any:
    return ops("reshape", x, list(other.dims))


@decomposes("expand_as")
def expand_as(ops: Ops, x: TensorMeta, other: TensorMeta) -> Any:
    return ops("expand", x, list(other.dims), False)


@decomposes("select_scatter")
def select_scatter(ops: Ops, x: TensorMeta, source: TensorMeta, dim: Dim, index: Dim) -> Any:
    select(x.dims, dim, index)
    first = wrapped(index, x.dims[axis_of(dim, x.rank)])
    return ops("slice_scatter", x, ops("unsqueeze", source, dim), dim, first, first + 1, 1)


# Splits


def _size_to_split(x: TensorMeta, dim: Dim) -> Dim:
    require(x.rank > 0, "a tensor without dimensions cannot be split")
    return x.dims[axis_of(dim, x.rank)]


@decomposes("split_with_sizes", "split.sizes")
def split_with_sizes(ops: Ops, x: TensorMeta, sizes: Sequence[Dim], dim: Dim) -> list[Any]:
    size = _size_to_split(x, dim)
    require_at_least(sizes, 0, "split_sizes")
    require(equal(total(sizes), size), f"split_sizes {list(sizes)} must add up to {size}")
    ends: list[Dim] = list(accumulate(sizes))
    return [ops("slice.Tensor", x, dim, end - n, end, 1) for n, end in zip(sizes, ends)]


def _pieces(ops: Ops, x: TensorMeta, length: Dim, count: int, dim: Dim) -> list[Any]:
    return [ops("slice.Tensor", x, dim, n * length, (n + 1) * length, 1) for n in range(count)]


@decomposes("split.Tensor")
def split(ops: Ops, x: TensorMeta, length: Dim, dim: Dim) -> list[Any]:
    size = _size_to_split(x, dim)
    require(size == length == 0 or length > 0, f"split_size must be positive, but is {length}")
    return _pieces(ops, x, length, 1 if size == 0 else constant(ceil_div(size, length)), dim)


@decomposes("chunk")
def chunk(ops: Ops, x: TensorMeta, chunks: Dim, dim: Dim) -> list[Any]:
    require(chunks > 0, f"chunks must be positive, but is {chunks}")
    size, count = _size_to_split(x, dim), constant(chunks)
    length = ceil_div(size, count)
    if isinstance(size, int) and size:
        return split(ops, x, length, dim)
    require(size == 0 or (count - 1) * length < size, f"{size} gives fewer than {count} chunks")
    return _pieces(ops, x, length, count, dim)


@decomposes("unbind.int")
def unbind(ops: Ops, x: TensorMeta, dim: Dim) -> list[Any]:
    return [ops("select.int", x, dim, n) for n in range(constant(_size_to_split(x, dim)))]


# Repeats


@decomposes("repeat")
def repeat(ops: Ops, x: TensorMeta, repeats: Sequence[Dim]) -> Any:
    require(len(repeats) >= x.rank, f"repeats needs {x.rank} entries, but is {list(repeats)}")
    require_at_least(repeats, 0, "repeats")
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.rank) + x.dims))
    spaced = ops("view", x, [n for _, size in pairs for n in (1, size)])
    copies = ops("expand", spaced, [n for pair in pairs for n in pair], False)
    return ops("view", copies, [times * size for times, size in pairs])


@decomposes("tile")
def tile(ops: Ops, x: TensorMeta, repeats: Sequence[Dim]) -> Any:
    return repeat(ops, x, [*[1] * (x.rank - len(repeats)), *repeats])


@decomposes("repeat_interleave.self_int")
def repeat_each(ops: Ops, x: TensorMeta, times: Dim, dim: Dim | None, size: Dim | None) -> Any:
    require_at_least([times], 0, "repeats")
    if dim is None:
        x, dim = ops("flatten.using_ints", x, 0, -1), 0
    require(x.rank > 0, "a tensor without dimensions has none to repeat along")
    axis = axis_of(dim, x.rank)
    length = x.dims[axis] * times
    require(size is None or equal(size, length), f"output_size must be {length}, but is {size}")
    spaced = ops("unsqueeze", x, axis + 1)
    copies = ops("expand", spaced, list(replaced(spaced.dims, axis + 1, times)), False)
    return ops("view", copies, list(replaced(x.dims, axis, length)))
