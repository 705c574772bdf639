"""Shape refinement: `!torch.vtensor<*,f32>` becomes `!torch.vtensor<[1,64,8,8],f32>`."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from torchloom.dialects.functions import crosses_a_region, functions, own_blocks
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_control import ControlOp, EndOp, IfOp, LoopOp
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.torch_types import ValueTensorType
from torchloom.dialects.torch_values import type_of
from torchloom.passes.inference import Inference
from torchloom.shape_lib.meta import TensorMeta, checked_when_lowered


@dataclass(frozen=True)
class RefineShapes(ModulePass):
    """Checks each op's arguments, and puts all that is known of a tensor into its type.

    A branch whose condition is known gives way to the side that it takes.
    """

    name = "torch-refine-shapes"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            _refine(function)


def _refine(function: FuncOp) -> None:
    known = Inference(function)
    with checked_when_lowered():
        known.visit_block(function.body.block)
    _write_types(function.body.block, known)
    function.update_function_type()


def _write_types(block: Block, known: Inference) -> None:
    for op in list(block.ops):
        if isinstance(op, IfOp) and isinstance(condition := known.get(op.operands[0]), bool):
            _write_types(side := op.regions[not condition].block, known)
            _inline(side, op, known)
            continue
        if isinstance(op, TorchOp):
            for x in (*op.results, *(op.body.args if isinstance(op, LoopOp) else ())):
                _write_type(x, known)
        for inner in own_blocks(op):
            _write_types(inner, known)
        if isinstance(op, IfOp | LoopOp):
            for holder in _holders(op):
                _cast_operands(holder, op)


def _write_type(x: SSAValue, known: Inference) -> None:
    value = known.get(x)
    users = (use.operation for use in x.uses)
    is_pinned = any(crosses_a_region(op) and not isinstance(op, ControlOp) for op in users)
    is_tensor = isinstance(x.type, ValueTensorType) and isinstance(value, TensorMeta)
    if is_tensor and type_of(value) != x.type and not is_pinned:
        known[Rewriter.replace_value_with_new_type(x, type_of(value))] = value


def _holders(op: Operation) -> list[Operation]:
    """The ops whose last operands become the results of `op`."""
    ends = [block.last_op for block in own_blocks(op) if isinstance(block.last_op, EndOp)]
    return [op, *ends] if isinstance(op, LoopOp) else [*ends]


def _cast_operands(holder: Operation, op: Operation) -> None:
    builder = TorchBuilder.before(holder)
    for n, type_ in enumerate(op.result_types, len(holder.operands) - len(op.results)):
        holder.operands[n] = builder.cast(holder.operands[n], type_)


def _inline(side: Block, op: IfOp, known: Inference) -> None:
    end = side.last_op
    assert end is not None
    values = list(end.operands)
    Rewriter.erase_op(end)
    Rewriter.inline_block(side, InsertPoint.before(op))
    builder = TorchBuilder.before(op)
    for result in op.results:
        _write_type(result, known)
    Rewriter.replace_op(op, [], list(map(builder.cast, values, op.result_types)))
