"""Losses, and their backward ops."""

from enum import IntEnum
from functools import partial
from typing import Any

from torchloom.shape_lib.dtypes import FLOATS, INT64, UINT8
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import TensorMeta, require, require_shape, rule
from torchloom.shape_lib.operands import broadcast, require_same_dtype
from torchloom.shape_lib.rules.elementwise import of_floats, promoted
from torchloom.shape_lib.symbolic import Dim, Float, constant, equal, product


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
    rule(f"{_name}_backward", reads_sizes_of=(1,))(partial(_likelihood_backward, _ranks))


# Losses of each element


def _reduced(losses: TensorMeta, reduction: Dim) -> TensorMeta:
    losses.require_dtype(*FLOATS)
    return TensorMeta(losses.shape if reduce_of(reduction) is Reduce.NONE else (), losses.dtype)


@rule("mse_loss")
def squared_error(x: TensorMeta, target: TensorMeta, reduction: Dim) -> TensorMeta:
    return _reduced(promoted(x, target), reduction)


@rule("smooth_l1_loss")
def smooth_error(x: TensorMeta, target: TensorMeta, reduction: Dim, beta: Float) -> TensorMeta:
    require(not isinstance(beta, float) or beta >= 0, f"beta must not be negative, but is {beta}")
    return squared_error(x, target, reduction)


@rule("soft_margin_loss")
def soft_margin(x: TensorMeta, target: TensorMeta, reduction: Dim) -> TensorMeta:
    return _reduced(TensorMeta(broadcast(x, target), x.dtype), reduction)


@rule("huber_loss")
def huber(x: TensorMeta, target: TensorMeta, reduction: Dim, delta: Float) -> TensorMeta:
    require(not isinstance(delta, float) or delta > 0, f"delta must be positive, but is {delta}")
    return soft_margin(x, target, reduction)


def _check_weights(x: TensorMeta, target: TensorMeta, *weights: TensorMeta | None) -> None:
    require_shape(target.dims, x.dims, "target")
    require_shape(broadcast(x, *weights) or (), x.dims, "the weighted loss")


@rule("binary_cross_entropy")
def binary_entropy(
    x: TensorMeta, target: TensorMeta, weight: TensorMeta | None, reduction: Dim
) -> TensorMeta:
    _check_weights(x, target, weight)
    require_same_dtype(x, target, "target")
    return _reduced(x, reduction)


@rule("binary_cross_entropy_with_logits")
def binary_entropy_of_logits(x: TensorMeta, target: TensorMeta, *options: Any) -> TensorMeta:
    *weights, reduction = options
    x.require_dtype(*FLOATS)
    _check_weights(x, target, *weights)
    return _reduced(target, reduction)


@rule("mse_loss_backward", "smooth_l1_loss_backward")
@rule("huber_loss_backward", "soft_margin_loss_backward")
def of_each_element(
    gradient: TensorMeta, x: TensorMeta, target: TensorMeta, reduction: Dim, *options: Float
) -> TensorMeta:
    reduce_of(reduction)
    return of_floats(promoted(gradient, x, target))


@rule("binary_cross_entropy_backward")
def binary_entropy_backward(
    gradient: TensorMeta, x: TensorMeta, target: TensorMeta, weight: TensorMeta | None, how: Dim
) -> TensorMeta:
    binary_entropy(x, target, weight, how)
    return of_each_element(gradient, x, target, how)
