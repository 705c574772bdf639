"""From the torch dialect to linalg on tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.passes import ModulePass

from torchloom.base.errors import CompileError
from torchloom.base.target import CUDA
from torchloom.dialects.builtin_types import dtype_of, tensor_type
from torchloom.dialects.dataflow import release_data
from torchloom.dialects.functions import (
    Attributes,
    argument_attributes,
    argument_names,
    functions,
    has_torch,
    nested_ops,
    order_of,
    replace_function,
    result_attributes,
)
from torchloom.dialects.locations import blaming, op_diagnostic
from torchloom.dialects.loom import ONE_THREAD, ROUNDED, SCALAR, UNFUSED, UNSIGNED
from torchloom.dialects.targets import target_of
from torchloom.dialects.torch_control import IfOp, LoopOp
from torchloom.dialects.torch_ops import LiteralOp, TorchOp
from torchloom.dialects.torch_types import NUMBERS, ValueTensorType
from torchloom.dialects.torch_values import any_value_of, results_of
from torchloom.dialects.verifier import require_addressable
from torchloom.lowering.builder import regions
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.linalg import OPS
from torchloom.lowering.linalg.scalars import item
from torchloom.shape_lib.dtypes import FLOAT64, UINT8, UINT16
from torchloom.shape_lib.meta import Ranked, ShapeError, TensorMeta, deferred_requirements
from torchloom.shape_lib.operands import scalar_dtype
from torchloom.shape_lib.symbolic import Symbol

_MOST_DIMENSIONS = 32  # Lowerings add some, and NumPy allows 64.


@dataclass(frozen=True)
class ConvertTorchToLinalg(ModulePass):
    """Lowers torch ops to linalg on tensors, with loom ops for what linalg lacks."""

    name = "convert-torch-to-loom"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in filter(has_torch, functions(module)):
            _FunctionLowering(function, is_for_gpu=target_of(module) == CUDA).run()


def _ranked(value: Any, name: str = "a tensor") -> Any:
    if not isinstance(value, TensorMeta):
        return value
    if value.shape is None or value.dtype is None:
        raise ShapeError("ranks and dtypes must be known; refine shapes first")
    if len(value.shape) > _MOST_DIMENSIONS:
        raise ShapeError(f"{name} may have {_MOST_DIMENSIONS} dimensions, not {len(value.shape)}")
    require_addressable(value.shape)
    return value if isinstance(value, Ranked) else Ranked(value.shape, value.dtype)


def _as_tensor(value: Any) -> Ranked:
    """Numbers cross a function's boundary as tensors without dimensions."""
    if isinstance(value, Ranked):
        return value
    dtype = scalar_dtype(value)
    return Ranked((), FLOAT64 if dtype.is_float else dtype)


def _as_carried(value: Any, type_: Attribute) -> Any:
    """`value`, without the static sizes that `type_` leaves open: refinement saw those change."""
    if not isinstance(value, Ranked):
        return value
    sizes = zip(value.shape, _ranked(any_value_of(type_)).shape)
    return Ranked(
        tuple(given if isinstance(own, int) else own for own, given in sizes), value.dtype
    )


def _marks(value: Any) -> Attributes:
    if not isinstance(value, Ranked):
        return {SCALAR: UnitAttr()}
    return {UNSIGNED: UnitAttr()} if value.dtype in (UINT8, UINT16) else {}


class _FunctionLowering:
    def __init__(self, function: func.FuncOp, is_for_gpu: bool) -> None:
        self.function, self.block, self.is_for_gpu = function, Block(), is_for_gpu
        self.b = TensorBuilder(self.block)
        self.b.has_teams = is_for_gpu
        self.values: dict[SSAValue, Any] = {}

    def run(self) -> None:
        function, b = self.function, self.b
        b.location = function.location
        with blaming(function):
            for type_ in (*function.function_type.inputs, *function.function_type.outputs):
                if not isinstance(type_, ValueTensorType) and type_ not in NUMBERS:
                    raise ShapeError(f"a program takes and gives tensors and numbers, not {type_}")
            inputs = list(map(self._argument, function.args, argument_names(function)))
        outputs = self._block(function.body.block)
        tensors = [x if isinstance(x, Tensor) else b.full(_as_tensor(x), x) for x in outputs]
        b.add(func.ReturnOp(*(x.ssa for x in tensors)))
        replace_function(
            function,
            self.block,
            [{**old, **_marks(x)} for old, x in zip(argument_attributes(function), inputs)],
            [{**old, **_marks(x)} for old, x in zip(result_attributes(function), outputs)],
        )
        for op in nested_ops(function):
            release_data(op)

    def _block(self, block: Block, *arguments: Any) -> list[Any]:
        """Lowers the ops of `block`, and gives the values that it ends with."""
        self.values.update(zip(block.args, arguments))
        *body, end = block.ops
        for op in body:
            self.b.location = op.location
            with blaming(op):
                if not isinstance(op, TorchOp):
                    raise ShapeError("cannot be mixed with torch ops")
                results = self._control(op) if isinstance(op, IfOp | LoopOp) else self._lower(op)
                self.values.update(zip(op.results, results))
        self.b.location = end.location
        return [self.values[x] for x in end.operands]

    def _control(self, op: IfOp | LoopOp) -> list[Any]:
        operands = [self.values[x] for x in op.operands]
        builds = [partial(self._block, region.block) for region in op.regions]
        if isinstance(op, IfOp):
            return regions.branch(self.b, operands[0], *builds)
        most, condition, *initial = operands
        assumed = [_as_carried(x, result.type) for x, result in zip(initial, op.results)]
        return regions.loop(self.b, most, condition, initial, assumed, *builds)

    def _argument(self, old: SSAValue, name: str) -> Any:
        b, value = self.b, _ranked(any_value_of(old.type, name), name)
        like = _as_tensor(value)
        ssa = self.block.insert_arg(tensor_type(like.shape, like.dtype), len(self.block.args))
        for axis, size in enumerate(like.shape):
            if isinstance(size, Symbol):
                b.bind_size(size, ssa, axis)
        x = Tensor(like.shape, like.dtype, b, ssa)
        self.values[old] = x if isinstance(value, Ranked) else item(b, value, x)
        return self.values[old]

    def _as_declared(self, x: Any, result: Any) -> Any:
        if not isinstance(x, Tensor) or x.shape == result.shape:
            return x
        return self.b.tabulate(result, lambda *index: x[index])

    def _lower(self, op: TorchOp) -> list[Any]:
        b, record = self.b, OPS[op.target]
        if record.rule is None:
            raise CompileError(op_diagnostic(op, "is not supported, or must be decomposed first"))
        arguments = [self.values[operand] for operand in op.operands] + op.attribute_arguments()
        with self._checking(op):
            inferred = record.rule(*arguments)
            results = [_ranked(result) for result in results_of(op, inferred)]
        if isinstance(op, LiteralOp):
            return [b.literal(op.value, dtype_of(op.value.type))]
        if record.lowering is None:  # It only computes with sizes, or passes tensors on.
            values = inferred if isinstance(inferred, tuple) else [inferred]
            return [self._as_declared(x, result) for x, result in zip(values, results)]
        if all(isinstance(result, Ranked) and 0 in result.shape for result in results):
            return [b.empty(result) for result in results]
        options: dict[str, Any] = {}
        if record.depends_on_layout:
            options["input_order"] = order_of(op.attributes, arguments[0].rank)
        if record.depends_on_build:
            options["is_unfused"] = UNFUSED in op.attributes
            options["has_one_thread"] = ONE_THREAD in op.attributes
        if record.has_exact_form:
            options["is_rounded"] = ROUNDED in op.attributes
        used = [
            x if n == 0 or old.first_use else None
            for n, (x, old) in enumerate(zip(results, op.results))
        ]
        lowering = (self.is_for_gpu and record.gpu_lowering) or record.lowering
        with self._checking(op):
            if len(results) == 1:
                return [lowering(b, results[0], *arguments, **options)]
            return list(lowering(b, tuple(used), *arguments, **options))

    @contextmanager
    def _checking(self, op: TorchOp) -> Iterator[None]:
        """Turns what `require` cannot decide into checks in the program, each once."""
        with deferred_requirements() as requirements:
            yield
        prefix = "" if op.target == "runtime.assert" else f"{op.target}: "
        for condition, message in requirements:
            self.b.check(condition, prefix + message)
