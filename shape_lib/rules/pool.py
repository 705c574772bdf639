"""Average and max pools, with sliding or adaptive windows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import (
    TensorMeta,
    require,
    require_at_least,
    require_entries,
    require_filled,
    rule,
)
from torchloom.shape_lib.ops import Layout, Twin, declare
from torchloom.shape_lib.symbolic import Dim, Truth, all_of, any_of, equal, negate
from torchloom.shape_lib.windows import Window, pooled_sizes, read_windows


def _split_spatial(x: TensorMeta, rank: int) -> tuple[Shape, Shape]:
    """The batch and channel sizes, and the spatial ones. The batch axis is optional."""
    shape = x.with_rank(rank + 1, rank + 2)
    for size in shape[-rank:]:
        require(size >= 1, f"a pooled dimension is empty in an input of shape {list(shape)}")
    return shape[:-rank], shape[-rank:]


def is_spelled_for_onnx(rank: int, stride: Sequence[Dim], padding: Sequence[Dim]) -> bool:
    """Whether a list has two entries per axis, as from torch-mlir's ONNX path.

    PyTorch's limits on padding do not apply to such a pool.
    """
    return 2 * rank in (len(stride), len(padding))


def average_windows(
    rank: int,
    kernel_size: Sequence[Dim],
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    ceil_mode: bool,
) -> list[Window]:
    """ATen's average has no dilation, so torch-mlir's ONNX path lists it after the strides."""
    stride, dilation = (stride[:rank], stride[rank:]) if len(stride) == 2 * rank else (stride, [1])
    return read_windows(rank, kernel_size, stride, padding, dilation, ceil_mode)


def _require_little_padding(windows: Sequence[Window]) -> None:
    for window in windows:
        require(
            window.before <= window.size // 2,
            f"padding must be at most half of kernel_size {[w.size for w in windows]},"
            f" but is {[w.before for w in windows]}",
        )


def _pool(x: TensorMeta, windows: Sequence[Window]) -> TensorMeta:
    if x.shape is None:
        return x
    leading, sizes = _split_spatial(x, len(windows))
    require_filled(leading[-1:], x.shape)
    return TensorMeta((*leading, *pooled_sizes(sizes, windows)), x.dtype)


def _require_divisor(divisor_override: Dim | None) -> None:
    if divisor_override is not None:
        require(negate(equal(divisor_override, 0)), "divisor_override must not be 0")


def average_pool(
    rank: int,
    x: TensorMeta,
    kernel_size: Sequence[Dim],
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Dim | None = None,
) -> TensorMeta:
    x.require_dtype(*dtypes.FLOATS, dtypes.INT64)
    _require_divisor(divisor_override)
    windows = average_windows(rank, kernel_size, stride, padding, ceil_mode)
    if is_spelled_for_onnx(rank, stride, padding):
        return _pool(x, windows)
    _require_little_padding(windows)
    result = _pool(x, windows)
    # Only avg_pool3d requires the kernel to fit the unpadded input.
    if rank == 3 and x.shape is not None:
        for size, window in zip(x.shape[-rank:], windows):
            too_small = f"kernel_size {list(kernel_size)} exceeds an input of {list(x.shape[-3:])}"
            require(size >= window.size, too_small)
    return result


def max_pool(rank: int, x: TensorMeta, *window: Any) -> TensorMeta:
    x.require_dtype(*dtypes.FLOATS, *dtypes.INTEGERS)
    windows = read_windows(rank, *window)
    if not is_spelled_for_onnx(rank, *window[1:3]):
        _require_little_padding(windows)
    return _pool(x, windows)


def any_windows(kernel_size: Sequence[Dim], *window: Any) -> list[Window]:
    require(len(kernel_size) > 0, "kernel_size must not be empty")
    return read_windows(len(kernel_size), kernel_size, *window)


@rule("torchloom.avg_pool")
def any_average_pool(x: TensorMeta, *arguments: Any) -> TensorMeta:
    *window, _, divisor_override = arguments
    x.require_dtype(*dtypes.FLOATS)
    _require_divisor(divisor_override)
    return _pool(x, any_windows(*window))


@rule("torchloom.max_pool")
def any_max_pool(x: TensorMeta, *window: Any) -> tuple[TensorMeta, TensorMeta]:
    x.require_dtype(*dtypes.FLOATS, *dtypes.INTEGERS)
    return _with_indices(_pool(x, any_windows(*window)))


def _adaptive_pool(rank: int, x: TensorMeta, output_size: Sequence[Dim]) -> TensorMeta:
    x.require_dtype(*dtypes.FLOATS)
    require_entries(output_size, rank, "output_size")
    require_at_least(output_size, 0, "output_size")
    if x.shape is None:
        return x
    return TensorMeta((*_split_spatial(x, rank)[0], *output_size), x.dtype)


def _require_channels(x: TensorMeta, unless: Truth = False) -> None:
    """Adaptive pools take axis 1 for the channels, even where there is no batch axis."""
    if x.shape is not None:
        message = f"only the batch may be empty, but input has shape {list(x.shape)}"
        require(any_of(unless, x.shape[1] >= 1), message)


def adaptive_average_pool(rank: int, x: TensorMeta, output_size: Sequence[Dim]) -> TensorMeta:
    result = _adaptive_pool(rank, x, output_size)
    _require_channels(x, unless=rank < 3 or all_of(*(equal(size, 1) for size in output_size)))
    return result


def _with_indices(values: TensorMeta) -> tuple[TensorMeta, TensorMeta]:
    return values, TensorMeta(values.shape, dtypes.INT64)


def max_pool_with_indices(*arguments: Any) -> tuple[TensorMeta, TensorMeta]:
    return _with_indices(max_pool(*arguments))


def adaptive_max_pool(
    rank: int, x: TensorMeta, output_size: Sequence[Dim]
) -> tuple[TensorMeta, TensorMeta]:
    values = _adaptive_pool(rank, x, output_size)
    _require_channels(x)
    return _with_indices(values)


def _eager_lacks(rank: int, x: Any, kernel_size: Any, stride: Any, padding: Any, *_: Any) -> bool:
    return is_spelled_for_onnx(rank, stride, padding)


for _rank in (1, 2, 3):
    rule.each(
        {
            f"avg_pool{_rank}d": partial(average_pool, _rank),
            f"max_pool{_rank}d": partial(max_pool, _rank),
            f"max_pool{_rank}d_with_indices": partial(max_pool_with_indices, _rank),
        },
        pooled_axes=_rank,
        eager_lacks=partial(_eager_lacks, _rank),
    )
    rule.each(
        {
            f"adaptive_avg_pool{_rank}d": partial(adaptive_average_pool, _rank),
            f"adaptive_max_pool{_rank}d": partial(adaptive_max_pool, _rank),
        },
        pooled_axes=_rank,
    )
for _rank in (2, 3):
    rule(f"_adaptive_avg_pool{_rank}d", pooled_axes=_rank)(partial(adaptive_average_pool, _rank))

declare("avg_pool1d", "avg_pool2d", "avg_pool3d", "torchloom.avg_pool", averages="windows")
declare(
    *(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)),
    *(f"_adaptive_avg_pool{rank}d" for rank in (2, 3)),
    averages="adaptively",
)

# Without its twin, a trace also gives this one a different layout than eager does.
declare("max_pool1d", twin=Twin.ALWAYS)
declare(
    *("avg_pool1d", "max_pool1d_with_indices", "adaptive_avg_pool1d", "adaptive_max_pool1d"),
    layout=Layout.LIKE_ONE_ROW,
    twin=Twin.IF_DYNAMIC,
)
declare(
    *("avg_pool2d", "max_pool2d", "max_pool2d_with_indices", "adaptive_max_pool2d"),
    layout=Layout.LIKE_INPUT,
    twin=Twin.IF_DYNAMIC,
)
declare("adaptive_avg_pool2d", "_adaptive_avg_pool2d", layout=Layout.LIKE_INPUT)
declare("max_pool3d", "max_pool3d_with_indices", layout=Layout.LIKE_VOLUME, twin=Twin.IF_DYNAMIC)
declare("avg_pool3d", "adaptive_max_pool3d", twin=Twin.IF_DYNAMIC)
declare("avg_pool3d", "max_pool3d", "adaptive_max_pool3d", float32_under_autocast=("cpu",))
