"""Cutting an image into patches, and adding patches up into an image."""

from collections.abc import Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.padding import read_padded
from torchloom.lowering.linalg.transposed import sum_over_windows
from torchloom.shape_lib.indices import Shape, ravel, unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.patches import patch_windows
from torchloom.shape_lib.symbolic import Dim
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


@lowers("col2im")
def col2im(
    b: TensorBuilder, result: Ranked, x: Tensor, size: Sequence[Dim], *window: Sequence[Dim]
) -> Tensor:
    windows = patch_windows(*window)
    grid, kernel = pooled_sizes(tuple(size), windows), [window.size for window in windows]

    def share(index: Shape, patch: Shape, tap: Shape) -> Value:
        row = ravel((index[-3], *tap), (result.shape[-3], *kernel))
        return x[*index[:-3], row, ravel(patch, grid)]

    return sum_over_windows(b, result, (-2, -1), windows, grid, share)
