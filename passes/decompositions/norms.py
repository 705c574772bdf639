"""The variants of each normalisation layer, in terms of its `native_` op."""

from typing import Any

from torchloom.dialects.shorthands import Ops, converted
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.operands import known_dtype
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.rules.norms import (
    Parameter,
    channels_of,
    check_parameters,
    require_no_update,
)
from torchloom.shape_lib.symbolic import Dim, Float, product, real


@decomposes("batch_norm")
def batch_norm(ops: Ops, *arguments: Any) -> Any:
    *native, _cudnn_enabled = arguments
    return ops("native_batch_norm", *native)[0]


@decomposes("_native_batch_norm_legit", gives_statistics=True)
def batch_norm_with_state(ops: Ops, *arguments: Any) -> Any:
    return ops("native_batch_norm", *arguments)


@decomposes("_native_batch_norm_legit_functional", gives_statistics=True)
def batch_norm_returning_state(ops: Ops, x: TensorMeta, *arguments: Any) -> Any:
    """In training mode it is a batch norm in eval mode, by the statistics of the batch."""
    weight, bias, old_mean, old_variance, training, momentum, eps = arguments
    if not training:
        return *ops("native_batch_norm", x, *arguments), old_mean, old_variance
    check_parameters(x, [channels_of(x)], running_mean=old_mean, running_var=old_variance)
    count, wide = product((x.dims[0], *x.dims[2:])), known_dtype(x).widened
    require(count > 0, f"input must not be empty in training mode, but has shape {list(x.dims)}")
    axes = [0, *range(2, x.rank)]
    variance, mean = ops("var_mean.correction", converted(ops, x, wide), axes, 0, False)
    output = ops("native_batch_norm", x, weight, bias, mean, variance, False, momentum, eps)[0]
    reciprocal = ops("rsqrt", ops("add.Scalar", variance, eps, 1))
    unbiased = ops("div.Scalar", ops("mul.Scalar", variance, count), count - 1)

    def updated(old: TensorMeta, new: TensorMeta) -> Any:
        kept = ops("mul.Scalar", converted(ops, old, wide), real("sub", 1, momentum))
        return ops("add.Tensor", kept, new, momentum)

    statistics = mean, reciprocal, updated(old_mean, mean), updated(old_variance, unbiased)
    return output, *(converted(ops, statistic, old_mean.dtype) for statistic in statistics)


@decomposes("_native_batch_norm_legit_no_training", gives_statistics=True, is_cheap_to_repeat=True)
def batch_norm_in_eval_mode(ops: Ops, *arguments: Any) -> Any:
    *tensors, momentum, eps = arguments
    return ops("native_batch_norm", *tensors, False, momentum, eps)


@decomposes("_native_batch_norm_legit.no_stats", gives_statistics=True)
def batch_norm_without_state(
    ops: Ops, x: TensorMeta, weight: Parameter, bias: Parameter, *options: Any
) -> Any:
    return ops("native_batch_norm", x, weight, bias, None, None, *options)


@decomposes("layer_norm")
def layer_norm(ops: Ops, *arguments: Any) -> Any:
    *native, _cudnn_enable = arguments
    return ops("native_layer_norm", *native)[0]


@decomposes("group_norm", layout=Layout.LIKE_INPUT)
def group_norm(
    ops: Ops,
    x: TensorMeta,
    groups: Dim,
    weight: Parameter,
    bias: Parameter,
    eps: Float,
    cudnn: bool,
) -> Any:
    channels, area = channels_of(x), product(x.dims[2:])
    return ops("native_group_norm", x, weight, bias, x.dims[0], channels, area, groups, eps)[0]


@decomposes("instance_norm")
def instance_norm(ops: Ops, x: TensorMeta, *arguments: Any) -> Any:
    weight, bias, mean, _variance, uses_input_statistics, _momentum, eps, cudnn = arguments
    require_no_update(uses_input_statistics, mean)
    if uses_input_statistics:
        return group_norm(ops, x, channels_of(x), weight, bias, eps, cudnn)
    return batch_norm(ops, x, *arguments)
