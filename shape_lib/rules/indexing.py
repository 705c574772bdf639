"""Ops that read or write at positions that are themselves in a tensor."""

from collections.abc import Sequence
from typing import NamedTuple

from torchloom.shape_lib.dtypes import BOOL, INT32, INT64, UINT8
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.meta import TensorMeta, axis_of, require, require_shape, rule
from torchloom.shape_lib.operands import at_least_1d, broadcast, known_dtype, require_same_dtype
from torchloom.shape_lib.rules.views import expand
from torchloom.shape_lib.symbolic import Dim, all_of, any_of, equal, product

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def _check_positions(index: TensorMeta, size: Dim, count: Dim | None = None) -> None:
    index.require_dtype(INT64, INT32, name="index")
    count = product(index.dims) if count is None else count
    require(any_of(size > 0, equal(count, 0)), "an empty dimension cannot be indexed")


@rule("index_select")
def index_select(x: TensorMeta, dim: Dim, index: TensorMeta) -> TensorMeta:
    axis, count = axis_of(dim, x.rank), product(index.with_rank(0, 1, name="index"))
    _check_positions(index, at_least_1d(x)[axis])
    require(x.rank > 0 or equal(count, 1), "a tensor without dimensions takes one index")
    return TensorMeta(x.dims and replaced(x.dims, axis, count), x.dtype)


@rule("gather")
def gather(x: TensorMeta, dim: Dim, index: TensorMeta, sparse_grad: bool = False) -> TensorMeta:
    axis, shape, own = axis_of(dim, x.rank), at_least_1d(x), at_least_1d(index)
    misfit = f"index {list(own)} must fit into input {list(shape)} outside dimension {axis}"
    require(len(own) == len(shape), misfit)
    require(all_of(*(a <= b for a, b in zip(replaced(own, axis, 0), shape))), misfit)
    _check_positions(index, shape[axis])
    return TensorMeta(index.shape, x.dtype)


@rule("scatter.src")
def scatter(x: TensorMeta, dim: Dim, index: TensorMeta, source: TensorMeta) -> TensorMeta:
    gather(x, dim, index)
    require_same_dtype(x, source, "src")
    own, available = at_least_1d(index), at_least_1d(source)
    fits = len(own) == len(available) and all_of(*(a <= b for a, b in zip(own, available)))
    require(fits, f"index {list(own)} must fit into src {list(available)}")
    return TensorMeta(x.shape, x.dtype)


@rule("scatter_reduce.two")
def scatter_reduce(
    x: TensorMeta, dim: Dim, index: TensorMeta, source: TensorMeta, how: str, include_self: bool
) -> TensorMeta:
    require(how in REDUCTIONS, f"reduce must be one of {', '.join(REDUCTIONS)}, but is '{how}'")
    require(how != "mean" or x.dtype is not BOOL, "bools have no mean")
    return scatter(x, dim, index, source)


class Selection(NamedTuple):
    """What `x[indices]` selects. In its `shape`, the axes in `block` replace the indexed `axes`."""

    axes: list[int]
    shape: Shape
    block: slice


def is_mask(index: TensorMeta | None) -> bool:
    return index is not None and known_dtype(index) in (BOOL, UINT8)


def selection(x: TensorMeta, indices: Sequence[TensorMeta | None]) -> Selection:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(
        not any(map(is_mask, indices)),
        "a boolean mask is not supported here: index by the columns of its nonzero",
    )
    require(bool(given) and len(indices) <= x.rank, f"needs 1 to {x.rank} indices")
    axes, block = list(given), TensorMeta(broadcast(*given.values()), None).dims
    for axis, index in given.items():
        _check_positions(index, x.dims[axis], product(block))
    # If the indexed axes are not adjacent, the indices' axes come first.
    start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [size for axis, size in enumerate(x.dims) if axis not in given]
    shape = (*others[:start], *block, *others[start:])
    return Selection(axes, shape, slice(start, start + len(block)))


@rule("index.Tensor")
def index(x: TensorMeta, indices: Sequence[TensorMeta | None]) -> TensorMeta:
    return TensorMeta(selection(x, indices).shape, x.dtype)


def masked_axes(indices: Sequence[TensorMeta | None], values: TensorMeta) -> slice | None:
    """For `x[..., mask] = number`, the axes that the mask covers. None for any other indexing."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or not is_mask(given[0][1]) or product(values.dims) != 1:
        return None
    [(axis, mask)] = given
    return slice(axis, axis + mask.rank)


@rule("index_put")
def index_put(
    x: TensorMeta, indices: Sequence[TensorMeta | None], values: TensorMeta, accumulate: bool
) -> TensorMeta:
    require_same_dtype(x, values, "values")
    if axes := masked_axes(indices, values):
        require_shape(next(filter(None, indices)).dims, x.dims[axes], "the mask")
    else:
        expand(values, selection(x, indices).shape)
    return TensorMeta(x.shape, x.dtype)
