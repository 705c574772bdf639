"""NonMaxSuppression. The candidates of all images and classes go through as one list."""

import math

from torchloom.passes.decompositions.suppression import rows
from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Flag, OnnxOps, Tensor
from torchloom.shape_lib.dtypes import FLOAT32, INT64
from torchloom.shape_lib.meta import require, require_shape
from torchloom.shape_lib.symbolic import Dim, all_of, less, maximum, product


def _corners(ops: OnnxOps, boxes: Tensor, is_centered: bool) -> Tensor:
    """The least corner and then the greatest, from a center and a size or from any two corners."""
    first, second = (ops("slice.Tensor", boxes, 1, n, n + 2, 1) for n in (0, 2))
    if is_centered:
        half = ops("mul.Scalar", second, 0.5)
        return ops("cat", [ops(end, first, half, 1) for end in ("sub.Tensor", "add.Tensor")], 1)
    return ops("cat", [ops(end, first, second) for end in ("minimum", "maximum")], 1)


def _divided(ops: OnnxOps, x: Tensor, size: Dim) -> tuple[Tensor, Tensor]:
    """The quotient and the remainder. If `size` is 0, `x` is empty."""
    quotient = ops("div.Scalar_mode", x, maximum(size, 1), "trunc")
    return quotient, ops("sub.Tensor", x, ops("mul.Scalar", quotient, size), 1)


@converts("NonMaxSuppression")
def non_max_suppression(
    ops: OnnxOps,
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    /,
    *,
    center_point_box: Flag = 0,
) -> Tensor:
    images, classes, count = scores.with_rank(3, name="scores")
    require_shape(boxes.shape, (images, count, 4), "boxes")
    boxes.require_dtype(FLOAT32, name="boxes")
    scores.require_dtype(FLOAT32, name="scores")
    if max_output_boxes_per_class is None:
        return ops.full([0, 3], 0, INT64)
    max_output_boxes_per_class.require_dtype(INT64, name="max_output_boxes_per_class")
    limit = ops.number(max_output_boxes_per_class)
    threshold = 0.0 if iou_threshold is None else ops.number(ops.cast(iou_threshold, FLOAT32))
    below, above = math.nextafter(0, -1), math.nextafter(1, 2)  # NaN fails a strict comparison.
    is_share = all_of(less(below, threshold), less(threshold, above))
    require(is_share, "iou_threshold must be from 0 to 1")

    scores = ops("view", scores, [product(scores.shape)])
    if score_threshold is None:
        candidates = ops("argsort", scores, 0, True)
    else:
        [high] = ops.apply("where", ops("gt.Tensor", scores, ops("view", score_threshold, [])))
        candidates = rows(ops, high, ops("argsort", rows(ops, scores, high), 0, True))
    if images * classes != 1:
        by_group = ops("argsort", _divided(ops, candidates, count)[0], 0, False)
        candidates = rows(ops, candidates, by_group)

    groups, box = _divided(ops, candidates, count)
    image, label = _divided(ops, groups, classes)
    corners = _corners(ops, ops("view", boxes, [images * count, 4]), bool(center_point_box))
    chosen = rows(ops, corners, ops("add.Tensor", box, image, count))
    [kept] = ops.apply("where", ops("torchloom.suppress", chosen, groups, threshold, limit))
    return ops("stack", [rows(ops, column, kept) for column in (image, label, box)], 1)
