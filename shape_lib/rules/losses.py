"""Losses, and their backward ops."""

from enum import IntEnum
from functools import partial

from torchloom.shape_lib.dtypes import FLOATS, INT64, UINT8
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import TensorMeta, require, require_shape, rule
from torchloom.shape_lib.operands import require_same_dtype
from torchloom.shape_lib.symbolic import Dim, constant, equal, product


class Reduce(IntEnum):
    """The values of a loss's `reduction`."""

    NONE = 0
    MEAN = 1
    SUM = 2


def reduce_of(reduction: Dim) -> Reduce:
    is_known = constant(reduction) in list(Reduce)
    require(is_known, f"reduction must be 0 (none), 1 (mean) or 2 (sum), but is {reduction}")
    return Reduce(constant(reduction))


def class_axis(x: TensorMeta) -> int:
    return min(x.rank - 1, 1)


def samples_of(x: TensorMeta) -> Shape:
    """The shape of scores, without their classes."""
    return (*x.dims[: class_axis(x)], *x.dims[2:])


def _likelihood(
    ranks: tuple[int, ...],
    x: TensorMeta,
    target: TensorMeta,
    weight: TensorMeta | None,
    reduction: Dim,
    ignore_index: Dim,
) -> tuple[TensorMeta, TensorMeta]:
    """The loss, and the sum of the targets' weights."""
    classes = x.with_rank(*ranks)[class_axis(x)]
    x.require_dtype(*FLOATS)
    target.require_dtype(INT64, UINT8, name="target")
    require_shape(target.dims, samples_of(x) or (1,) * min(target.rank, 1), "target")
    if weight is not None:
        require_same_dtype(x, weight, "weight")
        require_shape(weight.dims, [classes], "weight")
    shape = samples_of(x) if reduce_of(reduction) is Reduce.NONE else ()
    return TensorMeta(shape, x.dtype), TensorMeta((), x.dtype)


def _likelihood_backward(
    ranks: tuple[int, ...],
    gradient: TensorMeta,
    x: TensorMeta,
    target: TensorMeta,
    weight: TensorMeta | None,
    reduction: Dim,
    ignore_index: Dim,
    total_weight: TensorMeta,
) -> TensorMeta:
    loss = _likelihood(ranks, x, target, weight, reduction, ignore_index)[0]
    require_shape(gradient.dims, loss.dims or (1,) * min(gradient.rank, 1), "grad_output")
    require_same_dtype(x, gradient, "grad_output")
    require(equal(product(total_weight.dims), 1), "total_weight must have one element")
    return TensorMeta(x.shape, x.dtype)


for _name, _ranks in {"nll_loss": (1, 2), "nll_loss2d": (4,)}.items():
    rule(f"{_name}_forward")(partial(_likelihood, _ranks))
    rule(f"{_name}_backward")(partial(_likelihood_backward, _ranks))
