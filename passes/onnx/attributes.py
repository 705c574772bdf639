"""Reads a node's attributes as Python values, and checks them against a converter's signature."""

import inspect
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, cycle
from typing import Any, Literal

from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    StringAttr,
)
from xdsl.ir import Attribute, Operation

from torchloom.dialects.builtin_types import array_of
from torchloom.dialects.torch_ops import OperatorOp, python_value
from torchloom.dialects.torch_types import NONE
from torchloom.passes.onnx.known import Known, known
from torchloom.passes.onnx.ops import ElementType, OnnxOps
from torchloom.passes.onnx.values import TensorSequence
from torchloom.shape_lib.dtypes import BY_ONNX
from torchloom.shape_lib.meta import require

_PREFIX = "torch.onnx."
_DEFAULT_IF_EMPTY = ("auto_pad", "reduction")  # As ONNX Runtime reads them.


def attributes_of(op: Operation) -> dict[str, Any]:
    values = {name.removeprefix(_PREFIX): _value(value) for name, value in op.attributes.items()}
    values = {name: x for name, x in values.items() if name not in _DEFAULT_IF_EMPTY or x != ""}
    # Subgraphs lose their names, and are in alphabetical order.
    return values | ({"subgraphs": list(op.regions)} if op.regions else {})


def _value(attribute: Attribute) -> Any:
    if isinstance(attribute, ArrayAttr):
        return [_value(item) for item in attribute]
    if isinstance(attribute, DenseIntOrFPElementsAttr):
        return known(array_of(attribute))
    is_plain = isinstance(attribute, IntegerAttr | FloatAttr | StringAttr)
    return python_value(attribute) if is_plain else attribute


def _fits(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is ElementType:
        return value in (0, *BY_ONNX)
    if origin is Literal:
        return value in arguments
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in arguments)
    if origin in (Sequence, list):
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    return isinstance(value, annotation)


@cache
def _parameters(converter: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(converter).parameters.values())[1:]


def _default(parameter: inspect.Parameter) -> Any:
    """An optional input before a required one can show that only by its annotation."""
    is_optional = parameter.default is parameter.empty and _fits(None, parameter.annotation)
    return None if is_optional else parameter.default


def misfits(converter: Callable[..., Any], op: Operation) -> Iterator[str]:
    """The reasons why `converter` does not accept the inputs and the attributes of `op`."""
    parameters, attributes = _parameters(converter), attributes_of(op)
    inputs = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
    # torch-mlir's importer declares as none each result whose type it cannot infer.
    given = [x.type != NONE or isinstance(x.owner, OperatorOp) for x in op.operands]
    if any(p.kind == p.VAR_POSITIONAL for p in parameters):
        if not all(given[len(inputs) :]):
            yield "lacks an input"
    elif any(given[len(inputs) :]):
        yield f"is not supported with more than {len(inputs)} input{'s' * (len(inputs) != 1)}"
    passed = {p.name for p, is_given in zip(inputs, given) if is_given}
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    for name, value in attributes.items():
        if name not in named or name in passed:
            yield f"is not supported with the attribute '{name}'"
        elif not _fits(value, named[name].annotation):
            shown = "a tensor" if isinstance(value, Known) else repr(value)
            yield f"is not supported with {name} = {shown}"
    for p in parameters:
        is_required = _default(p) is p.empty and p.kind != p.VAR_POSITIONAL
        if is_required and p.name not in passed and p.name not in attributes:
            yield f"lacks the {'attribute' if p.kind == p.KEYWORD_ONLY else 'input'} '{p.name}'"


def _require_kind(x: Any, parameter: inspect.Parameter) -> None:
    kinds = typing.get_args(parameter.annotation) or [parameter.annotation]
    if isinstance(x, TensorSequence):
        require(TensorSequence in kinds, f"'{parameter.name}' must be a tensor, not a sequence")
    else:
        require(list(kinds) != [TensorSequence], f"'{parameter.name}' must be a sequence")


def call(converter: Callable[..., Any], ops: OnnxOps, inputs: Sequence[Any], op: Operation) -> Any:
    """Calls `converter`. A missing input is the attribute of its name, or else the default."""
    attributes, inputs = attributes_of(op), list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    parameters = [p for p in _parameters(converter) if p.kind < p.VAR_POSITIONAL]
    variadic = [p for p in _parameters(converter) if p.kind == p.VAR_POSITIONAL]
    for n, (x, parameter) in enumerate(zip(inputs, parameters)):
        if x is None:
            inputs[n] = attributes.pop(parameter.name, _default(parameter))
    for x, parameter in zip(inputs, chain(parameters, cycle(variadic))):
        _require_kind(x, parameter)
    return converter(ops, *inputs, **attributes)
