"""Views and joins in terms of `permute`, `slice` and `cat`."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from torchloom.passes.decompositions import Ops, decomposes
from torchloom.passes.decompositions.copies import converted
from torchloom.shape_lib.meta import TensorMeta, axis_of, require
from torchloom.shape_lib.rules.views import wrapped
from torchloom.shape_lib.symbolic import Dim, Float, all_of, maximum


@decomposes("transpose.int")
def transpose(ops: Ops, x: TensorMeta, dim0: Dim, dim1: Dim) -> Any:
    if x.shape is None:
        return x
    a, b = axis_of(dim0, x.rank, "dim0"), axis_of(dim1, x.rank, "dim1")
    return ops("permute", x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@decomposes("t")
def matrix_transpose(ops: Ops, x: TensorMeta) -> Any:
    if x.shape is not None:
        x.with_rank(0, 1, 2)
    return ops("transpose.int", x, 0, -1)


@decomposes("narrow")
def narrow(ops: Ops, x: TensorMeta, dim: Dim, start: Dim, length: Dim) -> Any:
    require(x.rank > 0, "a tensor without dimensions cannot be narrowed")
    size = x.dims[axis_of(dim, x.rank)]
    first = wrapped(start, size)
    fits = all_of(first >= 0, length >= 0, first + length <= size)
    require(fits, f"start {start} and length {length} do not fit a dimension of size {size}")
    return ops("slice.Tensor", x, dim, first, first + length, 1)


@decomposes("stack")
def stack(ops: Ops, tensors: Sequence[TensorMeta], dim: Dim) -> Any:
    return ops("cat", [ops("unsqueeze", x, dim) for x in tensors], dim)


@decomposes("pad_sequence")
def pad_sequence(
    ops: Ops, sequences: Sequence[TensorMeta], batch_first: bool, value: Float, side: str
) -> Any:
    require(side in ("left", "right"), f"padding_side must be 'left' or 'right', but is '{side}'")
    require(bool(sequences) and all(x.rank for x in sequences), "needs sequences with a length")
    longest = reduce(maximum, (x.dims[0] for x in sequences))

    def padded(x: TensorMeta) -> Any:
        margins = [0, longest - x.dims[0]] if side == "right" else [longest - x.dims[0], 0]
        x = converted(ops, x, sequences[0].dtype)
        return ops("constant_pad_nd", x, [0, 0] * (x.rank - 1) + margins, value)

    return ops("stack", [padded(x) for x in sequences], 0 if batch_first else 1)
