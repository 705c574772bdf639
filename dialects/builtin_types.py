"""Conversions between dtypes and NumPy arrays on one side and MLIR's builtin types on the other."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import builtin
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    BytesAttr,
    DenseIntOrFPElementsAttr,
    IntegerType,
    MemRefType,
    ShapedType,
    Signedness,
    StridedLayoutAttr,
    TensorType,
    VectorType,
)
from xdsl.ir import Attribute

from torchloom.base.errors import CompileError
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.symbolic import Dim

INDEX = DType("int64", "index", -1, "int", 64)
"""MLIR's `index`: an int64, but a type of its own."""

_FLOAT_TYPES = {"f16": builtin.f16, "bf16": builtin.bf16, "f32": builtin.f32, "f64": builtin.f64}


@cache
def scalar_type(dtype: DType, signed: bool = False) -> Any:
    """The signless type that arith and linalg use; only torch's literals carry a sign."""
    if dtype is INDEX:
        return builtin.IndexType()
    if dtype.is_float:
        return _FLOAT_TYPES[dtype.mlir]
    if not signed or dtype is dtypes.BOOL:
        return IntegerType(dtype.bits)
    return IntegerType(dtype.bits, Signedness.UNSIGNED if dtype.is_unsigned else Signedness.SIGNED)


@cache
def value_type(dtype: DType, lanes: int) -> Attribute:
    element: Attribute = scalar_type(dtype)
    return element if lanes == 1 else VectorType(element, [lanes])


def static_sizes(shape: Sequence[Dim]) -> list[int]:
    return [size if isinstance(size, int) else DYNAMIC_INDEX for size in shape]


def tensor_type(shape: Sequence[Dim], dtype: DType) -> TensorType[Any]:
    return TensorType(scalar_type(dtype), static_sizes(shape))


def memref_type(shape: Sequence[Dim], dtype: DType) -> MemRefType[Any]:
    return MemRefType(scalar_type(dtype), static_sizes(shape))


def strided_type(shape: Sequence[Dim], strides: Sequence[Dim], dtype: DType) -> MemRefType[Any]:
    known = [stride if isinstance(stride, int) else None for stride in strides]
    return MemRefType(scalar_type(dtype), static_sizes(shape), StridedLayoutAttr(known))


def free_strides(type_: Attribute) -> int:
    """How many of a memref's outermost axes have a stride that the caller chooses."""
    layout = getattr(type_, "layout", None)
    return layout.get_strides().count(None) if isinstance(layout, StridedLayoutAttr) else 0


_DTYPES = {
    scalar_type(dtype, signed): dtype for dtype in (*dtypes.ALL, INDEX) for signed in (False, True)
}


def dtype_of(type_: Attribute) -> DType:
    """The dtype of a scalar type, or of a shaped type's elements. Signless counts as signed."""
    element = getattr(type_, "element_type", type_)
    if (dtype := _DTYPES.get(element)) is None:
        raise CompileError(f"type {type_} is not supported")
    return dtype


def sizes_of(type_: Attribute) -> tuple[int | None, ...]:
    """A shaped type's sizes, with None for a dynamic one. A scalar has none."""
    shape = type_.get_shape() if isinstance(type_, ShapedType) else ()
    return tuple(None if size == DYNAMIC_INDEX else size for size in shape)


def lanes_of(type_: Attribute) -> int:
    return type_.get_shape()[0] if isinstance(type_, VectorType) else 1


def dense(array: NDArray[Any], type_: Any) -> DenseIntOrFPElementsAttr[Any]:
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    is_whole = isinstance(owner, bytes) and array.flags.c_contiguous and array.nbytes == len(owner)
    # NumPy copies a strided array several times faster than it turns one into bytes.
    data = owner if is_whole else np.ascontiguousarray(array).tobytes()
    return DenseIntOrFPElementsAttr(type_, BytesAttr(data))


def array_of(attribute: DenseIntOrFPElementsAttr[Any]) -> NDArray[Any]:
    dtype = dtype_of(attribute.type)
    # xDSL stores a true that it parsed as -1.
    is_bool = dtype is dtypes.BOOL
    array = np.frombuffer(attribute.data.data, np.uint8 if is_bool else dtype.numpy)
    return (array != 0 if is_bool else array).reshape(attribute.get_shape())
