"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.reductions import Reduction, Term, deviation, finished, square
from torchloom.lowering.linalg.views import reshape, shaped
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Float

Parameter: TypeAlias = Tensor | None
Results: TypeAlias = Sequence[Any]


def reciprocal_deviation(variance: Tensor, eps: Float) -> Tensor:
    wide = variance.dtype.widened
    return variance.map(lambda value: (value.to(wide) + eps).math("rsqrt"), wide)


def affine(x: Value, weight: Parameter, bias: Parameter, index: Shape) -> Value:
    scale, shift = (p.broadcast_at(index).to(x.dtype) if p else None for p in (weight, bias))
    if scale is None:
        return x if shift is None else x + shift
    return x * scale if shift is None else x.builder.multiply_add(x, scale, shift)


def _by_channel(
    x: Tensor,
    leading: Shape,
    mean: Term,
    reciprocal: Term,
    weight: Parameter,
    bias: Parameter,
) -> Tensor:
    """`x * scale + shift`, from the mean and the reciprocal deviation of each channel.

    The scale and the shift are tensors of shape `leading`, [C] or [N, C], that can be folded.
    """
    b, like = x.builder, Ranked(leading, x.dtype.widened)
    scale = b.tabulate(like, lambda *i: affine(reciprocal(i).to(like.dtype), weight, None, i))
    shift = b.tabulate(like, lambda *i: affine(-mean(i).to(like.dtype), scale, bias, i))

    def element(*index: Dim) -> Value:
        return affine(x[index].to(like.dtype), scale, shift, index[:2])

    return b.tabulate(x, element)


def _with_statistics(results: Results, output: Tensor, *statistics: Tensor) -> list[Tensor | None]:
    return [output, *(like and finished(like, x) for like, x in zip(results[1:], statistics))]


@lowers("native_batch_norm")
def batch_norm(
    b: TensorBuilder,
    results: Results,
    x: Tensor,
    weight: Parameter,
    bias: Parameter,
    mean: Parameter,
    variance: Parameter,
    training: bool,
    momentum: Float,
    eps: Float,
) -> list[Tensor | None]:
    channels = Ranked(x.shape[1:2], x.dtype.widened)
    if mean is None or variance is None:
        moments = Reduction(x, [0, *range(2, x.rank)]).moments(x)
        mean, variance = (reshape(b, channels, moment) for moment in moments)
    reciprocal = reciprocal_deviation(variance, eps)
    output = _by_channel(x, channels.shape, mean.__getitem__, reciprocal.__getitem__, weight, bias)
    if training:
        return _with_statistics(results, output, mean, reciprocal)
    return [output, *(like and b.empty(like) for like in results[1:])]


@lowers("native_group_norm")
def group_norm(
    b: TensorBuilder, results: Results, x: Tensor, weight: Parameter, bias: Parameter, *sizes: Any
) -> list[Tensor | None]:
    """Takes each channel's moments first: that suits any layout, and keeps the sums short."""
    *_, groups, eps = sizes
    width = x.shape[1] // groups
    planes = x if x.rank > 2 else shaped(x, (*x.shape, 1))
    grouped = Ranked((x.shape[0], groups, width), x.dtype.widened)
    moments = Reduction(planes, range(2, planes.rank)).moments(planes)
    means, variances = (reshape(b, grouped, moment) for moment in moments)
    group = Reduction(means, 2)
    mean = group.mean(x.dtype, means.__getitem__)
    variance = group.mean(x.dtype, lambda i: variances[i] + square(deviation(means, mean, i)))
    reciprocal = reciprocal_deviation(variance, eps)

    def of_channel(statistic: Tensor) -> Term:
        return lambda index: statistic[index[0], index[1] // width, 0]

    output = _by_channel(x, x.shape[:2], of_channel(mean), of_channel(reciprocal), weight, bias)
    return _with_statistics(results, output, mean, reciprocal)


@lowers("native_layer_norm")
def layer_norm(
    b: TensorBuilder,
    results: Results,
    x: Tensor,
    shape: Shape,
    weight: Parameter,
    bias: Parameter,
    eps: Float,
) -> list[Tensor | None]:
    mean, variance = Reduction(x, range(-len(shape), 0)).moments(x)
    reciprocal = reciprocal_deviation(variance, eps)
    output = b.tabulate(
        x, lambda *i: affine(deviation(x, mean, i) * reciprocal.broadcast_at(i), weight, bias, i)
    )
    return _with_statistics(results, output, mean, reciprocal)


@lowers("rms_norm")
def rms_norm(
    b: TensorBuilder, result: Ranked, x: Tensor, shape: Shape, weight: Parameter, eps: Float | None
) -> Tensor:
    power = Reduction(x, range(-len(shape), 0)).mean(x.dtype, lambda index: square(x[index]))
    eps = float(np.finfo(power.dtype.numpy).eps) if eps is None else eps
    reciprocal = reciprocal_deviation(power, eps)
    return b.tabulate(
        x, lambda *i: affine(x[i].to(power.dtype) * reciprocal.broadcast_at(i), weight, None, i)
    )
