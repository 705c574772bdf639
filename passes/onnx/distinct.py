"""Operators whose results have as many elements as the data decides."""

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Flag, OnnxOps, Tensor
from torchloom.shape_lib.dtypes import BOOL, INT64
from torchloom.shape_lib.symbolic import product


def _along(ops: OnnxOps, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Without an axis, the tensor is flattened."""
    return (ops("view", x, [product(x.shape)]), 0) if axis is None else (x, ops.axis(x, axis))


@converts("Compress")
def compress(ops: OnnxOps, x: Tensor, condition: Tensor, /, *, axis: int | None = None) -> Tensor:
    """What the condition has beyond the end of the axis is ignored, as in ONNX Runtime."""
    condition.require_dtype(BOOL, name="condition")
    condition.with_rank(1, name="condition")
    x, axis = _along(ops, x, axis)
    [kept] = ops.apply("nonzero_numpy", ops("slice.Tensor", condition, 0, 0, x.shape[axis], 1))
    return ops("index_select", x, axis, kept)


@converts("Unique")
def unique(
    ops: OnnxOps, x: Tensor, /, *, axis: int | None = None, sorted: Flag = 1
) -> tuple[Tensor, ...]:
    """The distinct values, where each is first, the number of each input's, and their counts."""
    x, axis = _along(ops, x, axis)
    target, options = ("_unique2", []) if x.rank == 1 else ("unique_dim", [axis])
    values, inverse, counts = ops.apply(target, x, *options, True, True, True)
    nothing, positions = ops.full(counts.shape, 0, INT64), ops.arange(0, x.shape[axis])
    firsts = ops("scatter_reduce.two", nothing, 0, inverse, positions, "amin", False)
    if sorted:
        return values, firsts, inverse, counts
    firsts, order = ops.apply("sort", firsts, 0, False)
    numbers = ops("scatter.src", nothing, 0, order, ops.arange(0, order.shape[0]))
    return (
        ops("index_select", values, axis, order),
        firsts,
        ops("index_select", numbers, 0, inverse),
        ops("index_select", counts, 0, order),
    )
