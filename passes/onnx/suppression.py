"""NonMaxSuppression. The candidates of all images and classes go through as one list.

A candidate is a position among all the scores. Each class of each image is a group.
"""

import math
from typing import Any, cast

from torchloom.dialects.shorthands import flat, rows
from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Flag, OnnxOps, Tensor
from torchloom.shape_lib.dtypes import FLOAT32, INT64
from torchloom.shape_lib.meta import require, require_shape
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    all_of,
    clamp,
    less,
    maximum,
    minimum,
    surely,
)

_NO_LIMIT = 2**31 - 1  # Exporters write at least this for a limit that they do not want.
_SPARE = 64  # candidates in the first round, besides twice the limit
_GROWTH = 8  # from one round to the next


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


class _Suppression:
    """Finds the candidates that are kept: group by group, and each group's best first."""

    def __init__(
        self, ops: OnnxOps, corners: Tensor, scores: Tensor, threshold: Float, limit: Dim
    ) -> None:
        self.ops, self.corners, self.threshold, self.limit = ops, corners, threshold, limit
        images, self.classes, self.count = scores.shape
        self.groups = images * self.classes
        self.scores = ops("view", scores, [self.groups, self.count])
        self.first_round = 2 * clamp(limit, 0, self.count) + _SPARE
        self.sorts_all = surely(2 * maximum(limit, 0) + _SPARE >= minimum(self.count, _NO_LIMIT))

    def coordinates(self, candidates: Tensor) -> list[Tensor]:
        """The image, the class and the box."""
        groups, box = _divided(self.ops, candidates, self.count)
        return [*_divided(self.ops, groups, self.classes), box]

    def of_all(self) -> Tensor:
        if self.sorts_all:
            return self._kept(self._best(self.scores, self.count))
        return self._in_rounds(self.scores, self.ops.full([self.groups], self.count, INT64))

    def of_those_above(self, least: Tensor) -> Tensor:
        ops, is_high = self.ops, self.ops("gt.Tensor", self.scores, least)
        if self.sorts_all:
            return self._kept(self._sorted(is_high))
        counts = ops("sum.dim_IntList", is_high, [1], False, None)
        is_nan = ops("isnan", self.scores)  # It would sort first.
        scores = ops("masked_fill.Scalar", self.scores, is_nan, -math.inf)
        [kept] = ops.branch(
            ops.number(ops("sum", counts, None)) <= self.groups * self.first_round,
            lambda: [self._kept(self._sorted(is_high))],
            lambda: [self._in_rounds(scores, counts)],
        )
        return cast(Tensor, kept)

    def _sorted(self, is_candidate: Tensor) -> Tensor:
        ops = self.ops
        [found] = ops.apply("where", flat(ops, is_candidate))
        found = rows(ops, found, ops("argsort", rows(ops, flat(ops, self.scores), found), 0, True))
        if self.groups != 1:
            found = rows(ops, found, ops("argsort", _divided(ops, found, self.count)[0], 0, False))
        return cast(Tensor, found)

    def _best(self, scores: Tensor, k: Dim) -> Tensor:
        ops, (_, best) = self.ops, self.ops.apply("topk", scores, k, 1, True, True)
        groups = ops("unsqueeze", ops.arange(0, self.groups), 1)
        return ops("view", ops("add.Tensor", best, groups, self.count), [self.groups * k])

    def _which_stand(self, candidates: Tensor) -> Tensor:
        ops, (image, _, box) = self.ops, self.coordinates(candidates)
        boxes = rows(ops, self.corners, ops("add.Tensor", box, image, self.count))
        groups, _ = _divided(ops, candidates, self.count)
        return ops("torchloom.suppress", boxes, groups, self.threshold, self.limit)

    def _kept(self, candidates: Tensor) -> Tensor:
        return self.ops("masked_select", candidates, self._which_stand(candidates))

    def _in_rounds(self, scores: Tensor, counts: Tensor) -> Tensor:
        """Sorts only the best few, and starts again with more while a group is not finished.

        Of each group, only the `counts` best may be kept.
        """
        ops = self.ops

        def one_round(_: Dim, wanted: Dim, earlier: Tensor) -> list[Any]:
            candidates = self._best(scores, k := clamp(wanted, 0, self.count))
            stands = ops("view", self._which_stand(candidates), [self.groups, k])
            is_counted = ops("lt.Tensor", ops.arange(0, k), ops("unsqueeze", counts, 1))
            stands = ops("logical_and", stands, is_counted)
            has_room = ops(
                "lt.Scalar", ops("sum.dim_IntList", stands, [1], False, None), self.limit
            )
            goes_on = ops("any", ops("logical_and", has_room, ops("gt.Scalar", counts, k)))
            kept = ops("masked_select", candidates, flat(ops, stands))
            return [ops.number(goes_on), k * _GROWTH, kept]

        _, kept = ops.loop(_NO_LIMIT, True, [self.first_round, ops.full([0], 0, INT64)], one_round)
        return cast(Tensor, kept)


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
    images, _, count = scores.with_rank(3, name="scores")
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

    corners = _corners(ops, ops("view", boxes, [images * count, 4]), bool(center_point_box))
    suppression = _Suppression(ops, corners, scores, threshold, limit)
    if score_threshold is None:
        kept = suppression.of_all()
    else:
        kept = suppression.of_those_above(ops("view", score_threshold, []))
    return ops("stack", suppression.coordinates(kept), 1)
