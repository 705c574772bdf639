"""Spells out where an op took PyTorch's default dtype, which in the torch dialect is float32."""

from typing import Any

import torch

from torchloom.base.torch_internals import pytree
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.shorthands import Ops, converted, filled
from torchloom.dialects.torch_builder import Traced
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.numbers import COMPARISONS, is_float


def default_taken(target: str, args: list[Any], example: Any) -> torch.dtype | None:
    """The default dtype, if the op computed in it because it has no float tensor."""
    tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, Traced)]
    if not isinstance(example, torch.Tensor) or any(x.dtype and x.dtype.is_float for x in tensors):
        return None
    if target == "bincount":  # Integer weights give float64, whatever the default is.
        return None
    if target.startswith("quantized_decomposed."):  # An argument names the result's dtype.
        return None
    if target.partition(".")[0] in COMPARISONS and is_float(args[1]):
        return torch.get_default_dtype()
    return example.dtype if example.is_floating_point() else None


def computing_in(dtype: DType, ops: Ops, target: str, args: list[Any]) -> tuple[str, list[Any]]:
    """The same call with `dtype` as its option, or else as the type of its first operand."""
    named = {parameter.name: x for parameter, x in zip(SCHEMAS[target].parameters, args)}
    operands = [name for name, x in named.items() if isinstance(x, Traced) and name != "condition"]
    if "dtype" in named:
        named["dtype"] = dtype
    elif operands:
        named[operands[0]] = converted(ops, named[operands[0]], dtype)
    elif target == "where.Scalar":
        target, named["self"] = "where.ScalarOther", filled(ops, [], named["self"], dtype)
    return target, list(named.values())
