"""torchvision's `paste_masks_in_image` for all boxes at once: each pixel reads its own mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchloom.base.torch_internals import assert_on_data


def _slice(start: Tensor, stop: Tensor, size: Any) -> tuple[Tensor, Tensor]:
    """The first index and the length of Python's `[start:stop]`."""
    first, end = (
        torch.where(n < 0, n + size, n).clamp(min=0).clamp(max=size) for n in (start, stop)
    )
    return first, (end - first).clamp(min=0)


def _pasted_along(masks: Tensor, axis: int, low: Tensor, high: Tensor, size: Any) -> Tensor:
    """Resizes each mask to the pixels from `low` to `high`, of an axis that has `size`."""
    low, high, side = low[:, None], high[:, None], masks.shape[axis]
    extent = (high - low + 1).clamp(min=1)
    start, stop = low.clamp(min=0), (high + 1).clamp(max=size)
    first, length = _slice(start, stop, size)
    skipped, offered = _slice(start - low, stop - low, extent)
    fits = (offered == length) | (offered == 1)
    assert_on_data(fits.all(), "paste_masks_in_image: a box lies wholly outside the image")

    offset = torch.arange(size, device=masks.device) - first
    pixel = skipped + torch.minimum(offset, offered - 1)
    dtype = torch.float64 if masks.dtype == torch.float64 else torch.float32
    scale = torch.full_like(extent, side, dtype=dtype) / extent
    source = (scale * (pixel.to(dtype) + 0.5) - 0.5).clamp(min=0)
    before = source.clamp(max=side - 1).long()
    after = (before + (extent != side)).clamp(max=side - 1)
    share = (source - before).clamp(0, 1)

    def spread(x: Tensor) -> Tensor:
        return x.unsqueeze(3 - axis)

    def read(index: Tensor) -> Tensor:
        shape = [size if n == axis else length for n, length in enumerate(masks.shape)]
        return masks.gather(axis, spread(index).expand(shape))

    blend = spread(1 - share) * read(before) + spread(share) * read(after)
    return torch.where(spread((offset >= 0) & (offset < length)), blend, 0)


def paste_masks(
    original: Any, masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1
) -> Tensor:
    # A box grows as its mask does.
    growth = (masks.shape[-1] + 2 * padding) / masks.shape[-1]
    centers, halves = (boxes[:, 2:4] + boxes[:, :2]) * 0.5, (boxes[:, 2:4] - boxes[:, :2]) * 0.5
    low, high = (centers - halves * growth).long(), (centers + halves * growth).long()
    pasted, (height, width) = F.pad(masks[:, 0], (padding,) * 4), img_shape
    pasted = _pasted_along(pasted, 2, low[:, 0], high[:, 0], width)
    pasted = _pasted_along(pasted, 1, low[:, 1], high[:, 1], height)
    return pasted[:, None].to(masks.dtype)
