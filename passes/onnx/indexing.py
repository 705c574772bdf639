"""Operators that read or write at positions that are in a tensor, and those that find them."""

from typing import Literal

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.known import Known
from torchloom.passes.onnx.ops import OnnxOps, Tensor
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import replaced
from torchloom.shape_lib.meta import axis_of, require
from torchloom.shape_lib.symbolic import Dim, constant, product

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _wrapped(ops: OnnxOps, index: Tensor, size: Dim) -> Tensor:
    """A negative position counts from the end."""
    index.require_dtype(INT32, INT64, name="indices")
    index = ops.cast(index, INT64)
    if isinstance(index, Known) and not index.is_symbolic and (index.array >= 0).all():
        return index
    is_negative = ops("lt.Tensor", index, ops.constant(0, INT64))
    from_the_end = ops("add.Tensor", index, ops.constant(size, INT64), 1)
    return ops("where.self", is_negative, from_the_end, index)


@converts("Gather")
def gather(ops: OnnxOps, x: Tensor, index: Tensor, /, *, axis: int = 0) -> Tensor:
    axis = ops.axis(x, axis)
    shape = [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]]
    if isinstance(index, Known) and index.array.size == 1:
        return ops("view", ops("select.int", x, axis, *ops.ints(index)), shape)
    flat = ops("view", _wrapped(ops, index, x.shape[axis]), [product(index.shape)])
    return ops("view", ops("index_select", x, axis, flat), shape)


@converts("GatherElements")
def gather_elements(ops: OnnxOps, x: Tensor, index: Tensor, /, *, axis: int = 0) -> Tensor:
    return ops("gather", x, axis, _wrapped(ops, index, x.shape[ops.axis(x, axis)]), False)


def _columns(ops: OnnxOps, indices: Tensor) -> list[Tensor]:
    indices.require_dtype(INT32, INT64, name="indices")
    count = constant(indices.shape[ops.axis(indices, -1)])
    return [ops("select.int", indices, -1, n) for n in range(count)]


def _counting(ops: OnnxOps, size: Dim, axis: int, rank: int) -> Tensor:
    return ops("view", ops.arange(0, size), list(replaced([1] * rank, axis, size)))


@converts("GatherND")
def gather_nd(ops: OnnxOps, x: Tensor, indices: Tensor, /, *, batch_dims: int = 0) -> Tensor:
    require(0 <= batch_dims < min(x.rank, indices.rank), f"batch_dims cannot be {batch_dims}")
    batch = [_counting(ops, x.shape[n], n, indices.rank - 1) for n in range(batch_dims)]
    return ops("index.Tensor", x, batch + _columns(ops, indices))


@converts("ScatterElements", "Scatter")
def scatter_elements(
    ops: OnnxOps,
    x: Tensor,
    index: Tensor,
    updates: Tensor,
    /,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Tensor:
    index = _wrapped(ops, index, x.shape[ops.axis(x, axis)])
    if reduction == "none":
        return ops("scatter.src", x, axis, index, updates)
    return ops("scatter_reduce.two", x, axis, index, updates, _REDUCTIONS[reduction], True)


@converts("ScatterND")
def scatter_nd(
    ops: OnnxOps, x: Tensor, indices: Tensor, updates: Tensor, /, *, reduction: Reduction = "none"
) -> Tensor:
    columns = _columns(ops, indices)
    if reduction in ("none", "add"):
        return ops("index_put", x, columns, updates, reduction == "add")
    numbered = ops("view", ops.arange(0, product(x.shape)), list(x.shape))
    positions = ops("index.Tensor", numbered, columns)
    flat = (ops("view", t, [product(t.shape)]) for t in (x, positions, updates))
    return ops("view", scatter_elements(ops, *flat, reduction=reduction), list(x.shape))


@converts("OneHot")
def one_hot(
    ops: OnnxOps, index: Tensor, depth: Tensor, values: Tensor, /, *, axis: int = -1
) -> Tensor:
    count, axis = ops.number(ops.cast(depth, INT64)), axis_of(axis, index.rank + 1, "axis")
    index = ops("unsqueeze", _wrapped(ops, ops.cast(index, INT64), count), axis)
    is_hot = ops("eq.Tensor", index, _counting(ops, count, axis, index.rank))
    return ops("where.self", is_hot, *(ops("select.int", values, 0, n) for n in (1, 0)))


@converts("NonZero")
def nonzero(ops: OnnxOps, x: Tensor, /) -> Tensor:
    return ops("t", ops("nonzero", x))


@converts("TopK")
def top_k(
    ops: OnnxOps,
    x: Tensor,
    /,
    k: Tensor | int,
    *,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Tensor, Tensor]:
    """Any order will do if `sorted` is 0. Of equal elements the first is taken."""
    values, indices = ops.apply("topk", x, ops.number(k), axis, bool(largest), True)
    return values, indices
