"""Ops that cut an image into patches."""

from collections.abc import Sequence

from torchloom.shape_lib.meta import TensorMeta, require, rule
from torchloom.shape_lib.symbolic import Dim, product
from torchloom.shape_lib.windows import Window, pooled_sizes, read_windows


def patch_windows(
    kernel_size: Sequence[Dim],
    dilation: Sequence[Dim],
    padding: Sequence[Dim],
    stride: Sequence[Dim],
) -> list[Window]:
    return read_windows(2, kernel_size, stride, padding, dilation)


@rule("im2col")
def im2col(x: TensorMeta, *window: Sequence[Dim]) -> TensorMeta:
    windows = patch_windows(*window)
    if x.shape is None:
        return x
    *batch, channels, height, width = x.with_rank(3, 4)
    for size in (channels, height, width):
        require(size >= 1, f"only the batch may be empty, but input has shape {list(x.shape)}")
    patches = product(pooled_sizes((height, width), windows))
    return TensorMeta((*batch, channels * product(w.size for w in windows), patches), x.dtype)
