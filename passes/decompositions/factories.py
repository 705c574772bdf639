"""Factories in terms of `full` and `arange`. What PyTorch leaves uninitialised is zero here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchloom.dialects.shorthands import Ops, converted, filled
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.operands import Scalar, known_dtype
from torchloom.shape_lib.ops import Reads
from torchloom.shape_lib.symbolic import Dim, clamp, maximum


def _full(default: DType, ops: Ops, size: Sequence[Dim], value: Scalar, *options: Any) -> Any:
    dtype, layout, device, pin_memory, *_memory_format = options
    dtype = default if dtype is None else dtype
    return ops("full", list(size), value, dtype, layout, device, pin_memory)


@decomposes("full_like", reads=Reads.SHAPE)
def full_like(ops: Ops, x: TensorMeta, value: Scalar, *options: Any) -> Any:
    return _full(known_dtype(x), ops, x.dims, value, *options)


@decomposes("new_full", reads=Reads.DTYPE)
def new_full(ops: Ops, x: TensorMeta, size: Sequence[Dim], value: Scalar, *options: Any) -> Any:
    return _full(known_dtype(x), ops, size, value, *options)


def _with_value(factory: Callable[..., Any], position: int, value: int) -> Callable[..., Any]:
    return lambda ops, *arguments: factory(ops, *arguments[:position], value, *arguments[position:])


for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    _plain = "empty.memory_format" if _name == "empty" else _name
    decomposes(_plain, is_cheap_to_repeat=True)(_with_value(partial(_full, FLOAT32), 1, _value))
    decomposes(f"{_name}_like", reads=Reads.SHAPE)(_with_value(full_like, 1, _value))
    decomposes(f"new_{_name}", reads=Reads.DTYPE)(_with_value(new_full, 2, _value))


@decomposes("empty_strided", "empty_permuted")
def empty_in_layout(ops: Ops, size: Sequence[Dim], layout: object, *options: Any) -> Any:
    return _full(FLOAT32, ops, size, 0, *options)


@decomposes("scalar_tensor", is_cheap_to_repeat=True)
def scalar_tensor(ops: Ops, value: Scalar, *options: Any) -> Any:
    return _full(FLOAT32, ops, [], value, *options)


@decomposes("fill.Scalar", "fill.Tensor", "zero")
def fill(ops: Ops, x: TensorMeta, value: TensorMeta | Scalar = 0) -> Any:
    if not isinstance(value, TensorMeta):
        return filled(ops, x.dims, value, known_dtype(x))
    value.with_rank(0, name="value")
    return ops("copy", x, value, False)


@decomposes("arange")
def arange_from_zero(ops: Ops, end: Scalar, *options: Any) -> Any:
    return ops("arange.start_step", 0, end, 1, *options)


@decomposes("arange.start")
def arange_by_one(ops: Ops, start: Scalar, end: Scalar, *options: Any) -> Any:
    return ops("arange.start_step", start, end, 1, *options)


@decomposes("eye.m")
def identity_matrix(ops: Ops, rows: Dim, columns: Dim, *options: Any) -> Any:
    return ops("triu", ops("tril", ops("ones", [rows, columns], *options), 0), 0)


@decomposes("eye")
def square_identity_matrix(ops: Ops, size: Dim, *options: Any) -> Any:
    return identity_matrix(ops, size, size, *options)


def _lower_count(rows: Dim, columns: Dim, diagonal: Dim) -> Dim:
    """The elements of a matrix that are on or below a diagonal."""

    def up_to(length: Dim) -> Dim:
        """The sum over rows of the lengths up to this one, each cut off at the last column."""
        rising = clamp(length, 0, columns)
        return rising * (rising + 1) // 2 + columns * maximum(length - columns, 0)

    return up_to(rows + diagonal) - up_to(diagonal)


def triangle_indices(
    name: str, ops: Ops, rows: Dim, columns: Dim, diagonal: Dim, dtype: Any, *placement: Any
) -> Any:
    inside = ops(name, ops("full", [rows, columns], True, BOOL, *placement), diagonal)
    sizes = (rows, columns, diagonal) if name == "tril" else (columns, rows, -diagonal)
    positions = ops("t", ops("nonzero_static", inside, maximum(_lower_count(*sizes), 0), -1))
    (result := converted(ops, positions, dtype)).require_dtype(INT32, INT64, name="dtype")
    return result


for _name in ("tril", "triu"):
    decomposes(f"{_name}_indices")(partial(triangle_indices, _name))
