"""Control flow that is decided while converting."""

from collections.abc import Sequence

from xdsl.ir import Region

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import OnnxOps, Tensor
from torchloom.shape_lib.meta import require


@converts("If")
def branch(ops: OnnxOps, condition: Tensor, /, *, subgraphs: Sequence[Region]) -> Region:
    """The subgraph that takes the node's place."""
    require(len(subgraphs) == 2, "needs else_branch and then_branch")
    is_true = ops.number(condition)
    require(isinstance(is_true, bool), "the condition must follow from constants and static sizes")
    otherwise, then = subgraphs
    return then if is_true else otherwise
