"""What a module's entry function takes and gives, as the runtime describes it."""

from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import MemRefType, ModuleOp, TensorType

from torchloom.base.errors import CompileError
from torchloom.dialects.builtin_types import dtype_of, free_strides, sizes_of
from torchloom.dialects.functions import (
    Attributes,
    argument_attributes,
    argument_names,
    entry_function,
    order_of,
    result_attributes,
)
from torchloom.dialects.locations import blaming, short_place
from torchloom.dialects.loom import SCALAR, UNSIGNED
from torchloom.dialects.torch_ops import AssertOp
from torchloom.runtime.calling import Calling
from torchloom.runtime.check_messages import RECORDED_SIZE, as_assumption
from torchloom.runtime.nesting import leaf_names
from torchloom.runtime.signature import Signature, TensorSpec
from torchloom.shape_lib.dtypes import INT8, UINT8, UINT16


def flat_calling(module: ModuleOp) -> Calling:
    entry = entry_function(module)
    calling = Calling.flat(argument_names(entry), len(entry.function_type.outputs))
    return with_checks(calling, module)


def with_checks(calling: Calling, module: ModuleOp) -> Calling:
    """Lists the program's assertions in `calling`, for the user to read.

    `module` must be as it was imported, before passes add the checks of each op's own arguments.
    """
    checks = (
        ", at ".join(filter(None, (as_assumption(op.attribute_arguments()[0]), short_place(op))))
        for op in entry_function(module).body.ops
        if isinstance(op, AssertOp) and not op.attribute_arguments()[0].startswith(RECORDED_SIZE)
    )
    return replace(calling, checks=tuple(dict.fromkeys((*checks, *calling.checks))))


def tensor_names(calling: Calling) -> tuple[list[str], list[str]]:
    return leaf_names(calling.parameters), leaf_names({"result": calling.result})


def signature_of(module: ModuleOp, calling: Calling) -> Signature:
    entry, (input_names, output_names) = entry_function(module), tensor_names(calling)
    with blaming(entry):
        return Signature(
            tuple(map(_spec, input_names, entry.function_type.inputs, argument_attributes(entry))),
            tuple(map(_spec, output_names, entry.function_type.outputs, result_attributes(entry))),
        )


def _spec(name: str, type_: Any, attributes: Attributes) -> TensorSpec:
    if not isinstance(type_, TensorType | MemRefType):
        raise CompileError(f"{name} must be a tensor or a memref, but is {type_}")
    sizes = sizes_of(type_)
    order = order_of(attributes, len(sizes))
    if isinstance(type_, MemRefType):
        sizes = tuple(sizes[order.index(axis)] for axis in range(len(sizes)))
    dtype = dtype_of(type_)
    if UNSIGNED in attributes:
        dtype = UINT8 if dtype is INT8 else UINT16
    return TensorSpec(name, dtype, sizes, order, SCALAR in attributes, free_strides(type_))
