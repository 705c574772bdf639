"""Suppression of boxes that overlap."""

from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOAT64
from torchloom.shape_lib.meta import TensorMeta, require_shape, rule
from torchloom.shape_lib.symbolic import Dim, Float


def count_of_boxes(boxes: TensorMeta, **one_for_each: TensorMeta) -> Dim:
    boxes.require_dtype(FLOAT32, FLOAT64, name="boxes")
    count, _ = boxes.with_rank(2, name="boxes")
    require_shape(boxes.dims, (count, 4), "boxes")
    for name, x in one_for_each.items():
        require_shape(x.with_rank(1, name=name), (count,), name)
    return count


@rule("torchloom.suppress")
def suppress(boxes: TensorMeta, groups: TensorMeta, threshold: Float, limit: Dim) -> TensorMeta:
    """Which boxes a `loom.suppress` keeps. They come in order, and each row has two corners."""
    return TensorMeta((count_of_boxes(boxes, groups=groups),), BOOL)
