"""Example inputs for a model that has a signature of its own: a file, or an exported program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from torchloom.base.errors import CompileError, InputError
from torchloom.base.target import CUDA
from torchloom.dialects.functions import entry_function, has_torch
from torchloom.dialects.locations import diagnostic
from torchloom.dialects.targets import set_target
from torchloom.dialects.torch_types import BOOL, FLOAT, INT, ValueTensorType
from torchloom.driver.signatures import signature_of, tensor_names
from torchloom.runtime.arrays import kind_of, scalar_array
from torchloom.runtime.calling import Calling
from torchloom.runtime.signature import TensorSpec, describe
from torchloom.shape_lib import dtypes

_NUMBERS: dict[Any, dtypes.DType] = {BOOL: dtypes.BOOL, INT: dtypes.INT64, FLOAT: dtypes.FLOAT64}


def check_arguments(module: ModuleOp, calling: Calling, leaves: Sequence[Any]) -> None:
    """Raises the `InputError` that a call would, for a wrong kind, dtype or static size."""
    for x, spec in zip(leaves, input_specs(module, calling)):
        if spec:
            _check(x, spec)


def flat_examples(module: ModuleOp, calling: Calling, examples: Any) -> Sequence[Any]:
    is_named = isinstance(examples, dict) and examples.keys() <= calling.parameters.keys()
    args = examples if isinstance(examples, tuple | list) else () if is_named else (examples,)
    return calling.flatten(args, examples if is_named else {}, len(entry_function(module).args))


def made_up_examples(module: ModuleOp, calling: Calling) -> list[Any]:
    """Zeros, which are valid as indices too."""
    specs = input_specs(module, calling)
    if not all(spec and spec.is_static and not spec.is_scalar for spec in specs):
        raise CompileError("tune needs example_inputs, as the model has dynamic sizes or numbers")
    # `np.zeros` would map every page to the same memory, which flatters the cache.
    return [np.full(spec.sizes, 0, spec.dtype.numpy) for spec in specs if spec]


def apply_examples(module: ModuleOp, calling: Calling, examples: Any) -> None:
    """Checks that the examples fit the signature. If one is on a GPU, that is the target."""
    entry = entry_function(module)
    try:
        leaves = flat_examples(module, calling, examples)
        check_arguments(module, calling, leaves)
    except InputError as error:
        message = f"example_inputs do not fit the model, which needs none: {error}"
        raise CompileError(diagnostic(entry, message)) from None
    if any(getattr(x, "is_cuda", False) for x in leaves):
        set_target(module, CUDA.name)


def _check(x: Any, spec: TensorSpec) -> None:
    if spec.is_scalar:
        scalar_array(x, spec)
        return
    kind_of(x, spec)
    dtype = getattr(x.dtype, "name", x.dtype)  # NumPy's, in either byte order
    if describe(dtype, x.shape) != describe(spec.dtype, x.shape) or not spec.accepts(x.shape):
        raise InputError(f"expected {spec} for {spec.name}, but got {describe(dtype, x.shape)}")


def input_specs(module: ModuleOp, calling: Calling) -> list[TensorSpec | None]:
    if not has_torch(entry := entry_function(module)):
        return list(signature_of(module, calling).inputs)
    return list(map(_torch_spec, tensor_names(calling)[0], entry.function_type.inputs))


def _torch_spec(name: str, type_: Any) -> TensorSpec | None:
    """None for a type that a later pass refuses."""
    if type_ in _NUMBERS:
        return TensorSpec(name, _NUMBERS[type_], (), (), is_scalar=True)
    sizes, dtype = type_.data if isinstance(type_, ValueTensorType) else (None, None)
    if sizes is None or dtype is None:
        return None
    return TensorSpec(name, dtype, sizes, tuple(range(len(sizes))))
