"""Runs a function of the torch dialect in eager PyTorch, to see what each value should be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from torchloom.base.errors import CompileError
from torchloom.base.torch_internals import schema_of
from torchloom.dialects.builtin_types import array_of
from torchloom.dialects.locations import op_diagnostic
from torchloom.dialects.schemas import SCHEMAS
from torchloom.dialects.torch_control import IfOp, LoopOp
from torchloom.dialects.torch_ops import LiteralOp, TorchOp
from torchloom.passes.inference import infer
from torchloom.runtime.arrays import torch_tensors
from torchloom.shape_lib import dtypes
from torchloom.shape_lib.rules import OPS


def _refuse(op: TorchOp) -> Any:
    raise CompileError(op_diagnostic(op, "has no counterpart in eager PyTorch"))


def run_eagerly(
    function: FuncOp, inputs: Sequence[Any], otherwise: Callable[[TorchOp], Any] = _refuse
) -> dict[SSAValue, Any]:
    """`otherwise` gives the result of an op that eager lacks."""
    values: dict[SSAValue, Any] = dict(zip(function.args, inputs))
    _run(function.body.block, values, otherwise)
    return values


def _run(block: Block, values: dict[SSAValue, Any], otherwise: Callable[[TorchOp], Any]) -> Any:
    """Gives the values that `block` ends with."""
    *body, end = block.ops
    for op in (op for op in body if isinstance(op, TorchOp)):
        arguments = [values[x] for x in op.operands]
        if isinstance(op, IfOp | LoopOp):
            try:
                result = _run_regions(op, arguments, values)
            except CompileError:  # Eager lacks an op within it.
                result = otherwise(op)
        else:
            result = otherwise(op) if _eager_lacks(op, arguments) else _apply(op, arguments)
        values.update(zip(op.results, result if isinstance(result, tuple) else [result]))
    return tuple(values[x] for x in end.operands)


def _run_regions(op: IfOp | LoopOp, arguments: list[Any], values: dict[SSAValue, Any]) -> Any:
    if isinstance(op, IfOp):
        return _run(op.regions[not arguments[0]].block, values, _refuse)
    most, goes_on, *carried = arguments
    for i in range(most):
        if not goes_on:
            break
        values.update(zip(op.body.args, (i, *carried)))
        goes_on, *carried = _run(op.body, values, _refuse)
    return tuple(carried)


def _eager_lacks(op: TorchOp, arguments: list[Any]) -> bool:
    if eager_lacks := OPS[op.target].eager_lacks:
        return eager_lacks(*arguments)
    return op.target in SCHEMAS and SCHEMAS[op.target].is_own


def _apply(op: TorchOp, arguments: list[Any]) -> Any:
    if isinstance(op, LiteralOp):
        return torch_tensors().from_numpy(array_of(op.value).copy())
    if op.target not in SCHEMAS or "Tensor" not in SCHEMAS[op.target].text:
        return infer(op.target, *arguments, *op.attribute_arguments())
    namespace, _, full_name = op.spelling.removeprefix("torch.").partition(".")
    name, _, overload = full_name.partition(".")
    callee = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    positional, named = [], {}
    for parameter, argument in zip(schema_of(callee).arguments, arguments):
        if argument is not None and "ScalarType" in str(parameter.real_type):
            argument = torch_tensors().dtypes[dtypes.BY_CODE[argument]]
        if parameter.kwarg_only:
            named[parameter.name] = argument
        else:
            positional.append(argument)
    return callee(*positional, **named)
