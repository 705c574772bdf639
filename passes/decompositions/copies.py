"""Copies and conversions. Tensors are immutable values here, so only a dtype change matters."""

from typing import Any

from torchloom.dialects.shorthands import Ops, converted
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.operands import known_dtype
from torchloom.shape_lib.symbolic import Dim


@decomposes("contiguous", may_be_view=True)
@decomposes("clone", is_cheap_to_repeat=True)
@decomposes("alias", "detach", "lift_fresh_copy")
def same(ops: Ops, x: TensorMeta, memory_format: Dim | None = None) -> TensorMeta:
    return x


@decomposes("to.dtype", "prims.convert_element_type")
def to_dtype(ops: Ops, x: TensorMeta, dtype: Dim, *options: object) -> Any:
    return converted(ops, x, dtype)


@decomposes("to.device")
def to_device(
    ops: Ops, x: TensorMeta, device: str | None, dtype: Dim | None, *options: object
) -> Any:
    require(device in (None, "cpu"), f"device must be the CPU, but is '{device}'")
    return converted(ops, x, dtype)


@decomposes("to.dtype_layout")
def to_dtype_layout(
    ops: Ops,
    x: TensorMeta,
    dtype: Dim | None,
    layout: Dim | None,
    device: str | None,
    *options: object,
) -> Any:
    return to_device(ops, x, device, dtype)


@decomposes("type_as", "to.other")
def type_as(ops: Ops, x: TensorMeta, other: TensorMeta, *options: object) -> Any:
    return converted(ops, x, known_dtype(other))


@decomposes("copy")
def copy(ops: Ops, x: TensorMeta, source: TensorMeta, non_blocking: bool) -> Any:
    return ops("expand", type_as(ops, source, x), list(x.dims), False)
