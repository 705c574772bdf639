"""The four ops in which every form of quantized model arrives."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from torchloom.shape_lib.dtypes import FLOATS, INT8, INT16, INT32, UINT8, UINT16
from torchloom.shape_lib.meta import TensorMeta, require, require_shape, rule
from torchloom.shape_lib.operands import require_same_dtype
from torchloom.shape_lib.ops import declare
from torchloom.shape_lib.rules.contraction import convolution, matmul
from torchloom.shape_lib.symbolic import Dim, all_of, constant, equal

BYTES = (UINT8, INT8)
QUANTIZED = (*BYTES, UINT16, INT16, INT32)

# These work as well on the integers of a quantized tensor.
declare(
    *("view", "reshape", "_unsafe_view", "flatten.using_ints", "unflatten.int", "unsqueeze"),
    *("squeeze", "squeeze.dim", "squeeze.dims", "permute", "expand", "slice.Tensor", "select.int"),
    *("roll", "flip", "index_select", "gather", "index.Tensor"),
    picks_elements="by position",
)
declare(
    *(f"max_pool{rank}d{results}" for rank in (1, 2, 3) for results in ("", "_with_indices")),
    *("torchloom.max_pool", "amax"),
    picks_elements="greatest",
)


def require_scales(scales: ArrayLike, name: str) -> None:
    steps = np.asarray(scales).astype(np.float64)
    for step in steps[~(np.isfinite(steps) & (steps > 0))][:1]:
        require(False, f"{name} must be positive and finite, but is {step:g}")


def _require_spreads(parameter: TensorMeta, x: TensorMeta, name: str) -> None:
    """`parameter` must broadcast to the shape of `x`."""
    if parameter.shape is not None and x.shape is not None:
        sizes = zip(parameter.shape[::-1], x.shape[::-1])
        fits = parameter.rank <= x.rank and all_of(*(a == 1 or equal(a, b) for a, b in sizes))
        require(fits, f"{name} of shape {list(parameter.shape)} does not fit {list(x.shape)}")


def _require_parameters(x: TensorMeta, scale: TensorMeta, zero_point: TensorMeta) -> None:
    scale.require_dtype(*FLOATS, name="the scale")
    _require_spreads(scale, x, "a scale")
    _require_spreads(zero_point, x, "a zero point")


@rule("torchloom.quantize", rounds=True)
def quantize(
    x: TensorMeta,
    scale: TensorMeta,
    zero_point: TensorMeta,
    lowest: Dim,
    highest: Dim,
    by_reciprocal: bool,
) -> TensorMeta:
    """`clamp(round(x / scale) + zero_point, lowest, highest)`. Ties go to even, NaN to `lowest`.

    The quotient has the dtype of `x`. With `by_reciprocal` it is `x * (1 / scale)`, as in PyTorch,
    and the reciprocal is taken in the dtype of `scale`.
    """
    x.require_dtype(*FLOATS)
    zero_point.require_dtype(*QUANTIZED, name="the zero point")
    _require_parameters(x, scale, zero_point)
    if dtype := zero_point.dtype:
        fits = dtype.lowest <= constant(lowest) <= constant(highest) <= dtype.highest
        require(fits, f"{lowest} to {highest} is not a range of {dtype}")
    return TensorMeta(x.shape, dtype)


@rule("torchloom.dequantize")
def dequantize(x: TensorMeta, scale: TensorMeta, zero_point: TensorMeta) -> TensorMeta:
    """`(x - zero_point) * scale`."""
    x.require_dtype(*QUANTIZED)
    require_same_dtype(x, zero_point, "the zero point")
    _require_parameters(x, scale, zero_point)
    return TensorMeta(x.shape, scale.dtype)


def _centred(x: TensorMeta, zero_point: TensorMeta, name: str) -> TensorMeta:
    """What a product multiplies: bytes less their zero point."""
    x.require_dtype(*BYTES, name=name)
    require_same_dtype(x, zero_point, f"the zero point of {name}")
    return TensorMeta(x.shape, INT32)


@rule("torchloom.integer_convolution", gpu_lacks=True)
def integer_convolution(
    x: TensorMeta,
    weight: TensorMeta,
    x_zero: TensorMeta,
    weight_zero: TensorMeta,
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    dilation: Sequence[Dim],
    groups: Dim,
) -> TensorMeta:
    """The exact sums of `(x - x_zero) * (weight - weight_zero)`. Padding counts as `x_zero`."""
    operands = _centred(x, x_zero, "the input"), _centred(weight, weight_zero, "the weight")
    result = convolution(*operands, None, stride, padding, dilation, False, [0], groups)
    x_zero.with_rank(0, name="the zero point of the input")
    if weight_zero.rank:
        require_shape(weight_zero.dims, weight.dims[:1], "the zero point of the weight")
    return result


@rule("torchloom.integer_matmul", gpu_lacks=True)
def integer_matmul(
    x: TensorMeta, y: TensorMeta, x_zero: TensorMeta, y_zero: TensorMeta
) -> TensorMeta:
    """`(x - x_zero) @ (y - y_zero)`, exactly. Each sum has one zero point of each operand."""
    result = matmul(_centred(x, x_zero, "the left matrix"), _centred(y, y_zero, "the right matrix"))
    for operand, zero_point, summed in (x, x_zero, -1), (y, y_zero, -min(y.rank, 2)):
        _require_spreads(zero_point, operand, "a zero point")
        is_shared = zero_point.rank < -summed or zero_point.dims[summed] == 1
        require(is_shared, "a zero point must not change along the summed dimension")
    return result
