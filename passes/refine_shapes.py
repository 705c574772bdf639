"""Shape refinement: `!torch.vtensor<*,f32>` becomes `!torch.vtensor<[1,64,8,8],f32>`."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from torchloom.dialects.functions import crosses_a_region, functions, nested_ops
from torchloom.dialects.torch_ops import TorchOp
from torchloom.dialects.torch_types import ValueTensorType
from torchloom.dialects.torch_values import any_value_of, type_of
from torchloom.passes.inference import Inference
from torchloom.shape_lib.meta import TensorMeta, checked_when_lowered


@dataclass(frozen=True)
class RefineShapes(ModulePass):
    """Checks each op's arguments, and puts all that is known of a tensor into its type."""

    name = "torch-refine-shapes"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        for function in functions(module):
            _refine(function)


def _refine(function: FuncOp) -> None:
    known = Inference(function)
    for op in nested_ops(function):
        if op.regions:
            arguments = (x for region in op.regions for block in region.blocks for x in block.args)
            known.update({x: any_value_of(x.type) for x in (*op.results, *arguments)})
        if not isinstance(op, TorchOp):
            continue
        with checked_when_lowered():
            values = known.visit(op)
        for result, value in zip(op.results, values):
            is_tensor = isinstance(result.type, ValueTensorType) and isinstance(value, TensorMeta)
            is_pinned = any(crosses_a_region(use.operation) for use in result.uses)
            if is_tensor and type_of(value) != result.type and not is_pinned:
                known[Rewriter.replace_value_with_new_type(result, type_of(value))] = value
    function.update_function_type()
