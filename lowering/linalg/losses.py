"""Losses, and their backward ops."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from torchloom.dialects.schemas import SCHEMAS
from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.activations import log_sigmoid
from torchloom.lowering.linalg.elementwise import Function, pointwise, select
from torchloom.lowering.linalg.indexing import checked_position
from torchloom.lowering.linalg.reductions import SUM, Reduction, Term, finished, square
from torchloom.lowering.linalg.views import shaped
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.operands import broadcast
from torchloom.shape_lib.rules.losses import Reduce, class_axis, reduce_of, samples_of
from torchloom.shape_lib.symbolic import Dim, product

# Eager's limits for a probability of 0 or 1.
_LEAST_LOG, _LEAST_VARIANCE = -100, float(np.float32(1e-12))


class _Targets:
    """The class of each sample of the scores `x`, and its weight."""

    def __init__(self, x: Tensor, target: Tensor, weight: Tensor | None, ignored: Dim) -> None:
        self.b, self.axis, self.dtype = x.builder, class_axis(x), x.dtype.widened
        self.labels, self.classes = shaped(target, samples_of(x)), x.shape[self.axis]
        self.weights, self.ignored = weight, ignored

    def counts(self, index: Shape) -> Value:
        return self.labels[index].to(INT64).ne(self.ignored)

    def label(self, index: Shape) -> Dim:
        """Zero for a sample that is ignored."""
        label = select(self.counts(index), self.labels[index].to(INT64), 0)
        return checked_position(self.b, label, self.classes)

    def weighted(self, index: Shape, x: Value) -> Value:
        x = x.to(self.dtype)
        x = x * self.weights[self.label(index)].to(self.dtype) if self.weights else x
        return select(self.counts(index), x, 0)

    def sum(self, term: Term) -> Tensor:
        total = Reduction(self.labels, None).combined(SUM, self.dtype, term)
        return shaped(total.to(self.dtype), ())


@lowers("nll_loss_forward", "nll_loss2d_forward")
def likelihood(
    b: TensorBuilder,
    results: Any,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: Dim,
    ignore_index: Dim,
) -> list[Tensor]:
    targets, how = _Targets(x, target, weight, ignore_index), reduce_of(reduction)

    def loss(i: Shape) -> Value:
        return targets.weighted(i, -x[*i[: targets.axis], targets.label(i), *i[targets.axis :]])

    if results[0].shape:
        return [b.tabulate(results[0], lambda *i: loss(i)), b.full(Ranked((), x.dtype), 0)]
    total = targets.sum(loss)
    count = targets.sum(lambda i: targets.weighted(i, b.constant(1, targets.dtype)))
    total = total.map(lambda sum_: sum_ / count[()]) if how is Reduce.MEAN else total
    return [total.to(x.dtype), count.to(x.dtype)]


@lowers("nll_loss_backward", "nll_loss2d_backward")
def likelihood_backward(
    b: TensorBuilder,
    result: Ranked,
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: Dim,
    ignore_index: Dim,
    total_weight: Tensor,
) -> Tensor:
    """Each score compares its class with the target. A scatter would not fuse with its readers."""
    targets, how = _Targets(x, target, weight, ignore_index), reduce_of(reduction)
    samples, axis = targets.labels.shape, targets.axis
    gradient = shaped(gradient, samples if how is Reduce.NONE else ()).to(targets.dtype)
    if how is Reduce.MEAN:
        count = shaped(total_weight, ()).to(targets.dtype)
        gradient = gradient.map(lambda value: value / count[()])
    labels = b.tabulate(
        Ranked(samples, integer_type_for(targets.classes)), lambda *i: targets.label(i)
    )
    slopes = b.tabulate(
        Ranked(samples, targets.dtype), lambda *i: targets.weighted(i, -gradient.broadcast_at(i))
    )

    def element(*index: Dim) -> Value:
        sample = (*index[:axis], *index[axis + 1 :])
        return select(labels[sample].eq(index[axis]), slopes[sample], 0)

    return b.tabulate(result, element)


# Losses of each element


def _weighted(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * weight


def _smooth_error(x: Value, target: Value, beta: Value) -> Value:
    error = abs(x - target)
    return select(error < beta, 0.5 * error * error / beta, error - 0.5 * beta)


def _smooth_slope(x: Value, target: Value, beta: Value) -> Value:
    error = x - target
    sign = select(error > 0, x.builder.constant(1, x.dtype), -1)
    return select(abs(error) >= beta, sign, error / beta)


def _huber(x: Value, target: Value, delta: Value) -> Value:
    error = abs(x - target)
    return select(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))


def _margin_slope(x: Value, target: Value) -> Value:
    e = (-target * x).math("exp")
    return -target * e / (1 + e)


def _binary_entropy(x: Value, target: Value, weight: Value | None) -> Value:
    for name, share in ("input", x), ("target", target):
        message = f"binary_cross_entropy: all elements of {name} must be from 0 to 1"
        cast(TensorBuilder, x.builder).check((share >= 0) & (share <= 1), message)
    yes, no = (logarithm.maximum(_LEAST_LOG) for logarithm in (x.math("log"), (-x).math("log1p")))
    return _weighted((target - 1) * no - target * yes, weight)


def _binary_slope(x: Value, target: Value, weight: Value | None) -> Value:
    return _weighted((x - target) / ((1 - x) * x).maximum(_LEAST_VARIANCE), weight)


def _binary_entropy_of_logits(
    x: Value, target: Value, weight: Value | None, of_positives: Value | None
) -> Value:
    share = None if of_positives is None else (of_positives - 1) * target + 1
    return _weighted((1 - target) * x - _weighted(log_sigmoid(x), share), weight)


def _operands(name: str, arguments: Sequence[Any]) -> tuple[list[Any], Reduce]:
    """Takes `reduction` out of an op's arguments."""
    named = {p.name: argument for p, argument in zip(SCHEMAS[name].parameters, arguments)}
    how = reduce_of(named.pop("reduction"))
    return list(named.values()), how


def _loss(name: str, function: Function, b: TensorBuilder, result: Ranked, *given: Any) -> Tensor:
    operands, how = _operands(name, given)
    each = Ranked(broadcast(*operands) or (), result.dtype.widened)
    losses = pointwise(function, b, each, *operands)
    if how is Reduce.NONE:
        return losses.to(result.dtype)
    everything = Reduction(losses, None)
    total = everything.combined(SUM, each.dtype, losses.__getitem__)
    return finished(result, total, lambda x: x / everything.count if how is Reduce.MEAN else x)


def _backward(name: str, slope: Function, b: TensorBuilder, result: Ranked, *given: Any) -> Tensor:
    (gradient, x, *others), how = _operands(name, given)
    gradient = gradient.to(result.dtype.widened)
    if how is Reduce.MEAN:
        gradient = gradient.map(lambda value: value / product(x.shape))
    return pointwise(
        lambda g, *values: g * slope(*values), b, result, gradient, x, *others, dtype=gradient.dtype
    )


_LOSSES: dict[str, Function] = {
    "mse_loss": lambda x, target: square(x - target),
    "smooth_l1_loss": _smooth_error,
    "huber_loss": _huber,
    "soft_margin_loss": lambda x, target: (-target * x).math("exp").math("log1p"),
    "binary_cross_entropy": _binary_entropy,
    "binary_cross_entropy_with_logits": _binary_entropy_of_logits,
}
_SLOPES: dict[str, Function] = {
    "mse_loss_backward": lambda x, target: 2 * (x - target),
    "smooth_l1_loss_backward": _smooth_slope,
    "huber_loss_backward": lambda x, target, delta: (x - target).clamp(-delta, delta),
    "soft_margin_loss_backward": _margin_slope,
    "binary_cross_entropy_backward": _binary_slope,
}
lowers.each({name: partial(_loss, name, function) for name, function in _LOSSES.items()})
lowers.each({name: partial(_backward, name, function) for name, function in _SLOPES.items()})
