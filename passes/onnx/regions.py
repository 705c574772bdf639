"""Pools over regions of a map, as torchvision's ops. Coordinates are never in 16 bits."""

from typing import Literal

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Ints, OnnxOps, Tensor
from torchloom.shape_lib.meta import require, require_entries, require_shape


@converts("RoiAlign")
def roi_align(
    ops: OnnxOps,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    /,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    require(sampling_ratio >= 0, f"sampling_ratio must not be negative, but is {sampling_ratio}")
    count, _ = boxes.with_rank(2, name="rois")
    require_shape(boxes.shape, [count, 4], "rois")
    require_shape(images.shape, [count], "batch_indices")
    default = "half_pixel" if ops.opset >= 16 else "output_half_pixel"
    aligned = (coordinate_transformation_mode or default) == "half_pixel"
    boxes = ops.widened(boxes)
    rois = ops("cat", [ops("unsqueeze", ops.cast(images, boxes.dtype), 1), boxes], 1)
    target = "torchvision.roi_align" if mode == "avg" else "torchloom.roi_align_max"
    options = spatial_scale, output_height, output_width, sampling_ratio, aligned
    return ops.cast(ops(target, ops.widened(x), rois, *options), x.dtype)


@converts("MaxRoiPool")
def max_roi_pool(
    ops: OnnxOps, x: Tensor, rois: Tensor, /, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Tensor:
    require_entries(pooled_shape, 2, "pooled_shape")
    inputs = ops.widened(x), ops.widened(rois)
    pooled, _ = ops.apply("torchvision.roi_pool", *inputs, spatial_scale, *pooled_shape)
    return ops.cast(pooled, x.dtype)
