"""Other names for ops that we have, which torch-mlir's decompositions leave in its text."""

from collections.abc import Sequence
from typing import Any

from torchloom.dialects.shorthands import Ops, filled, same_as
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta, axis_of, require
from torchloom.shape_lib.operands import Scalar, known_dtype
from torchloom.shape_lib.symbolic import Dim, equal

decomposes.each(
    {
        "index.Tensor_hacked_twin": same_as("index.Tensor"),
        "index_put.hacked_twin": same_as("index_put"),
        "_unsafe_index.Tensor": same_as("index.Tensor"),
        "_unsafe_index_put.hacked_twin": same_as("index_put"),
        "broadcast_to": same_as("expand", False),
        "prims.collapse": same_as("flatten.using_ints"),
        "prims.sqrt": same_as("sqrt"),
        "prims.view_of": same_as("alias"),
    }
)


@decomposes("prims.squeeze")
def squeeze(ops: Ops, x: TensorMeta, dimensions: Sequence[Dim]) -> Any:
    axes = {axis_of(dim, x.rank) for dim in dimensions} if x.rank else set()
    for axis in axes:
        require(equal(x.dims[axis], 1), f"dimension {axis} of {list(x.dims)} must have size 1")
    return ops("view", x, [size for axis, size in enumerate(x.dims) if axis not in axes])


@decomposes("prims.split_dim")
def split_dim(ops: Ops, x: TensorMeta, dim: Dim, outer_length: Dim) -> Any:
    return ops("unflatten.int", x, dim, [outer_length, -1])


@decomposes("prims.iota")
def iota(
    ops: Ops, length: Dim, start: Dim, step: Dim, dtype: Dim, device: str, requires_grad: bool
) -> Any:
    return ops("arange.start_step", start, start + length * step, step, dtype, None, device, None)


@decomposes("bitwise_left_shift.Scalar_Tensor")
def shifted_number(ops: Ops, number: Scalar, by: TensorMeta) -> Any:
    return ops("bitwise_left_shift.Tensor", filled(ops, [], number, known_dtype(by)), by)
