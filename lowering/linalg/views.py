"""Views are index maps: each says where in the input an element of the result is."""

from collections.abc import Iterator, Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.indices import Shape, ravel, replaced, unravel
from torchloom.shape_lib.meta import Ranked, axis_of
from torchloom.shape_lib.operands import at_least_1d
from torchloom.shape_lib.rules.views import joined, permutation, resolve_slice, wrapped
from torchloom.shape_lib.symbolic import Dim, all_of, equal, maximum, product, within


def _matching_runs(a: Shape, b: Shape) -> Iterator[tuple[slice, slice]]:
    """Splits two shapes into the shortest runs of axes with equally many elements."""
    i = j = 0
    while i < len(a) or j < len(b):
        ends = ((m, n) for m in range(i, len(a) + 1) for n in range(j, len(b) + 1))
        equal = ((m, n) for m, n in ends if (m, n) != (i, j) and product(a[i:m]) == product(b[j:n]))
        m, n = next(equal, (len(a), len(b)))
        yield slice(i, m), slice(j, n)
        i, j = m, n


@lowers("view", "reshape", "_unsafe_view", "flatten.using_ints", "unflatten.int", "unsqueeze")
@lowers("squeeze", "squeeze.dim", "squeeze.dims")
def reshape(b: TensorBuilder, result: Ranked, x: Tensor, *arguments: object) -> Tensor:
    if result.shape == x.shape:
        return x
    runs = list(_matching_runs(result.shape, x.shape))

    def source(index: Shape) -> list[Dim]:
        positions = ((ravel(index[new], result.shape[new]), x.shape[old]) for new, old in runs)
        return [i for position, sizes in positions for i in unravel(position, sizes)]

    return b.tabulate(result, lambda *index: x[source(index)])


def shaped(x: Tensor, shape: Shape) -> Tensor:
    return reshape(x.builder, Ranked(shape, x.dtype), x)


def with_axis(*tensors: Tensor) -> list[Tensor]:
    """Views each 0-d tensor as 1-d."""
    return [shaped(x, at_least_1d(x)) for x in tensors]


@lowers("permute")
def permute(b: TensorBuilder, result: Ranked, x: Tensor, dims: Sequence[Dim]) -> Tensor:
    axes = permutation(dims)
    return b.tabulate(result, lambda *index: x[[index[axes.index(a)] for a in range(x.rank)]])


@lowers("expand")
def expand(b: TensorBuilder, result: Ranked, x: Tensor, *arguments: object) -> Tensor:
    return b.tabulate(result, lambda *index: x.broadcast_at(index))


@lowers("slice.Tensor")
def slice_(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    dim: Dim,
    start: Dim | None,
    end: Dim | None,
    step: Dim,
) -> Tensor:
    axis, first, _ = resolve_slice(x.shape, dim, start, end, step)
    return b.tabulate(result, lambda *i: x[replaced(i, axis, first + i[axis] * step)])


@lowers("select.int")
def select(b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim, index: Dim) -> Tensor:
    axis = axis_of(dim, x.rank)
    return b.tabulate(result, lambda *i: x[*i[:axis], wrapped(index, x.shape[axis]), *i[axis:]])


@lowers("cat")
def cat(b: TensorBuilder, result: Ranked, tensors: Sequence[Tensor], dim: Dim) -> Tensor:
    axis = axis_of(dim, result.rank)

    def piece(x: Tensor) -> Tensor:
        like = Ranked(replaced(result.shape, axis, x.shape[axis]), result.dtype)
        is_alike = (x.shape, x.dtype) == (like.shape, like.dtype)
        return x if is_alike else b.tabulate(like, lambda *index: x[index])

    pieces = [piece(tensors[n]) for n in joined(tensors) if tensors[n].shape[axis] != 0]
    return pieces[0] if len(pieces) == 1 else b.concat(pieces, axis)


@lowers("roll")
def roll(
    b: TensorBuilder, result: Ranked, x: Tensor, shifts: Sequence[Dim], dims: Sequence[Dim]
) -> Tensor:
    if not dims:
        flat = shaped(x, (product(x.shape),))
        return reshape(b, result, roll(b, flat, flat, shifts, [0]))

    def element(*index: Dim) -> Value:
        for shift, axis in zip(shifts, (axis_of(dim, x.rank) for dim in dims)):
            index = replaced(index, axis, (index[axis] + -shift % x.shape[axis]) % x.shape[axis])
        return x[index]

    return b.tabulate(result, element)


@lowers("tril")
def lower_triangle(b: TensorBuilder, result: Ranked, x: Tensor, diagonal: Dim) -> Tensor:
    return b.tabulate(result, lambda *i: b.select(i[-1] - i[-2] <= diagonal, x[i], 0))


@lowers("triu")
def upper_triangle(b: TensorBuilder, result: Ranked, x: Tensor, diagonal: Dim) -> Tensor:
    return b.tabulate(result, lambda *i: b.select(i[-1] - i[-2] >= diagonal, x[i], 0))


@lowers("diagonal")
def diagonal(
    b: TensorBuilder, result: Ranked, x: Tensor, offset: Dim, dim1: Dim, dim2: Dim
) -> Tensor:
    starts = {axis_of(dim1, x.rank): maximum(-offset, 0), axis_of(dim2, x.rank): maximum(offset, 0)}

    def element(*index: Dim) -> Value:
        others = iter(index)
        return x[[starts[a] + index[-1] if a in starts else next(others) for a in range(x.rank)]]

    return b.tabulate(result, element)


@lowers("slice_scatter")
def slice_scatter(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    source: Tensor,
    dim: Dim,
    start: Dim | None,
    end: Dim | None,
    step: Dim,
) -> Tensor:
    axis, first, length = resolve_slice(x.shape, dim, start, end, step)

    def element(*index: Dim) -> Value:
        offset = index[axis] - first
        inside = all_of(within(offset, length * step), equal(offset % step, 0))
        own = replaced(index, axis, offset // step)
        return b.when(inside, lambda: source[own].to(x.dtype), lambda: x[index])

    return x if length == 0 else b.tabulate(result, element)


@lowers("view.dtype")
def reinterpreted(b: TensorBuilder, result: Ranked, x: Tensor, dtype: Dim) -> Tensor:
    if x.dtype.is_float or result.dtype.is_float:
        return x.map(lambda value: value.bitcast(result.dtype), result.dtype)
    return x.to(result.dtype)
