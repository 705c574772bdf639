"""Convolutions and matrix products of bytes, with exact sums in int32."""

from collections.abc import Callable, Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.contraction import convolution, matmul
from torchloom.shape_lib.dtypes import INT32
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim


def _centred(x: Tensor, zero_at: Callable[[Shape], Value]) -> Tensor:
    like = Ranked(x.shape, INT32)
    return x.builder.tabulate(like, lambda *index: x[index].to(INT32) - zero_at(index).to(INT32))


@lowers("torchloom.integer_convolution")
def integer_convolution(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor,
    weight_zero: Tensor,
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    dilation: Sequence[Dim],
    groups: Dim,
) -> Tensor:
    x = _centred(x, x_zero.broadcast_at)
    weight = _centred(weight, lambda index: weight_zero.broadcast_at(index[:1]))
    return convolution(b, result, x, weight, None, stride, padding, dilation, False, [0], groups)


@lowers("torchloom.integer_matmul")
def integer_matmul(
    b: TensorBuilder, result: Ranked, x: Tensor, y: Tensor, x_zero: Tensor, y_zero: Tensor
) -> Tensor:
    return matmul(b, result, _centred(x, x_zero.broadcast_at), _centred(y, y_zero.broadcast_at))
