"""Normalisation layers. Statistics are taken in float32 at least, which is `stash_type` 1."""

from typing import Literal

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Computed, Ints, OnnxOps, Tensor, axes_of
from torchloom.passes.onnx.views import padded
from torchloom.shape_lib.dtypes import FLOAT32
from torchloom.shape_lib.meta import require
from torchloom.shape_lib.rules.norms import channels_of
from torchloom.shape_lib.symbolic import Dim, product, surely

Stash = Literal[1]


@converts("BatchNormalization")
def batch_norm(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Tensor:
    require(len(ops.wanted) == 1, "the outputs of training mode are not supported")
    parameters = [ops.cast(p, x.dtype.widened) for p in (scale, bias, mean, variance)]
    return ops("batch_norm", x, *parameters, False, 1 - momentum, epsilon, False)


def _before_grouping(x: Tensor) -> Tensor:
    """Undoes the view by which exporters write a group norm as an instance norm.

    The view would hide the input's layout.
    """
    if not isinstance(x, Computed) or x.target != "view":
        return x
    source: Tensor = x.arguments[0]
    keeps_batch = source.rank > 2 and source.shape[0] == x.shape[0]
    is_grouped = keeps_batch and surely(x.shape[1] > 0) and source.shape[1] % x.shape[1] == 0
    return source if is_grouped else x


def _for_each_channel(ops: OnnxOps, parameter: Tensor, x: Tensor, groups: Dim) -> Tensor:
    return ops("repeat_interleave.self_int", parameter, channels_of(x) // groups, 0, None)


@converts("InstanceNormalization")
def instance_norm(
    ops: OnnxOps, x: Tensor, scale: Tensor, bias: Tensor, /, *, epsilon: float = 1e-5
) -> Tensor:
    groups, source = channels_of(x), _before_grouping(x)
    if source is not x:
        scale, bias = (_for_each_channel(ops, p, source, groups) for p in (scale, bias))
    normalised = ops("group_norm", source, groups, scale, bias, epsilon, False)
    return ops("view", normalised, list(x.shape))


@converts("GroupNormalization")
def group_norm(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    /,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> Tensor:
    require(num_groups > 0, f"num_groups must be positive, but is {num_groups}")
    if ops.opset < 21 and scale.shape == (num_groups,):  # One value per group.
        scale, bias = (_for_each_channel(ops, p, x, num_groups) for p in (scale, bias))
    return ops("group_norm", x, num_groups, scale, bias, epsilon, False)


def _affine(ops: OnnxOps, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    x = ops("mul.Tensor", ops.cast(x, scale.dtype), scale)
    return ops("add.Tensor", x, bias, 1) if bias else x


@converts("LayerNormalization")
def layer_norm(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> tuple[Tensor, ...]:
    shape = x.shape[ops.axis(x, axis) :]
    is_plain = all(p.shape == shape for p in (scale, bias) if p)  # Otherwise they broadcast.
    parameters = (scale, bias) if is_plain else (None, None)
    y, *statistics = ops.apply("native_layer_norm", x, list(shape), *parameters, epsilon)
    y = y if is_plain else _affine(ops, y, scale, bias)
    return y, *(ops.cast(statistic, FLOAT32) for statistic in statistics)


@converts("RMSNormalization")
def rms_norm(
    ops: OnnxOps,
    x: Tensor,
    scale: Tensor,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> Tensor:
    shape = list(x.shape[ops.axis(x, axis) :])
    return _affine(ops, ops("rms_norm", x, shape, None, epsilon), scale, None)


@converts("LpNormalization")
def lp_norm(ops: OnnxOps, x: Tensor, /, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = ops("linalg_vector_norm", x, p, [axis], True, None)
    return ops("where.ScalarSelf", ops("eq.Scalar", norm, 0), 0, ops("div.Tensor", x, norm))


@converts("MeanVarianceNormalization")
def mean_variance_norm(
    ops: OnnxOps, x: Tensor, /, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    deviation, mean = ops.apply("std_mean.correction", x, axes_of(axes, x.rank), 0, True)
    return ops(
        "div.Tensor", ops("sub.Tensor", x, mean, 1), ops("add.Scalar", deviation, epsilon, 1)
    )


@converts("LRN")
def local_response_norm(
    ops: OnnxOps,
    x: Tensor,
    /,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Tensor:
    wide = ops.widened(x)
    rows = ops("view", ops("square", wide), [x.shape[0], channels_of(x), product(x.shape[2:])])
    rows = padded(ops, rows, [((size - 1) // 2, size // 2), (0, 0)])
    means = ops("avg_pool2d", rows, [size, 1], [1, 1], [0, 0], False, True, None)
    base = ops("add.Scalar", ops("mul.Scalar", ops("view", means, list(x.shape)), alpha), bias, 1)
    return ops.cast(ops("div.Tensor", wide, ops("pow.Tensor_Scalar", base, beta)), x.dtype)
