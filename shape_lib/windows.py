"""Sliding windows, as pools, convolutions and `unfold` describe them."""

from collections.abc import Sequence
from typing import NamedTuple

from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import per_axis, require, require_at_least
from torchloom.shape_lib.symbolic import Dim, ceil_div, minimum


class Window(NamedTuple):
    """A window along one axis, which is padded by `before` and `after`."""

    size: Dim
    stride: Dim = 1
    before: Dim = 0
    after: Dim = 0
    dilation: Dim = 1
    ceil_mode: bool = False

    @property
    def extent(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def position(self, output: Dim, tap: Dim = 0) -> Dim:
        """Where a tap lies in the unpadded input; it may be outside."""
        return output * self.stride - self.before + tap * self.dilation


def pooled_size(size: Dim, window: Window) -> Dim:
    """Number of window positions along one axis."""
    span = size + window.before + window.after - window.extent
    if not window.ceil_mode:
        return span // window.stride + 1
    count = ceil_div(span, window.stride) + 1
    # A last window that would start in the trailing padding is dropped.
    return minimum(count, ceil_div(size + window.before, window.stride))


def read_windows(
    rank: int,
    kernel_size: Sequence[Dim],
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    dilation: Sequence[Dim] = (1,),
    ceil_mode: bool = False,
) -> list[Window]:
    """Checks and expands PyTorch's list arguments. An empty stride is the kernel's size."""

    def read(values: Sequence[Dim], name: str, least: int) -> Shape:
        require_at_least(values, least, name)
        return per_axis(values, rank, name)

    sizes = read(kernel_size, "kernel_size", 1)
    strides = read(stride or kernel_size, "stride", 1)
    # torch-mlir's ONNX path lists the padding before each axis, then the padding after.
    pads = tuple(padding) if len(padding) == 2 * rank else None
    require_at_least(padding, 0, "padding")
    pads = pads or per_axis(padding, rank, "padding") * 2
    columns = zip(sizes, strides, pads[:rank], pads[rank:], read(dilation, "dilation", 1))
    return [Window(*column, bool(ceil_mode)) for column in columns]


def pooled_sizes(sizes: Shape, windows: Sequence[Window]) -> Shape:
    counts = tuple(map(pooled_size, sizes, windows))
    for count in counts:
        require(
            count >= 1,
            f"kernel_size {[w.size for w in windows]} with dilation {[w.dilation for w in windows]}"
            f" and padding {[w.before for w in windows]} does not fit an input of {list(sizes)}",
        )
    return counts
