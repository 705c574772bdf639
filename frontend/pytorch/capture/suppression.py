"""Captures torchvision's `batched_nms` as one op, whatever the number of boxes.

Its Python takes one of two ways by that number, and they can keep different boxes. The op takes the
number at which the installed torchvision changes from one to the other, on that device.
"""

import sys
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS
from torchloom.frontend.pytorch.capture.vision import diverted

_MODULE = "torchvision.ops.boxes"
_COUNTS = range(1, 1 << 31)


def _most_shifted(original: FunctionType, device: torch.device) -> int:
    """Found by asking a copy of the function, in which each way only gives its name."""
    ways = {"_batched_nms_coordinate_trick": lambda *_: 0, "_batched_nms_vanilla": lambda *_: 1}
    quiet = {"_log_api_usage_once": lambda _: None}
    way_of = FunctionType(original.__code__, original.__globals__ | ways | quiet)

    def way_for(count: int) -> Any:
        return way_of(SimpleNamespace(numel=lambda: 4 * count, device=device), None, None, None)

    return bisect(_COUNTS, 0, key=way_for)


def _as_one_op(
    original: FunctionType, boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float
) -> Any:
    if torch.is_autocast_enabled(scores.device.type):  # As `nms` does. The op widens the boxes.
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return torch.ops.torchloom.batched_nms(
        boxes, scores, idxs, iou_threshold, _most_shifted(original, boxes.device)
    )


def _eager(boxes: Tensor, scores: Tensor, idxs: Tensor, threshold: float, most: int) -> Any:
    module = sys.modules[_MODULE]
    way = "coordinate_trick" if len(boxes) <= most else "vanilla"
    return getattr(module, f"_batched_nms_{way}")(boxes, scores, idxs, threshold)


def _fake(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


TWINS.define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, int most_shifted)"
    " -> Tensor"
)
for _key in ("CPU", "CUDA"):
    TWINS.impl("batched_nms", _eager, _key)
torch.library.register_fake("torchloom::batched_nms", _fake, lib=TWINS)


@contextmanager
def whole_batched_nms() -> Iterator[None]:
    """Does nothing unless the user has imported torchvision."""
    function = getattr(sys.modules.get(_MODULE), "batched_nms", None)
    with diverted(function, _as_one_op) if function else nullcontext():
        yield
