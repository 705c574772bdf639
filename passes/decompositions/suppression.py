"""torchvision's non-maximum suppression: a sort, a greedy pass, and the positions that are left."""

from typing import Any

from torchloom.dialects.shorthands import Ops, converted, filled, rows
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import BOOL, INT32
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.rules.suppression import count_of_boxes
from torchloom.shape_lib.symbolic import Dim, Float, choose, surely


def _by_score(ops: Ops, boxes: TensorMeta, scores: TensorMeta) -> Any:
    message = f"scores must be {boxes.dtype} as the boxes are, but are {scores.dtype}"
    require(scores.dtype is boxes.dtype, message)
    return ops("argsort", scores, 0, True)


@decomposes("torchvision.nms", gpu_lacks=True)
def nms(ops: Ops, boxes: TensorMeta, scores: TensorMeta, threshold: Float) -> Any:
    count, order = count_of_boxes(boxes, scores=scores), _by_score(ops, boxes, scores)
    one_group = filled(ops, order.dims, 0, INT32)
    is_kept = ops("torchloom.suppress", rows(ops, boxes, order), one_group, threshold, count)
    return ops("masked_select", order, is_kept)


def _widened(ops: Ops, boxes: TensorMeta) -> Any:
    """Under autocast, boxes of 16 bits are shifted as they are, and only then become float32."""
    return converted(ops, boxes, boxes.dtype and boxes.dtype.widened)


def _shifted(ops: Ops, boxes: TensorMeta, classes: TensorMeta) -> Any:
    """Each class is moved along the diagonal. Boxes with negative coordinates may still meet."""
    step = ops("add.Scalar", ops("torchloom.amax", boxes, [0, 1], False), 1, 1)
    offsets = ops("mul.Tensor", converted(ops, classes, boxes.dtype), step)
    return _widened(ops, ops("add.Tensor", boxes, ops("unsqueeze", offsets, 1), 1))


@decomposes("torchloom.batched_nms")
def batched_nms(
    ops: Ops,
    boxes: TensorMeta,
    scores: TensorMeta,
    classes: TensorMeta,
    threshold: Float,
    most_shifted: Dim,
) -> Any:
    """torchvision shifts up to `most_shifted` boxes apart, and takes more class by class."""
    narrow, boxes = boxes, _widened(ops, boxes)
    count = count_of_boxes(boxes, scores=scores, idxs=classes)
    if surely(count <= most_shifted):
        return nms(ops, _shifted(ops, narrow, classes), scores, threshold)
    if not surely(count > most_shifted):
        is_few = filled(ops, [], choose(count <= most_shifted, 1, 0), BOOL)
        boxes = ops("where.self", is_few, _shifted(ops, narrow, classes), boxes)
        classes = ops("where.self", is_few, filled(ops, [], 0, classes.dtype), classes)
    order = _by_score(ops, boxes, scores)
    groups, ranks = ops("sort", rows(ops, classes, order), 0, False)
    grouped = rows(ops, boxes, rows(ops, order, ranks))
    is_kept = ops("torchloom.suppress", grouped, groups, threshold, count)
    is_kept = ops("logical_and", is_kept, ops("eq.Tensor", groups, groups))  # NaN is no class.
    return ops("masked_select", order, ops("scatter.src", is_kept, 0, ranks, is_kept))
