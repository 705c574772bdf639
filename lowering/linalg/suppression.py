"""Suppression of boxes that overlap."""

from torchloom.dialects.builtin_types import INDEX
from torchloom.dialects.loom import SuppressOp
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.dtypes import FLOAT64
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Float


@lowers("torchloom.suppress")
def suppress(
    b: TensorBuilder, result: Ranked, boxes: Tensor, groups: Tensor, threshold: Float, limit: Dim
) -> Tensor:
    boxes = b.tabulate(Ranked((*result.shape, 4), boxes.dtype), lambda *i: boxes[i])
    groups = b.tabulate(Ranked(result.shape, groups.dtype), lambda i: groups[i])
    numbers, output = (b.value(threshold, FLOAT64), b.value(limit, INDEX)), b.empty(result)
    operands = [x.ssa for x in (boxes, groups, *numbers, output)]
    op = SuppressOp.create(operands=operands, result_types=[output.ssa.type])
    return b.adopt(b.add(op).results[0], result.shape)
