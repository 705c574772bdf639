"""Element types, under their PyTorch, MLIR and NumPy names, and PyTorch's promotion of them."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    mlir: str
    code: int  # PyTorch's ScalarType, which is how the torch dialect passes a dtype
    kind: Literal["bool", "int", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_unsigned(self) -> bool:
        return self in (BOOL, UINT8, UINT16)

    @property
    def size(self) -> int:
        """Bytes that one element takes in memory."""
        return max(self.bits // 8, 1)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BFLOAT16:
            # It registers the dtype with NumPy. The import is slow, so it waits until here.
            import_module("ml_dtypes")
        return np.dtype(self.name)

    @property
    def widened(self) -> "DType":
        """The type that arithmetic on this one runs in: 16-bit floats compute in float32."""
        return FLOAT32 if self.is_float and self.bits == 16 else self

    @property
    def lowest(self) -> float:
        if self.is_float:
            return float("-inf")
        return 0 if self.is_unsigned else -(1 << self.bits - 1)

    @property
    def highest(self) -> float:
        return float("inf") if self.is_float else self.lowest + (1 << self.bits) - 1


BOOL = DType("bool", "i1", 11, "bool", 1)
UINT8 = DType("uint8", "ui8", 0, "int", 8)
INT8 = DType("int8", "si8", 1, "int", 8)
UINT16 = DType("uint16", "ui16", 27, "int", 16)
INT16 = DType("int16", "si16", 2, "int", 16)
INT32 = DType("int32", "si32", 3, "int", 32)
INT64 = DType("int64", "si64", 4, "int", 64)
FLOAT16 = DType("float16", "f16", 5, "float", 16)
BFLOAT16 = DType("bfloat16", "bf16", 15, "float", 16)
FLOAT32 = DType("float32", "f32", 6, "float", 32)
FLOAT64 = DType("float64", "f64", 7, "float", 64)

FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
INTEGERS = (UINT8, INT8, UINT16, INT16, INT32, INT64)
ALL = (BOOL, *INTEGERS, *FLOATS)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_CODE = {dtype.code: dtype for dtype in ALL}
BY_MLIR = {dtype.mlir: dtype for dtype in ALL}
BY_ONNX = dict(zip((9, 2, 3, 4, 5, 6, 7, 10, 16, 1, 11), ALL))  # TensorProto.DataType

# Text may have quantized tensors, until a pass removes them. This has the type of their integers.
STORAGE = {
    DType(f"q{dtype.name}", f"!torch.q{dtype.name}", code, "int", dtype.bits): dtype
    for dtype, code in ((INT8, 12), (UINT8, 13), (INT16, -1), (INT32, 14))
}

KIND_ORDER = {"bool": 0, "int": 1, "float": 2}


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """Unlike a comparison with `BFLOAT16.numpy`, this imports nothing."""
    return dtype.name == BFLOAT16.name


def holding_signed(dtype: DType) -> DType:
    """The narrowest type with a sign that holds every value of `dtype`."""
    return {BOOL: INT16, UINT8: INT16, UINT16: INT32}.get(dtype, dtype)


def promote(a: DType, b: DType) -> DType:
    """The type of an operation on two tensors, as `torch.promote_types` gives it."""
    if {a, b} == {FLOAT16, BFLOAT16}:
        return FLOAT32
    if a.kind == b.kind == "int" and a.is_unsigned != b.is_unsigned:
        return promote(holding_signed(a), holding_signed(b))
    return max(a, b, key=lambda dtype: (KIND_ORDER[dtype.kind], dtype.bits))
