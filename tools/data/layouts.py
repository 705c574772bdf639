"""Which axes of a tensor are an image's rows, columns and channels."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

LAYOUTS = ("HW", "CHW", "HWC", "NCHW", "NHWC")
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels

Sizes = Sequence[int | None]


def size_of(axis: str, layout: str, sizes: Sizes) -> int | None:
    return sizes[layout.index(axis)] if axis in layout else 1


def possible_layouts(sizes: Sizes, chosen: str | None = None) -> list[str]:
    """The layouts in which a tensor of these sizes can hold one image.

    A `chosen` layout is the only one, unless it is for another rank.
    """
    return [
        layout
        for layout in ([chosen] if chosen and len(chosen) == len(sizes) else LAYOUTS)
        if len(layout) == len(sizes)
        and size_of("N", layout, sizes) in (1, None)
        and size_of("C", layout, sizes) in (*MODES, None)
    ]


def rearranged(x: NDArray[Any], old: str, new: str) -> NDArray[Any]:
    """Axes that only one of the two layouts has are of size 1."""
    axes = old + "".join(axis for axis in new if axis not in old)
    x = x.reshape(x.shape + (1,) * (len(axes) - x.ndim))
    order = [axes.index(axis) for axis in dict.fromkeys(new + old)]
    return x.transpose(order).reshape([x.shape[axis] for axis in order[: len(new)]])
