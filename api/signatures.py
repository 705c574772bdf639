"""What a module's entry function takes and gives, as the runtime describes it."""

from typing import Any

from xdsl.dialects.builtin import MemRefType, ModuleOp, TensorType

from torchloom.dialects.builtin_types import dtype_of, sizes_of
from torchloom.dialects.functions import (
    Attributes,
    argument_attributes,
    argument_names,
    entry_function,
    order_of,
    result_attributes,
)
from torchloom.dialects.locations import blaming
from torchloom.dialects.loom import SCALAR, UNSIGNED
from torchloom.errors import CompileError
from torchloom.runtime.nesting import Calling, leaf_names
from torchloom.runtime.signature import Signature, TensorSpec
from torchloom.shape_lib.dtypes import UINT8


def flat_calling(module: ModuleOp) -> Calling:
    entry = entry_function(module)
    return Calling.flat(argument_names(entry), len(entry.function_type.outputs))


def tensor_names(calling: Calling) -> tuple[list[str], list[str]]:
    return leaf_names(calling.parameters), leaf_names({"result": calling.result})


def signature_of(module: ModuleOp, calling: Calling) -> Signature:
    entry, (taken, given) = entry_function(module), tensor_names(calling)
    with blaming(entry):
        return Signature(
            tuple(map(_spec, taken, entry.function_type.inputs, argument_attributes(entry))),
            tuple(map(_spec, given, entry.function_type.outputs, result_attributes(entry))),
        )


def _spec(name: str, type_: Any, attributes: Attributes) -> TensorSpec:
    if not isinstance(type_, TensorType | MemRefType):
        raise CompileError(f"{name} must be a tensor or a memref, but is {type_}")
    sizes = sizes_of(type_)
    order = order_of(attributes, len(sizes))
    if isinstance(type_, MemRefType):
        sizes = tuple(sizes[order.index(axis)] for axis in range(len(sizes)))
    dtype = UINT8 if UNSIGNED in attributes else dtype_of(type_)
    return TensorSpec(name, dtype, sizes, order, SCALAR in attributes)
