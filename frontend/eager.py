"""Runs a function of the torch dialect in eager PyTorch, to see what each value should be."""

from collections.abc import Sequence
from typing import Any

import torch
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import array_of
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.torch_ops import LiteralOp, TorchOp
from torchloom.runtime.arrays import torch_tensors
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.rules import RULES


def run_eagerly(function: FuncOp, inputs: Sequence[Any]) -> dict[SSAValue, Any]:
    values: dict[SSAValue, Any] = dict(zip(function.args, inputs))
    for op in function.body.ops:
        if isinstance(op, TorchOp):
            result = _apply(op, [values[x] for x in op.operands])
            values.update(zip(op.results, result if isinstance(result, tuple) else [result]))
    return values


def _apply(op: TorchOp, arguments: list[Any]) -> Any:
    if isinstance(op, LiteralOp):
        return torch_tensors().from_numpy(array_of(op.value).copy())
    if op.target not in SCHEMAS or "Tensor" not in SCHEMAS[op.target].text:
        return RULES[op.target](*arguments, *op.attribute_arguments())
    name, _, overload = op.spelling.removeprefix("torch.aten.").partition(".")
    callee = getattr(getattr(torch.ops.aten, name), overload or "default")
    positional, named = [], {}
    for parameter, argument in zip(callee._schema.arguments, arguments):
        if argument is not None and "ScalarType" in str(parameter.real_type):
            argument = torch_tensors().dtypes[dtypes.BY_CODE[argument]]
        if parameter.kwarg_only:
            named[parameter.name] = argument
        else:
            positional.append(argument)
    return callee(*positional, **named)
