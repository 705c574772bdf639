"""Reductions, running totals and softmax."""

from collections.abc import Callable

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Ints, OnnxOps, Tensor, axes_of
from torchloom.passes.onnx.views import flatten, padded
from torchloom.shape_lib.dtypes import FLOAT64, INT64
from torchloom.shape_lib.symbolic import constant, maximum, product, surely

Reducer = Callable[[OnnxOps, Tensor, list[int]], Tensor]
"""Reduces some axes to size 1. With no axes, it applies only its elementwise part, such as abs."""


def _sum(ops: OnnxOps, x: Tensor, axes: list[int]) -> Tensor:
    return ops("sum.dim_IntList", x, axes, True, x.dtype) if axes else x


def _mean(ops: OnnxOps, x: Tensor, axes: list[int]) -> Tensor:
    """The mean of an empty axis is 0, as in ONNX Runtime."""
    if not axes:
        return x
    count = product(x.shape[axis] for axis in axes)
    if not x.dtype.is_float:
        total = _sum(ops, ops.cast(x, INT64), axes)
        return ops("div.Scalar_mode", total, maximum(count, 1), "trunc")
    mean = ops("mean.dim", x, axes, True, None)
    if surely(count > 0):
        return mean
    return ops("where.ScalarOther", ops("gt.Scalar", ops.constant(count, INT64), 0), mean, 0)


def _product(ops: OnnxOps, x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = ops("prod.dim_int", x, axis, True, x.dtype)
    return x


def _extreme(target: str) -> Reducer:
    def reduce(ops: OnnxOps, x: Tensor, axes: list[int]) -> Tensor:
        for_aten = surely(*(x.shape[axis] > 0 for axis in axes))
        return ops(target if for_aten else f"torchloom.{target}", x, axes, True) if axes else x

    return reduce


def _sum_of_squares(ops: OnnxOps, x: Tensor, axes: list[int]) -> Tensor:
    return _sum(ops, ops("square", ops.widened(x)), axes)


def _in_floats(reducer: Reducer) -> Reducer:
    """Integers go through float64, where aten would let them overflow and then round to float32."""
    return lambda ops, x, axes: reducer(ops, x if x.dtype.is_float else ops.cast(x, FLOAT64), axes)


_REDUCERS: dict[str, Reducer] = {
    "Sum": _sum,
    "Mean": _mean,
    "Prod": _product,
    "Max": _extreme("amax"),
    "Min": _extreme("amin"),
    "SumSquare": _sum_of_squares,
    "L1": lambda ops, x, axes: _sum(ops, ops("abs", x), axes),
    "L2": _in_floats(lambda ops, x, axes: ops("sqrt", _sum_of_squares(ops, x, axes))),
    "LogSum": _in_floats(lambda ops, x, axes: ops("log", _sum(ops, ops.widened(x), axes))),
    "LogSumExp": _in_floats(lambda ops, x, axes: ops("logsumexp", x, axes, True) if axes else x),
}


def _reduction(reducer: Reducer) -> Callable[..., Tensor]:
    def convert(
        ops: OnnxOps,
        x: Tensor,
        /,
        axes: Tensor | Ints = (),
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        named = axes_of(ops.ints(axes) or range(0 if noop_with_empty_axes else x.rank), x.rank)
        reduced = ops.cast(reducer(ops, x, named), x.dtype)
        return reduced if keepdims or not named else ops("squeeze.dims", reduced, named)

    return convert


def _position_of(target: str) -> Callable[..., Tensor]:
    def convert(
        ops: OnnxOps, x: Tensor, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if not select_last_index:
            return ops(target, x, axis, bool(keepdims))
        from_the_end = ops(target, ops("flip", x, [axis]), axis, bool(keepdims))
        return ops("rsub.Scalar", from_the_end, x.shape[ops.axis(x, axis)] - 1, 1)

    return convert


def _running(target: str, neutral: int) -> Callable[..., Tensor]:
    def convert(
        ops: OnnxOps, x: Tensor, axis: Tensor, /, *, exclusive: int = 0, reverse: int = 0
    ) -> Tensor:
        along = ops.axis(x, constant(ops.number(axis)))
        x = ops("flip", x, [along]) if reverse else x
        if exclusive:
            shifted = padded(ops, x, [(1, 0), *[(0, 0)] * (x.rank - along - 1)], neutral)
            x = ops("narrow", shifted, along, 0, x.shape[along])
        totals = ops(target, x, along, x.dtype)
        return ops("flip", totals, [along]) if reverse else totals

    return convert


def softmax(ops: OnnxOps, target: str, x: Tensor, axis: int, opset: int) -> Tensor:
    axis = ops.axis(x, axis)
    if opset >= 13 or axis == x.rank - 1:
        return ops(target, x, axis, None)
    # Older opsets take all the axes from `axis` on as one.
    return ops("view", ops(target, flatten(ops, x, axis=axis), 1, None), list(x.shape))


def _softmax(target: str) -> Callable[..., Tensor]:
    def convert(ops: OnnxOps, x: Tensor, /, *, axis: int | None = None) -> Tensor:
        default = 1 if ops.opset < 13 else -1
        return softmax(ops, target, x, default if axis is None else axis, ops.opset)

    return convert


converts.update({f"Reduce{name}": _reduction(reducer) for name, reducer in _REDUCERS.items()})
converts.update(
    ArgMax=_position_of("argmax"),
    ArgMin=_position_of("argmin"),
    CumSum=_running("cumsum", 0),
    CumProd=_running("cumprod", 1),
    Softmax=_softmax("softmax.int"),
    LogSoftmax=_softmax("log_softmax.int"),
)
