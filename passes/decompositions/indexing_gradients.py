"""The gradient of a view or a lookup is written into zeros, at the places that were read."""

from collections.abc import Sequence
from typing import Any

from torchloom.dialects.shorthands import Ops, converted, filled, flat
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.meta import TensorMeta, axis_of, require, require_shape
from torchloom.shape_lib.operands import known_dtype
from torchloom.shape_lib.symbolic import Dim, maximum


@decomposes("slice_backward")
def slice_backward(ops: Ops, gradient: TensorMeta, sizes: Sequence[Dim], *where: Dim) -> Any:
    return ops("slice_scatter", filled(ops, sizes, 0, gradient.dtype), gradient, *where)


@decomposes("select_backward")
def select_backward(ops: Ops, gradient: TensorMeta, sizes: Sequence[Dim], *where: Dim) -> Any:
    return ops("select_scatter", filled(ops, sizes, 0, gradient.dtype), gradient, *where)


@decomposes("diagonal_backward")
def diagonal_backward(
    ops: Ops, gradient: TensorMeta, sizes: Sequence[Dim], offset: Dim, *dims: Dim
) -> Any:
    """Each row gets its element of the diagonal in every column, and keeps it in one."""
    shown = ops("diagonal", filled(ops, sizes, 0, gradient.dtype), offset, *dims)
    require_shape(gradient.dims, shown.dims, "grad_output")
    rows, columns = (sizes[axis_of(dim, len(sizes))] for dim in dims)
    above = maximum(-offset, 0)
    by_row = ops("constant_pad_nd", gradient, [above, rows - above - shown.dims[-1]], 0)
    row, column = (
        ops("arange.start_step", first, first + count, 1, INT64, None, None, None)
        for first, count in ((offset, rows), (0, columns))
    )
    is_shown = ops("eq.Tensor", ops("unsqueeze", row, 1), column)
    matrices = ops("where.ScalarOther", is_shown, ops("unsqueeze", by_row, -1), 0)
    return ops("movedim.intlist", matrices, [-2, -1], list(dims))


@decomposes("embedding_dense_backward")
def embedding_backward(
    ops: Ops, gradient: TensorMeta, indices: TensorMeta, count: Dim, padding: Dim, is_mean: bool
) -> Any:
    require(gradient.rank > indices.rank, "grad_output needs a row for each index")
    require_shape(gradient.dims, (*indices.dims, width := gradient.dims[-1]), "grad_output")
    positions, wide = flat(ops, indices), known_dtype(gradient).widened
    rows = converted(ops, ops("view", gradient, [*positions.dims, width]), wide)
    counts = ops("unsqueeze", ops("ne.Scalar", positions, padding), 1)

    def added(terms: TensorMeta) -> Any:
        return ops(
            "index_add", filled(ops, [count, terms.dims[1]], 0, wide), 0, positions, terms, 1
        )

    sums = added(ops("where.ScalarOther", counts, rows, 0))
    if is_mean:
        sums = ops("div.Tensor", sums, ops("clamp_min", added(converted(ops, counts, wide)), 1))
    return converted(ops, sums, gradient.dtype)
