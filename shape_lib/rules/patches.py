"""Ops that cut an image into patches, and that add patches up into an image."""

from collections.abc import Sequence

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import (
    TensorMeta,
    require,
    require_at_least,
    require_entries,
    require_filled,
    rule,
)
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.symbolic import Dim, equal, product
from torchloom.shape_lib.windows import Window, pooled_sizes, read_windows


def patch_windows(
    kernel_size: Sequence[Dim],
    dilation: Sequence[Dim],
    padding: Sequence[Dim],
    stride: Sequence[Dim],
) -> list[Window]:
    lists = {"kernel_size": kernel_size, "dilation": dilation, "padding": padding, "stride": stride}
    for name, values in lists.items():
        require_entries(values, 2, name)
    return read_windows(2, kernel_size, stride, padding, dilation)


@rule("im2col", layout=Layout.IM2COL)
def im2col(x: TensorMeta, *window: Sequence[Dim]) -> TensorMeta:
    x.require_dtype(*dtypes.FLOATS, dtypes.BOOL)
    windows = patch_windows(*window)
    if x.shape is None:
        return x
    *batch, channels, height, width = x.with_rank(3, 4)
    require_filled([channels, height, width], x.shape)
    patches = product(pooled_sizes((height, width), windows))
    return TensorMeta((*batch, channels * product(w.size for w in windows), patches), x.dtype)


@rule("col2im")
def col2im(x: TensorMeta, output_size: Sequence[Dim], *window: Sequence[Dim]) -> TensorMeta:
    x.require_dtype(*dtypes.FLOATS, dtypes.BOOL)
    require_entries(output_size, 2, "output_size")
    require_at_least(output_size, 0, "output_size")
    windows = patch_windows(*window)
    taps, grid = product(w.size for w in windows), pooled_sizes(tuple(output_size), windows)
    if x.shape is None:
        return x
    *batch, rows, patches = x.with_rank(2, 3)
    require_filled([rows], x.shape)
    require(
        equal(rows % taps, 0),
        f"the product of kernel_size {list(window[0])} must divide the input's {rows} rows",
    )
    require(
        equal(patches, product(grid)),
        f"output_size {list(output_size)} has {list(grid)} patches, but input has {patches}",
    )
    return TensorMeta((*batch, rows // taps, *output_size), x.dtype)
