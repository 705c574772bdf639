"""Sorting along an axis."""

from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import replaced
from torchloom.shape_lib.meta import TensorMeta, axis_of, require, rule
from torchloom.shape_lib.operands import at_least_1d
from torchloom.shape_lib.symbolic import Dim, within


@rule("topk")
def top(
    x: TensorMeta, k: Dim, dim: Dim, largest: bool, in_order: bool
) -> tuple[TensorMeta, TensorMeta]:
    axis = axis_of(dim, x.rank)
    size = at_least_1d(x)[axis]
    require(within(k, size + 1), f"k must be from 0 to {size}, but is {k}")
    shape = x.dims and replaced(x.dims, axis, k)
    return TensorMeta(shape, x.dtype), TensorMeta(shape, INT64)


@rule("torchloom.argsort_rows")
def order_of_rows(x: TensorMeta) -> TensorMeta:
    """The stable order of a matrix's rows, which compare as words do."""
    return TensorMeta(x.with_rank(2)[:1], INT64)
