"""Views are index maps: each says where in the input an element of the result is."""

from collections.abc import Iterator, Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.indices import Shape, ravel, replaced, unravel
from torchloom.shape_lib.meta import Ranked, axis_of
from torchloom.shape_lib.rules.views import joined, permutation, resolve_slice, wrapped
from torchloom.shape_lib.symbolic import Dim, product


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
