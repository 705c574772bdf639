"""The variants of each normalisation layer, in terms of its `native_` op."""

from typing import Any

from torchloom.dialects.shorthands import Ops
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.rules.norms import Parameter, channels_of, require_no_update
from torchloom.shape_lib.symbolic import Dim, Float, product


@decomposes("batch_norm")
def batch_norm(ops: Ops, *arguments: Any) -> Any:
    *native, _cudnn_enabled = arguments
    return ops("native_batch_norm", *native)[0]


@decomposes("_native_batch_norm_legit", gives_statistics=True)
def batch_norm_with_state(ops: Ops, *arguments: Any) -> Any:
    return ops("native_batch_norm", *arguments)


@decomposes("_native_batch_norm_legit_functional", gives_statistics=True)
def batch_norm_returning_state(ops: Ops, *arguments: Any) -> Any:
    return *ops("native_batch_norm", *arguments), *arguments[3:5]


@decomposes("_native_batch_norm_legit_no_training", gives_statistics=True)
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
