"""Lookups in terms of `index_select`, and updates in terms of scatters."""

from typing import Any

from torchloom.dialects.shorthands import Ops, filled
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import BOOL
from torchloom.shape_lib.meta import TensorMeta, axis_of, require_shape
from torchloom.shape_lib.operands import Scalar, known_dtype, require_same_dtype
from torchloom.shape_lib.rules.elementwise import predicate
from torchloom.shape_lib.rules.indexing import index_select
from torchloom.shape_lib.symbolic import Dim, product


@decomposes("embedding")
def embedding(ops: Ops, weight: TensorMeta, indices: TensorMeta, *for_gradients: object) -> Any:
    width = weight.with_rank(2, name="weight")[1]
    rows = ops("index_select", weight, 0, ops("view", indices, [product(indices.dims)]))
    return ops("view", rows, [*indices.dims, width])


@decomposes("scatter.value")
def scatter_number(ops: Ops, x: TensorMeta, dim: Dim, index: TensorMeta, value: Scalar) -> Any:
    return ops("scatter.src", x, dim, index, filled(ops, index.dims, value, known_dtype(x)))


@decomposes("scatter_add")
def scatter_add(ops: Ops, x: TensorMeta, dim: Dim, index: TensorMeta, source: TensorMeta) -> Any:
    return ops("scatter_reduce.two", x, dim, index, source, "sum", True)


def _spread(ops: Ops, x: TensorMeta, dim: Dim, index: TensorMeta, source: TensorMeta) -> Any:
    """Expands an index of whole slices along `dim` to an index for each element of `source`."""
    shape, axis = index_select(x, dim, index).dims, axis_of(dim, x.rank)
    require_shape(source.dims, shape, "source")
    column = ops("view", index, [size if n == axis else 1 for n, size in enumerate(shape)])
    return ops("expand", column, list(source.dims), False)


@decomposes("index_add")
def index_add(
    ops: Ops, x: TensorMeta, dim: Dim, index: TensorMeta, source: TensorMeta, alpha: Scalar
) -> Any:
    if alpha != 1:
        source = ops("mul.Tensor", source, filled(ops, [], alpha, known_dtype(source)))
    return scatter_add(ops, x, dim, _spread(ops, x, dim, index, source), source)


@decomposes("index_copy")
def index_copy(ops: Ops, x: TensorMeta, dim: Dim, index: TensorMeta, source: TensorMeta) -> Any:
    return ops("scatter.src", x, dim, _spread(ops, x, dim, index, source), source)


@decomposes("masked_scatter")
def masked_scatter(ops: Ops, x: TensorMeta, mask: TensorMeta, source: TensorMeta) -> Any:
    mask.require_dtype(BOOL, name="mask")
    require_same_dtype(x, source, "source")
    shape = list(predicate(x, mask).dims)
    flat_mask = ops("flatten.using_ints", ops("expand", mask, shape, False), 0, -1)
    # Counts start at one, so the elements before the first that is set read the padding.
    padded = ops("constant_pad_nd", ops("flatten.using_ints", source, 0, -1), [1, 0], 0)
    taken = ops("index_select", padded, 0, ops("cumsum", flat_mask, 0, None))
    return ops("where.self", mask, ops("view", taken, shape), x)
