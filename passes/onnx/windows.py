"""ONNX's description of the windows of convolutions and pools."""

from collections.abc import Sequence
from typing import Literal

from torchloom.shape_lib.meta import require, require_at_least, require_entries
from torchloom.shape_lib.symbolic import Dim, ceil_div, maximum
from torchloom.shape_lib.windows import Window

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Dims = Sequence[Dim]


def listed(values: Dims | None, count: int, name: str, least: int) -> Dims:
    """Checks that an attribute has `count` entries of at least `least`, which is the default."""
    values = values or [least] * count
    require_entries(values, count, name)
    require_at_least(values, least, name)
    return values


def halves(total: Dim, auto_pad: AutoPad) -> tuple[Dim, Dim]:
    """The padding before and after an axis."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def windows_of(
    sizes: Dims,
    kernel: Dims,
    strides: Dims | None,
    pads: Dims | None,
    dilations: Dims | None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
) -> list[Window]:
    rank = len(sizes)
    pads = listed(pads, 2 * rank, "pads", 0)
    require(auto_pad == "NOTSET" or not any(pads), f"pads cannot be given with {auto_pad}")
    columns = zip(
        listed(kernel, rank, "kernel_shape", 1),
        listed(strides, rank, "strides", 1),
        pads[:rank],
        pads[rank:],
        listed(dilations, rank, "dilations", 1),
    )
    windows = [Window(*column, ceil_mode and auto_pad == "NOTSET") for column in columns]
    if not auto_pad.startswith("SAME"):
        return windows
    return [_keeping_size(size, window, auto_pad) for size, window in zip(sizes, windows)]


def _keeping_size(size: Dim, window: Window, auto_pad: AutoPad) -> Window:
    covered = (ceil_div(size, window.stride) - 1) * window.stride + window.extent
    before, after = halves(maximum(covered - size, 0), auto_pad)
    return window._replace(before=before, after=after)
