"""Cutting an image into patches, and adding patches up into an image."""

from collections.abc import Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.padding import read_padded
from torchloom.shape_lib.indices import Shape, ravel, unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.patches import patch_windows
from torchloom.shape_lib.symbolic import Dim, Truth, all_of, ceil_div, equal, within
from torchloom.shape_lib.windows import Window, pooled_sizes


@lowers("im2col")
def im2col(b: TensorBuilder, result: Ranked, x: Tensor, *window: Sequence[Dim]) -> Tensor:
    windows = patch_windows(*window)
    grid = pooled_sizes(x.shape[-2:], windows)
    is_padded = any(window.before != 0 for window in windows)

    def element(*index: Dim) -> Value:
        *batch, row, column = index
        channel, *taps = unravel(row, (x.shape[-3], *(window.size for window in windows)))
        source = (*batch, channel, *map(Window.position, windows, unravel(column, grid), taps))
        return read_padded(x, source) if is_padded else x[source]

    return b.tabulate(result, element)


def _covering(window: Window, patches: Dim, pixel: Dim, nth: Dim) -> tuple[Dim, Dim, Truth]:
    """The `nth` patch back from a pixel, its tap on that pixel, and whether there is such a tap."""
    patch = (pixel + window.before) // window.stride - nth
    offset = pixel - window.position(patch)
    is_tap = all_of(offset < window.extent, equal(offset % window.dilation, 0))
    return patch, offset // window.dilation, all_of(within(patch, patches), is_tap)


@lowers("col2im")
def col2im(
    b: TensorBuilder, result: Ranked, x: Tensor, size: Sequence[Dim], *window: Sequence[Dim]
) -> Tensor:
    """Each pixel gathers from the patches that cover it, so no two threads write one place."""
    windows, dtype = patch_windows(*window), x.dtype.widened
    grid, kernel = pooled_sizes(tuple(size), windows), [window.size for window in windows]

    def term(index: Shape, nth: Shape) -> Value:
        patch, tap, exists = zip(*map(_covering, windows, grid, index[-2:], nth))
        row = ravel((index[-3], *tap), (result.shape[-3], *kernel))
        source = (*index[:-3], row, ravel(patch, grid))
        return b.when(all_of(*exists), lambda: x[source].to(dtype), lambda: b.value(0, dtype))

    overlaps = [ceil_div(window.extent, window.stride) for window in windows]
    return b.sum(Ranked(result.shape, dtype), overlaps, term).to(x.dtype)
