"""The gradient of a view is written into zeros, at the places that the view shows."""

from collections.abc import Sequence
from typing import Any

from torchloom.dialects.shorthands import Ops, filled
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.meta import TensorMeta, axis_of, require_shape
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
