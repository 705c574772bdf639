"""Times detectors and their ops against torchvision and ONNX Runtime.

All use as many threads as the process has cores. For one thread, start it with `taskset -c 0`.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import detectors
import torch
from checks import is_near, require_eagers_answer
from contenders import THREADS, Call, Inputs, eager, loom, onnxruntime
from skimage import data
from timing import median_times
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchvision import ops

import torchloom

IMAGE_SIZE = torch.tensor([1088.0, 800.0])  # width and height


def proposals(count: int) -> Tensor:
    """Boxes in the image, whose sides are spread evenly in scale from 32 to 512 pixels."""
    sides = 2 ** (5.5 + 3 * torch.rand(count, 1) + torch.rand(count, 2) - 0.5)
    corners = torch.rand(count, 2) * (IMAGE_SIZE - sides)
    return torch.cat([corners, corners + sides], 1)


def on_regions(pool: nn.Module, channels: int = 256, stride: int = 16) -> tuple[nn.Module, Inputs]:
    width, height = (IMAGE_SIZE // stride).int().tolist()
    rois = torch.cat([torch.zeros(1000, 1), proposals(1000)], 1)
    return pool, (torch.randn(1, channels, height, width), rois)


def roi_align(size: int, ratio: int, stride: int = 16) -> tuple[nn.Module, Inputs]:
    return on_regions(ops.RoIAlign(size, 1 / stride, ratio, aligned=True), stride=stride)


def deformable(channels: int, side: int, offset_groups: int = 1) -> tuple[nn.Module, Inputs]:
    x, offset, mask = (
        torch.randn(1, depth, side, side)
        for depth in (channels, 18 * offset_groups, 9 * offset_groups)
    )
    return ops.DeformConv2d(channels, channels, 3, padding=1), (x, 2 * offset, mask.sigmoid())


class Suppress(nn.Module):
    def forward(self, boxes: Tensor, scores: Tensor, classes: Tensor | None = None) -> Any:
        if classes is None:
            return ops.nms(boxes, scores, 0.5)
        return ops.batched_nms(boxes, scores, classes, 0.5)


def suppression(count: int, objects: int, classes: int = 0) -> tuple[nn.Module, Inputs]:
    """Each box lies near one of the objects. No two scores tie."""
    boxes = proposals(objects)[torch.arange(count) % objects]
    boxes += 0.04 * torch.randn(count, 4) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    labels = [torch.randint(classes, (count,))] if classes else []
    return Suppress(), (boxes, torch.randperm(count) / count, *labels)


WORKLOADS: dict[str, Callable[[], tuple[nn.Module, Inputs]]] = {
    "roi_align_7": partial(roi_align, 7, 2),
    "roi_align_14": partial(roi_align, 14, 2),
    "roi_align_7_adaptive": partial(roi_align, 7, 0),
    "roi_align_14_adaptive": partial(roi_align, 14, 0),
    "roi_align_7_large_map": partial(roi_align, 7, 2, stride=4),
    "roi_pool_7": lambda: on_regions(ops.RoIPool(7, 1 / 16)),
    "ps_roi_align_7": lambda: on_regions(ops.PSRoIAlign(7, 1 / 16, 2), channels=490),
    "ps_roi_pool_7": lambda: on_regions(ops.PSRoIPool(7, 1 / 16), channels=490),
    "deform_conv2d": partial(deformable, 256, 50),
    "deform_conv2d_offset_groups": partial(deformable, 64, 96, offset_groups=8),
    "nms_10_objects": partial(suppression, 5000, 10),
    "nms_100_objects": partial(suppression, 5000, 100),
    "nms_scattered": partial(suppression, 5000, 5000),
    "batched_nms_5_levels": partial(suppression, 4500, 1000, 5),
    "batched_nms_90_classes": partial(suppression, 27_000, 3000, 90),
}

_MODELS = {
    "ssdlite": "ssdlite320_mobilenet_v3_large",
    "faster_rcnn": "fasterrcnn_mobilenet_v3_large_320_fpn",
}
# Each with torchvision's name, whether we compile its ONNX export, and whether it takes any size.
DETECTORS = {
    name + "_onnx" * is_onnx + "_dynamic" * is_dynamic: (model, is_onnx, is_dynamic)
    for name, model in _MODELS.items()
    for is_onnx in (False, True)
    for is_dynamic in (False, True)
}


def peers(module: nn.Module, inputs: Inputs) -> dict[str, Call]:
    """Torchvision, and ONNX Runtime if it can run the module and gives the same answer."""
    calls = {"torchvision": eager(module, inputs)}
    try:
        session = onnxruntime(module, inputs)
    except Exception:  # Neither the exporter nor the runtime has one class for its refusals.
        return calls
    return calls | ({"onnxruntime": session} if is_near(session(), module(*inputs)) else {})


def calls_of_op(name: str) -> dict[str, Call]:
    torch.manual_seed(0)
    module, inputs = WORKLOADS[name]()
    ours = loom(module, inputs)
    require_eagers_answer(name, ours(), module(*inputs))
    return {"ours": ours, **peers(module, inputs)}


def comparable(found: dict[str, Tensor]) -> list[Tensor]:
    """The scores as given, and all by class and place: rounding orders scores that nearly tie."""
    order = (found["labels"].double() * 1e4 + found["boxes"].double().sum(1)).argsort()
    return [found["scores"], *(x[order] for x in found.values())]


def calls_of_detector(name: str) -> dict[str, Call]:
    """From a photo to its boxes. An export would resize a 400x600 photo to one pixel less."""
    images = [(torch.from_numpy(data.chelsea()).permute(2, 0, 1) / 255).contiguous()]
    constructor, is_onnx, is_dynamic = DETECTORS[name]
    model = detectors.detector(constructor, *images)
    sizes = ([dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)],) if is_dynamic else None
    [expected] = model(images)
    graph = detectors.exported(model, images[0], is_dynamic)
    if is_onnx:
        ours = detectors.from_onnx(graph, *images)
    else:
        ours = partial(torchloom.compile(model, (images,), dynamic_shapes=sizes), images)
    found = dict(zip(expected, tree_leaves(ours()), strict=True))
    require_eagers_answer(name, comparable(found), comparable(expected), is_network=True)
    calls = {"ours": ours, "torchvision": partial(model, images)}
    session = detectors.onnxruntime(graph, *images)
    return calls | ({"onnxruntime": session} if is_near(session(), expected) else {})


def row(name: str) -> str:
    times = median_times(calls_of_detector(name) if name in DETECTORS else calls_of_op(name))
    ratios = (
        f"{times[peer] / times['ours']:.1f}x" if peer in times else "-"
        for peer in ("torchvision", "onnxruntime")
    )
    return f"| {name} | {times['ours'] * 1e3:.2f} | {' | '.join(ratios)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*WORKLOADS, *DETECTORS]
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"no such workloads: {', '.join(unknown)}")
    os.environ["TORCHLOOM_CACHE_BYTES"] = "0"
    torch.set_num_threads(THREADS)
    print(f"| Threads: {THREADS} | Ours, ms | Times torchvision's speed | Times ONNX Runtime's |")
    print("|---" * 4 + "|")
    with torch.no_grad():
        for name in names:
            print(row(name), flush=True)


if __name__ == "__main__":
    main()
