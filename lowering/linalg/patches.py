"""Cutting an image into patches."""

from collections.abc import Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.padding import read_padded
from torchloom.shape_lib.indices import unravel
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
