"""Forms of the few functions of torchvision's detectors that a trace cannot follow.

They loop over the boxes, ask whether there are any, or turn a size into a plain number. Each form
takes the original function first.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, sym_max, sym_min

from torchloom.base.torch_internals import current_tracer, outside_of_the_trace, patched
from torchloom.frontend.pytorch.capture.keypoints import heatmaps_to_keypoints, resize_keypoints
from torchloom.frontend.pytorch.capture.pasted_masks import paste_masks
from torchloom.frontend.pytorch.capture.vision import diverted
from torchloom.frontend.pytorch.layouts import hint


def _batch_images(
    original: Any, transform: Any, images: Sequence[Tensor], size_divisible: int = 32
) -> Tensor:
    channels, *plane = (reduce(sym_max, sizes) for sizes in zip(*(x.shape for x in images)))
    height, width = ((n + size_divisible - 1) // size_divisible * size_divisible for n in plane)

    def padded(x: Tensor) -> Tensor:
        margins = [0, width - x.shape[2], 0, height - x.shape[1], 0, channels - x.shape[0]]
        return F.pad(x.to(images[0].dtype), margins)

    return torch.stack(list(map(padded, images))).contiguous()


def _setup_scales(
    original: Any, features: Sequence[Tensor], image_shapes: Any, *args: Any, **kwargs: Any
) -> Any:
    """`MultiScaleRoIAlign` keeps the scales of its first call, which here is the example."""
    sizes = [list(map(hint, x.shape)) for x in features]
    shapes = [tuple(map(hint, shape)) for shape in image_shapes]
    with outside_of_the_trace():
        return original([torch.empty(n, device="meta") for n in sizes], shapes, *args, **kwargs)


def _multiscale_roi_align(
    original: Any,
    x_filtered: Sequence[Tensor],
    boxes: Sequence[Tensor],
    output_size: Any,
    sampling_ratio: int,
    scales: Any,
    mapper: Any,
) -> Any:
    """Gathers the levels' results once, where the original writes each into a copy of them all."""
    if len(x_filtered) == 1 or scales is None or mapper is None:
        return original(x_filtered, boxes, output_size, sampling_ratio, scales, mapper)
    poolers, first = sys.modules[original.__module__], x_filtered[0]
    regions, levels = poolers._convert_to_roi_format(boxes), mapper(boxes)
    # A box without a level, as with a negative area, gets the first row.
    pieces = [first.new_zeros(1, first.shape[1], *output_size)]
    rows, start = torch.zeros_like(levels), 0
    for level, (x, scale) in enumerate(zip(x_filtered, scales)):
        is_here = levels == level
        own = regions[is_here]
        pieces.append(poolers.roi_align(x, own, output_size, scale, sampling_ratio).to(first.dtype))
        rows, start = torch.where(is_here, start + is_here.cumsum(0), rows), start + own.shape[0]
    return torch.cat(pieces)[rows]


def _detections_of_regions(original: Any, heads: Any, *args: Any, **kwargs: Any) -> Any:
    """`decode` gives another shape if there are no boxes, which this caller never notices."""

    def decode(_: Any, coder: Any, codes: Tensor, boxes: Sequence[Tensor]) -> Any:
        return coder.decode_single(codes.flatten(1), torch.cat(list(boxes))).unflatten(1, (-1, 4))

    with patched(sys.modules["torchvision.models.detection._utils"].BoxCoder, "decode", decode):
        return original(heads, *args, **kwargs)


def _detections_of_ssd(
    original: Any, ssd: Any, head_outputs: Any, image_anchors: Any, image_shapes: Any
) -> list[dict[str, Tensor]]:
    """Ranks all classes together. The original's loop would give each class kernels of its own."""
    box_ops, detections = sys.modules["torchvision.ops.boxes"], []
    images = head_outputs["bbox_regression"], head_outputs["cls_logits"].softmax(-1)
    for codes, scores, anchors, shape in zip(*images, image_anchors, image_shapes):
        boxes = box_ops.clip_boxes_to_image(ssd.box_coder.decode_single(codes, anchors), shape)
        by_class = scores[:, 1:].T
        by_class = torch.where(by_class > ssd.score_thresh, by_class, -torch.inf)  # not NaN
        best, sources = by_class.topk(sym_min(ssd.topk_candidates, by_class.shape[1]))
        taken = torch.where(best > ssd.score_thresh)
        found = {"boxes": boxes[sources[taken]], "scores": best[taken], "labels": taken[0] + 1}
        kept = box_ops.batched_nms(*found.values(), ssd.nms_thresh)[: ssd.detections_per_img]
        detections.append({name: x[kept] for name, x in found.items()})
    return detections


_FORMS: dict[tuple[str, str], Callable[..., Any]] = {
    ("models.detection.transform", "GeneralizedRCNNTransform.batch_images"): _batch_images,
    ("models.detection.transform", "resize_keypoints"): resize_keypoints,
    ("models.detection.ssd", "SSD.postprocess_detections"): _detections_of_ssd,
    ("models.detection.roi_heads", "heatmaps_to_keypoints"): heatmaps_to_keypoints,
    ("models.detection.roi_heads", "RoIHeads.postprocess_detections"): _detections_of_regions,
    ("models.detection.roi_heads", "paste_masks_in_image"): paste_masks,
    ("ops.poolers", "_setup_scales"): _setup_scales,
    ("ops.poolers", "_multiscale_roi_align"): _multiscale_roi_align,
}


def _if_traced(form: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Other threads may be running the model."""
    return form(original, *args, **kwargs) if current_tracer() else original(*args, **kwargs)


@contextmanager
def traceable_detectors() -> Iterator[None]:
    """Does nothing unless the user has imported torchvision."""
    with ExitStack() as stack:
        for (path, name), form in _FORMS.items():
            if module := sys.modules.get(f"torchvision.{path}"):
                stack.enter_context(diverted(attrgetter(name)(module), partial(_if_traced, form)))
        yield
