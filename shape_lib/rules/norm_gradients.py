"""The backward ops of normalisation layers. Results: the gradients of input, weight and bias."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torchloom.shape_lib.dtypes import FLOATS
from torchloom.shape_lib.meta import TensorMeta, require, require_entries, require_shape, rule
from torchloom.shape_lib.operands import require_same_dtype
from torchloom.shape_lib.rules.norms import (
    Parameter,
    channels_of,
    check_parameters,
    group_norm,
    layer_norm,
)
from torchloom.shape_lib.symbolic import Dim, Float, equal, product

Gradients: TypeAlias = tuple[TensorMeta | None, ...]


def _gradients(
    gradient: TensorMeta, x: TensorMeta, parameter: TensorMeta, wanted: Sequence[bool]
) -> Gradients:
    require_shape(gradient.dims, x.dims, "grad_out")
    require_same_dtype(x, gradient, "grad_out")
    require_entries(wanted, 3, "output_mask")
    results = TensorMeta(x.shape, x.dtype), parameter, parameter
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted))


def _check_statistics(like: TensorMeta, mean: TensorMeta, reciprocal: TensorMeta) -> None:
    for name, x in {"mean": mean, "rstd": reciprocal}.items():
        x.require_dtype(*FLOATS, name=name)
        fits = equal(product(x.dims), product(like.dims))
        require(fits, f"{name} must have shape {list(like.dims)}, but has {list(x.dims)}")


@rule("native_batch_norm_backward", gives_statistics=True)
def batch_norm_backward(
    gradient: TensorMeta,
    x: TensorMeta,
    weight: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    save_mean: Parameter,
    save_invstd: Parameter,
    training: bool,
    eps: Float,
    wanted: Sequence[bool],
) -> Gradients:
    saved = {"save_mean": save_mean, "save_invstd": save_invstd}
    used = saved if training else {"running_mean": running_mean, "running_var": running_var}
    require(None not in used.values(), f"it needs {' and '.join(used)}")
    dtype = check_parameters(x, [channels := channels_of(x)], weight=weight, **used)
    return _gradients(gradient, x, TensorMeta((channels,), dtype), wanted)


@rule("native_group_norm_backward", gives_statistics=True)
def group_norm_backward(
    gradient: TensorMeta,
    x: TensorMeta,
    mean: TensorMeta,
    reciprocal: TensorMeta,
    weight: Parameter,
    *sizes: Any,
) -> Gradients:
    *_, groups, wanted = sizes
    _check_statistics(group_norm(x, weight, None, groups, None)[1], mean, reciprocal)
    return _gradients(gradient, x, TensorMeta(x.dims[1:2], (weight or mean).dtype), wanted)


@rule("native_layer_norm_backward", gives_statistics=True)
def layer_norm_backward(
    gradient: TensorMeta,
    x: TensorMeta,
    shape: Sequence[Dim],
    mean: TensorMeta,
    reciprocal: TensorMeta,
    weight: Parameter,
    bias: Parameter,
    wanted: Sequence[bool],
) -> Gradients:
    _check_statistics(layer_norm(x, shape, weight, bias, None)[1], mean, reciprocal)
    parameter = TensorMeta(x.dims[-len(shape) :], (weight or bias or x).dtype)
    return _gradients(gradient, x, parameter, wanted)
