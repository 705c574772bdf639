"""Between tensors and numbers, in terms of `item` and `full`."""

from collections.abc import Sequence
from typing import Any

from torchloom.dialects.shorthands import Ops, filled
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib import numbers
from torchloom.shape_lib.dtypes import FLOAT64, INT64
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.operands import Scalar, known_dtype, result_dtype, scalar_dtype
from torchloom.shape_lib.symbolic import Dim


@decomposes("ScalarImplicit", "_local_scalar_dense")
def as_number(ops: Ops, x: TensorMeta) -> Any:
    known_dtype(x)
    return ops("item", x)


@decomposes("Int.Tensor", "IntImplicit")
def as_integer(ops: Ops, x: TensorMeta) -> Any:
    return numbers.to_int(as_number(ops, x))


@decomposes("Float.Tensor", "FloatImplicit")
def as_float(ops: Ops, x: TensorMeta) -> Any:
    return numbers.to_float(as_number(ops, x))


@decomposes("Bool.Tensor")
def as_truth(ops: Ops, x: TensorMeta) -> Any:
    return numbers.truth(as_number(ops, x))


@decomposes("prim.NumToTensor.Scalar")
def number_as_tensor(ops: Ops, x: Scalar) -> Any:
    return filled(ops, [], x, FLOAT64 if numbers.is_float(x) else scalar_dtype(x))


@decomposes("tensor.int", "tensor.float", "tensor.bool", "tensor")
def tensor(ops: Ops, data: Any, dtype: Any, device: str | None, requires_grad: bool) -> Any:
    if not isinstance(data, list):
        require(isinstance(data, Scalar), "data must be numbers")
        return ops("full", [], data, dtype, None, device, None)
    if not data:
        return ops("zeros", [0], dtype, None, device, None)
    dtype = result_dtype(*_leaves(data)) if dtype is None else dtype
    return ops("stack", [tensor(ops, item, dtype, device, False) for item in data], 0)


def _leaves(data: Sequence[Any]) -> list[Any]:
    return [x for item in data for x in (_leaves(item) if isinstance(item, list) else [item])]


@decomposes("_shape_as_tensor")
def shape_as_tensor(ops: Ops, x: TensorMeta) -> Any:
    sizes: list[Dim] = list(x.dims)
    return tensor(ops, sizes, INT64, None, False)
