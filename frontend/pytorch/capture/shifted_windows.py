"""Gives torchvision's Swin one path for all sizes.

It shifts its windows only along an axis that has several. That is a branch for each axis and stage,
and so 25 traces. Here the shift is a formula, and torchvision attends to one window at a time.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchloom.frontend.pytorch.capture.vision import diverted

_APART = -100.0  # what torchvision adds to the score of two pixels that are no neighbours


def size_generic_swin() -> AbstractContextManager[None]:
    module = sys.modules.get("torchvision.models.swin_transformer")
    return diverted(module.shifted_window_attention, _attention) if module else nullcontext()


def _attention(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = signature(original).bind(*args, **kwargs)
    given = call.arguments
    x, window, wanted = given["input"], given["window_size"], given["shift_size"]
    batch, *sizes, _ = x.shape
    is_usual = len(sizes) == 2 and all(0 <= n < k for n, k in zip(wanted, window))
    if not is_usual or not any(isinstance(n, torch.SymInt) for n in sizes):
        return original(*args, **kwargs)
    counts = [(n + k - 1) // k for n, k in zip(sizes, window)]
    padded = [count * k for count, k in zip(counts, window)]
    shifts = [n and torch.sym_min(n, size - k) for n, size, k in zip(wanted, padded, window)]
    x = F.pad(x, (0, 0, 0, padded[1] - sizes[1], 0, padded[0] - sizes[0]))
    if any(wanted):
        x = x.roll([-n for n in shifts], (1, 2))
        mask = _mask(x, counts, window, shifts).expand(batch, -1, -1, -1).flatten(0, 1)
        given["relative_position_bias"] = given["relative_position_bias"] + mask[:, None]
    given["input"], given["shift_size"] = _in_windows(x, counts, window), [0, 0]
    y = original(*call.args, **call.kwargs).unflatten(0, (batch, *counts))
    y = y.transpose(2, 3).reshape(batch, *padded, y.shape[-1])
    y = y.roll(shifts, (1, 2)) if any(wanted) else y
    return y.narrow(1, 0, sizes[0]).narrow(2, 0, sizes[1]).contiguous()


def _in_windows(x: Tensor, counts: Any, window: Any) -> Tensor:
    grid = x.reshape(x.shape[0], counts[0], window[0], counts[1], window[1], x.shape[3])
    return grid.transpose(2, 3).flatten(0, 2)


def _mask(x: Tensor, counts: Any, window: Any, shifts: Any) -> Tensor:
    """For each window, it keeps the pixels that have wrapped around apart from the others."""
    rows, columns = (
        (torch.arange(size, device=x.device) >= size - shift).to(torch.uint8)
        for size, shift in zip(x.shape[1:3], shifts)
    )
    parts = _in_windows((rows[:, None] * 2 + columns)[None, :, :, None], counts, window).flatten(1)
    return (parts[:, None] != parts[:, :, None]).to(x.dtype) * _APART
