"""Ops that rearrange one tensor's elements, or lay several side by side."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.meta import (
    TensorMeta,
    axis_of,
    dtype_argument,
    require,
    require_at_least,
    require_shape,
    rule,
    same_size,
    shape_rule,
)
from torchloom.shape_lib.operands import result_dtype
from torchloom.shape_lib.ops import Layout, always
from torchloom.shape_lib.symbolic import (
    Dim,
    all_of,
    ceil_div,
    choose,
    clamp,
    equal,
    maximum,
    minimum,
    negate,
    product,
    total,
    within,
)


@rule("view", is_identity=always, layout=Layout.VIEW)
@rule("reshape", is_identity=always, layout=Layout.VIEW, may_be_view=True)
@rule("_unsafe_view", is_identity=always, is_unmarked_view=True)
def reshape(x: TensorMeta, size: Sequence[Dim]) -> TensorMeta:
    shape = tuple(size)
    require(shape.count(-1) <= 1, f"only one size may be -1, but the shape is {list(shape)}")
    given = [dim for dim in shape if dim != -1]
    for dim in given:
        require(dim >= 0, f"a size must not be negative, but the shape is {list(shape)}")
    count = product(x.with_rank(1) if x.shape is None else x.shape)
    if -1 in shape:
        require(product(given) > 0, f"-1 in {list(shape)} could be any size")
        # Cancel equal sizes first, since `//` cannot cancel factors that are sums.
        have, taken = Counter(x.shape or [count]), Counter(given)
        left_over = product((have - taken).elements()) // product((taken - have).elements())
        shape = replaced(shape, shape.index(-1), left_over)
    require(equal(product(shape), count), f"shape {list(size)} does not fit {count} elements")
    return TensorMeta(shape, x.dtype)


@shape_rule("flatten.using_ints", is_identity=always, may_be_view=True)
def flatten(shape: Shape, start_dim: Dim, end_dim: Dim) -> Shape:
    start = axis_of(start_dim, len(shape), "start_dim")
    end = axis_of(end_dim, len(shape), "end_dim")
    require(start <= end, f"start_dim {start_dim} comes after end_dim {end_dim}")
    return (*shape[:start], product(shape[start : end + 1]), *shape[end + 1 :])


@shape_rule("unflatten.int")
def unflatten(shape: Shape, dim: Dim, sizes: Sequence[Dim]) -> Shape:
    require(bool(shape) and bool(sizes), "input and sizes must each have a dimension")
    axis = axis_of(dim, len(shape))
    parts = reshape(TensorMeta((shape[axis],), None), sizes).dims
    return (*shape[:axis], *parts, *shape[axis + 1 :])


@shape_rule("unsqueeze")
def unsqueeze(shape: Shape, dim: Dim) -> Shape:
    axis = axis_of(dim, len(shape) + 1)
    return (*shape[:axis], 1, *shape[axis:])


@shape_rule("squeeze", "squeeze.dim", "squeeze.dims", is_identity=always)
def squeeze(shape: Shape, dims: Dim | Sequence[Dim] | None = None) -> Shape:
    named = range(len(shape)) if dims is None else dims if isinstance(dims, Sequence) else [dims]
    axes = {axis_of(dim, len(shape)) for dim in named}
    for axis, size in enumerate(shape):
        if axis in axes and size != 1:
            require(
                negate(equal(size, 1)), f"a size of 1 in dimension {axis} would change the rank"
            )
    return tuple(size for axis, size in enumerate(shape) if axis not in axes or size != 1)


def permutation(dims: Sequence[Dim]) -> list[int]:
    axes = [axis_of(dim, len(dims), "dims") for dim in dims]
    require(len(set(axes)) == len(axes), f"dims must not repeat, but is {list(dims)}")
    return axes


def _in_order(dims: Sequence[Dim]) -> bool:
    return all(dim in (axis, axis - len(dims)) for axis, dim in enumerate(dims))


@rule("permute", is_identity=_in_order)
def permute(x: TensorMeta, dims: Sequence[Dim]) -> TensorMeta:
    shape = x.with_rank(len(dims))
    return TensorMeta(tuple(shape[axis] for axis in permutation(dims)), x.dtype)


@rule("expand", is_identity=always)
def expand(x: TensorMeta, size: Sequence[Dim], implicit: bool = False) -> TensorMeta:
    shape = x.with_rank(len(size)) if x.shape is None else x.shape
    misfit = f"shape {list(shape)} cannot expand to size {list(size)}"
    added = len(size) - len(shape)
    require(added >= 0 and -1 not in size[:added], misfit)
    kept = [
        have if want == -1 else want if have == 1 else same_size(have, want, misfit)
        for have, want in zip(shape, size[added:])
    ]
    require_at_least([*size[:added], *kept], 0, "size")
    return TensorMeta((*size[:added], *kept), x.dtype)


def wrapped(position: Dim, size: Dim) -> Dim:
    """A position that counts from the end if it is negative."""
    return choose(position < 0, position + size, position)


class Slice(NamedTuple):
    axis: int
    start: Dim
    length: Dim


def resolve_slice(shape: Shape, dim: Dim, start: Dim | None, end: Dim | None, step: Dim) -> Slice:
    require(bool(shape), "a tensor without dimensions cannot be sliced")
    require(step > 0, f"step must be positive, but is {step}")
    axis = axis_of(dim, len(shape))
    size = shape[axis]
    first = 0 if start is None else clamp(wrapped(start, size), 0, size)
    to_the_end = end is None or (isinstance(end, int) and end >= 2**62)
    last = size if end is None or to_the_end else clamp(wrapped(end, size), 0, size)
    return Slice(axis, first, ceil_div(maximum(last - first, 0), step))


@shape_rule("slice.Tensor", is_identity=always)
def slice_(shape: Shape, dim: Dim, start: Dim | None, end: Dim | None, step: Dim) -> Shape:
    part = resolve_slice(shape, dim, start, end, step)
    return replaced(shape, part.axis, part.length)


@shape_rule("select.int")
def select(shape: Shape, dim: Dim, index: Dim) -> Shape:
    require(bool(shape), "a tensor without dimensions cannot be indexed")
    axis = axis_of(dim, len(shape))
    inside = within(index + shape[axis], 2 * shape[axis])
    require(inside, f"index {index} is out of range for dimension {axis} of size {shape[axis]}")
    return (*shape[:axis], *shape[axis + 1 :])


def joined(tensors: Sequence[TensorMeta]) -> list[int]:
    """Which tensors `cat` uses: it skips those of shape [0], whatever the others' rank."""
    return [n for n, x in enumerate(tensors) if x.shape != (0,)] or [0]


@rule("cat", layout=Layout.CAT, is_cheap_to_repeat=True)
def cat(tensors: Sequence[TensorMeta], dim: Dim) -> TensorMeta:
    require(bool(tensors), "tensors must not be empty")
    used = [tensors[n] for n in joined(tensors)]
    rank = next((x.rank for x in used if x.shape is not None), None)
    if rank is None:
        return TensorMeta(None, result_dtype(*tensors))
    require(rank > 0, "tensors without dimensions cannot be concatenated")
    axis = 0 if used[0].shape == (0,) else axis_of(dim, rank)
    shapes = [x.with_rank(rank, name="each tensor") for x in used]
    shape = replaced(shapes[0], axis, total(piece[axis] for piece in shapes))
    for piece in shapes[1:]:
        fits = all_of(*map(equal, replaced(piece, axis, 0), replaced(shape, axis, 0)))
        require(fits, f"{list(shapes[0])} and {list(piece)} may differ only in dimension {axis}")
    return TensorMeta(shape, result_dtype(*tensors))


@shape_rule("roll", layout=Layout.ROLL, is_cheap_to_repeat=True)
def roll(shape: Shape, shifts: Sequence[Dim], dims: Sequence[Dim]) -> Shape:
    paired = len(shifts) == max(len(dims), 1)
    require(paired, f"shifts {list(shifts)} must have one entry for each of dims {list(dims)}")
    for dim in dims:
        require(bool(shape), "a tensor without dimensions has none to roll along")
        axis_of(dim, len(shape), "dims")
    return shape


@shape_rule("tril", "triu")
def triangle(shape: Shape, diagonal: Dim) -> Shape:
    require(len(shape) >= 2, f"input must have at least 2 dimensions, but has shape {list(shape)}")
    return shape


@shape_rule("diagonal")
def diagonal(shape: Shape, offset: Dim, dim1: Dim, dim2: Dim) -> Shape:
    rows, columns = axis_of(dim1, len(shape), "dim1"), axis_of(dim2, len(shape), "dim2")
    require(rows != columns, f"dim1 and dim2 must differ, but both are {rows}")
    length = minimum(shape[rows] - maximum(-offset, 0), shape[columns] - maximum(offset, 0))
    return *(n for axis, n in enumerate(shape) if axis not in (rows, columns)), maximum(length, 0)


@shape_rule("slice_scatter")
def slice_scatter(
    shape: Shape, source: TensorMeta, dim: Dim, start: Dim | None, end: Dim | None, step: Dim
) -> Shape:
    part = slice_(shape, dim, start, end, step)
    require_shape(source.with_rank(len(shape), name="src"), part, "src")
    return shape


@rule("view.dtype")
def reinterpreted(x: TensorMeta, code: Dim) -> TensorMeta:
    dtype = dtype_argument(code, None)
    assert dtype is not None
    if x.dtype is not None:
        require(x.dtype.bits == dtype.bits, f"{x.dtype} and {dtype} must have the same width")
    return TensorMeta(x.shape, dtype)
