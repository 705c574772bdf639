"""From the torch dialect to linalg on tensors."""

from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, SSAValue

from torchloom.dialects.builtin_types import dtype_of, tensor_type
from torchloom.dialects.functions import (
    Attributes,
    argument_attributes,
    functions,
    order_of,
    replace_function,
    result_attributes,
    returned,
)
from torchloom.dialects.locations import blaming
from torchloom.dialects.loom import ORDER, SCALAR, UNSIGNED
from torchloom.dialects.torch_ops import LiteralOp, TorchOp
from torchloom.dialects.torch_values import any_value_of, results_of
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.dtypes import FLOAT64, UINT8
from torchloom.shape_lib.meta import Ranked, ShapeError, TensorMeta, deferred_requirements
from torchloom.shape_lib.rules import RULES
from torchloom.shape_lib.rules.elementwise import scalar_dtype
from torchloom.shape_lib.symbolic import Symbol


def convert_torch_to_linalg(module: ModuleOp) -> None:
    """Lowers torch ops to linalg on tensors, with loom ops for what linalg lacks."""
    for function in functions(module):
        if any(str(type_).startswith("!torch.") for type_ in _signature(function)):
            _FunctionLowering(function).run()


def _signature(function: func.FuncOp) -> list[Any]:
    return [*function.function_type.inputs, *function.function_type.outputs]


def _ranked(value: Any) -> Any:
    if not isinstance(value, TensorMeta) or isinstance(value, Ranked):
        return value
    if value.shape is None or value.dtype is None:
        raise ShapeError("ranks and dtypes must be known; refine shapes first")
    return Ranked(value.shape, value.dtype)


def _as_tensor(value: Any) -> Ranked:
    """Numbers cross a function's boundary as tensors without dimensions."""
    if isinstance(value, Ranked):
        return value
    dtype = scalar_dtype(value)
    return Ranked((), FLOAT64 if dtype.is_float else dtype)


def _marks(value: Any) -> Attributes:
    if not isinstance(value, Ranked):
        return {SCALAR: UnitAttr()}
    return {UNSIGNED: UnitAttr()} if value.dtype is UINT8 else {}


class _FunctionLowering:
    def __init__(self, function: func.FuncOp) -> None:
        self.function, self.block = function, Block()
        self.b = TensorBuilder(self.block)
        self.values: dict[SSAValue, Any] = {}

    def run(self) -> None:
        function, b = self.function, self.b
        b.location = function.location
        with blaming(function):
            inputs = [self._argument(x, f"arg{x.index}") for x in function.body.block.args]
        for op in function.body.ops:
            b.location = op.location
            with blaming(op):
                if isinstance(op, TorchOp):
                    self.values.update(zip(op.results, self._lower(op)))
                elif not isinstance(op, func.ReturnOp):
                    raise ShapeError("cannot be mixed with torch ops")
        outputs = [self.values[result] for result in returned(function)]
        tensors = [x if isinstance(x, Tensor) else b.full(_as_tensor(x), x) for x in outputs]
        b.add(func.ReturnOp(*(x.ssa for x in tensors)))
        replace_function(
            function,
            self.block,
            [{**old, **_marks(x)} for old, x in zip(argument_attributes(function), inputs)],
            [{**old, **_marks(x)} for old, x in zip(result_attributes(function), outputs)],
        )

    def _argument(self, old: SSAValue, name: str) -> Any:
        b, value = self.b, _ranked(any_value_of(old.type, name))
        like = _as_tensor(value)
        ssa = self.block.insert_arg(tensor_type(like.shape, like.dtype), len(self.block.args))
        for axis, size in enumerate(like.shape):
            if isinstance(size, Symbol):
                b.bind_size(size, ssa, axis)
        x = Tensor(like.shape, like.dtype, b, ssa)
        self.values[old] = x if isinstance(value, Ranked) else lowers["item"](b, value, x)
        return self.values[old]

    def _lower(self, op: TorchOp) -> list[Any]:
        b = self.b
        if op.target not in RULES:
            raise ShapeError("has no lowering")
        arguments = [self.values[operand] for operand in op.operands] + op.attribute_arguments()
        with deferred_requirements() as requirements:
            inferred = RULES[op.target](*arguments)
            results = [_ranked(result) for result in results_of(op, inferred)]
        for condition, message in requirements:
            b.check(
                condition, message if op.target == "runtime.assert" else f"{op.target}: {message}"
            )
        if isinstance(op, LiteralOp):
            return [b.literal(op.value, dtype_of(op.value.type))]
        if op.target not in lowers:  # It only computes with sizes, or passes tensors on.
            return list(inferred) if isinstance(inferred, tuple) else [inferred]
        if all(isinstance(result, Ranked) and 0 in result.shape for result in results):
            return [b.empty(result) for result in results]
        b.input_order = (
            order_of(op.attributes, arguments[0].rank) if ORDER in op.attributes else None
        )
        if len(results) == 1:
            return [lowers[op.target](b, results[0], *arguments)]
        used = [
            x if n == 0 or old.first_use else None
            for n, (x, old) in enumerate(zip(results, op.results))
        ]
        return list(lowers[op.target](b, tuple(used), *arguments))
