"""torchvision's `heatmaps_to_keypoints` for all boxes at once. Its loop becomes one op."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS


def _fake_peaks(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    return maps.new_empty(maps.shape[:2]), sizes.new_empty(maps.shape[:2])


def _eager_peaks(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    values, positions = _fake_peaks(maps, sizes)
    for n, size in enumerate(sizes.tolist()):
        resized = F.interpolate(maps[n, :, None], size, mode="bicubic")
        values[n], positions[n] = resized.flatten(1).max(1)
    return values, positions


TWINS.define("resized_peaks(Tensor maps, Tensor sizes) -> (Tensor, Tensor)")
TWINS.impl("resized_peaks", _eager_peaks, "CPU")
TWINS.impl("resized_peaks", _fake_peaks, "Meta")


def heatmaps_to_keypoints(original: Any, maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    extents = (rois[:, 2:4] - rois[:, :2]).clamp(min=1)
    pixels = extents.ceil().long()
    scores, positions = torch.ops.torchloom.resized_peaks(maps, pixels.flip(1))
    places = torch.stack([positions % pixels[:, :1], positions // pixels[:, :1]], 1)
    points = ((places.float() + 0.5) * (extents / pixels)[..., None] + rois[:, :2, None]).float()
    return F.pad(points, (0, 0, 0, 1), value=1).permute(0, 2, 1), scores.float()


def resize_keypoints(original: Any, keypoints: Tensor, original_size: Any, new_size: Any) -> Tensor:
    """Without its writes, to remove which PyTorch would trace the whole model again."""

    def size(n: Any) -> Tensor:
        return torch.tensor(n, dtype=torch.float32, device=keypoints.device)

    down, across = (size(new) / size(old) for new, old in zip(new_size, original_size))
    column = torch.arange(keypoints.shape[-1], device=keypoints.device)
    ratios = torch.where(column == 0, across, torch.where(column == 1, down, 1))
    return (keypoints * ratios).to(keypoints.dtype)
