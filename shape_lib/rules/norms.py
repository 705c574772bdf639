"""Normalisation layers. Results: the output, the mean, and the reciprocal standard deviation."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torchloom.shape_lib.dtypes import FLOATS, DType
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import TensorMeta, require, require_shape, rule
from torchloom.shape_lib.symbolic import Dim, Float, all_of, equal

Parameter: TypeAlias = TensorMeta | None
Normalised: TypeAlias = tuple[TensorMeta, TensorMeta, TensorMeta]


def _results(x: TensorMeta, statistics: Shape, dtype: DType | None) -> Normalised:
    statistic = TensorMeta(statistics, dtype)
    return TensorMeta(x.shape, x.dtype), statistic, statistic


def check_parameters(x: TensorMeta, shape: Sequence[Dim], **parameters: Parameter) -> DType | None:
    """Gives the dtype of statistics, which is that of the parameters if there are any."""
    x.require_dtype(*FLOATS)
    for name, parameter in parameters.items():
        if parameter is not None:
            require_shape(parameter.with_rank(len(shape), name=name), shape, name)
            if x.dtype is not None:
                parameter.require_dtype(*dict.fromkeys([x.dtype, x.dtype.widened]), name=name)
    return next(filter(None, parameters.values()), x).dtype


def channels_of(x: TensorMeta) -> Dim:
    require(x.rank >= 2, f"input must have a batch and channels, but has shape {list(x.dims)}")
    return x.dims[1]


def require_no_update(uses_input_statistics: bool, running_mean: Parameter) -> None:
    require(
        not uses_input_statistics or running_mean is None,
        "in training mode it updates its running statistics, which a program never does: "
        "call .eval() on the model",
    )


@rule("native_batch_norm", gives_statistics=True)
def batch_norm(
    x: TensorMeta,
    weight: Parameter,
    bias: Parameter,
    mean: Parameter,
    variance: Parameter,
    training: bool,
    momentum: Float,
    eps: Float,
) -> Normalised:
    require_no_update(training, mean or variance)
    require(training or bool(mean and variance), "eval mode needs running_mean and running_var")
    channels = channels_of(x)
    dtype = check_parameters(
        x, [channels], weight=weight, bias=bias, running_mean=mean, running_var=variance
    )
    return _results(x, (channels if training else 0,), dtype)


@rule("native_group_norm", gives_statistics=True)
def group_norm(x: TensorMeta, weight: Parameter, bias: Parameter, *sizes: Any) -> Normalised:
    *_repeated_sizes, groups, _eps = sizes
    channels = channels_of(x)
    require(groups > 0, f"num_groups must be positive, but is {groups}")
    require(equal(channels % groups, 0), f"{channels} channels do not make {groups} equal groups")
    dtype = check_parameters(x, [channels], weight=weight, bias=bias)
    return _results(x, (x.dims[0], groups), dtype)


@rule("native_layer_norm", gives_statistics=True)
def layer_norm(
    x: TensorMeta, shape: Sequence[Dim], weight: Parameter, bias: Parameter, eps: Float | None
) -> Normalised:
    misfit = f"normalized_shape {list(shape)} must be the end of the input's, {list(x.dims)}"
    require(0 < len(shape) <= x.rank, misfit)
    require(all_of(*map(equal, x.dims[-len(shape) :], shape)), misfit)
    dtype = check_parameters(x, shape, weight=weight, bias=bias)
    return _results(x, x.dims[: -len(shape)] + (1,) * len(shape), dtype)


@rule("rms_norm")
def rms_norm(
    x: TensorMeta, shape: Sequence[Dim], weight: Parameter, eps: Float | None
) -> TensorMeta:
    # Its weight may have any type.
    return layer_norm(x, shape, weight and TensorMeta(weight.shape, None), None, eps)[0]
