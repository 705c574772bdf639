"""ONNX's pools. Each becomes the aten op if that supports its windows, or else our general op."""

import math
from collections.abc import Sequence
from typing import Any

from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Computed, Flag, Ints, OnnxOps, Tensor
from torchloom.passes.onnx.windows import AutoPad, listed, windows_of
from torchloom.shape_lib.dtypes import FLOATS
from torchloom.shape_lib.meta import require
from torchloom.shape_lib.rules.padding import margins
from torchloom.shape_lib.symbolic import Dim, all_of, equal, product, surely
from torchloom.shape_lib.windows import Window


def _spatial(x: Tensor) -> Sequence[Dim]:
    require(x.rank >= 3, f"input must have at least 3 dimensions, but has shape {list(x.shape)}")
    return x.shape[2:]


def _suits_aten(windows: Sequence[Window]) -> bool:
    return len(windows) <= 3 and all(
        w.before == w.after and isinstance(w.before, int) and surely(w.before <= w.size // 2)
        for w in windows
    )


def _arguments(windows: Sequence[Window], for_aten: bool) -> list[Any]:
    """Kernel size, stride, padding, dilation and ceil mode."""
    sizes, strides, befores, afters, dilations, ceil_modes = map(list, zip(*windows))
    return [sizes, strides, befores if for_aten else befores + afters, dilations, ceil_modes[0]]


def averaged(
    ops: OnnxOps, x: Tensor, windows: Sequence[Window], counts_padding: bool, divisor: int | None
) -> Tensor:
    rank = len(windows)
    for_aten = (
        _suits_aten(windows)
        and all(w.dilation == 1 for w in windows)
        and (rank != 1 or divisor is None)
        and (rank != 3 or surely(*(size >= w.size for size, w in zip(x.shape[2:], windows))))
    )
    x.require_dtype(*FLOATS)
    *window, dilation, ceil_mode = _arguments(windows, for_aten)
    if for_aten:
        override = [divisor] * (rank > 1)
        return ops(f"avg_pool{rank}d", x, *window, ceil_mode, counts_padding, *override)
    return ops("torchloom.avg_pool", x, *window, dilation, ceil_mode, counts_padding, divisor)


def _zero_padding(x: Computed) -> Sequence[tuple[Dim, Dim]] | None:
    """The zeros that a `Pad` has just put around each spatial axis of `x`."""
    if x.target != "constant_pad_nd" or x.arguments[2] != 0:
        return None
    batch, channels, *spatial = margins(x.rank, x.arguments[1])
    is_plain = all(isinstance(n, int) and n >= 0 for margin in spatial for n in margin)
    is_filled = surely(*(size >= 1 for size in x.arguments[0].shape[2:]))
    return spatial if is_plain and is_filled and (*batch, *channels) == (0, 0, 0, 0) else None


@converts("AveragePool")
def average_pool(
    ops: OnnxOps,
    x: Tensor,
    /,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
) -> Tensor:
    geometry = kernel_shape, strides, pads, dilations, auto_pad, bool(ceil_mode)
    windows = windows_of(_spatial(x), *geometry)
    stays_inside = not ceil_mode and all((w.before, w.after) == (0, 0) for w in windows)
    if stays_inside and isinstance(x, Computed) and (zeros := _zero_padding(x)):
        # Older exporters spell `count_include_pad` as a Pad.
        windows = [w._replace(before=a, after=b) for w, (a, b) in zip(windows, zeros)]
        return averaged(ops, x.arguments[0], windows, True, None)
    # In ceil mode the last window may overhang the padding. ONNX's tests count that part for
    # dilated windows. For the others, PyTorch and ONNX Runtime do not.
    counts_overhang = count_include_pad and any(w.extent != w.size for w in windows)
    divisor = math.prod(kernel_shape) if counts_overhang else None
    return averaged(ops, x, windows, bool(count_include_pad), divisor)


@converts("LpPool")
def lp_pool(
    ops: OnnxOps,
    x: Tensor,
    /,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    p: int = 2,
) -> Tensor:
    x.require_dtype(*FLOATS)
    require(p >= 1, f"p must be at least 1, but is {p}")
    geometry = kernel_shape, strides, pads, dilations, auto_pad, bool(ceil_mode)
    powers = ops("pow.Tensor_Scalar", ops("abs", ops.widened(x)), p)
    sums = averaged(ops, powers, windows_of(_spatial(x), *geometry), True, 1)
    return ops.cast(ops("pow.Tensor_Scalar", sums, 1 / p), x.dtype)


@converts("MaxPool")
def max_pool(
    ops: OnnxOps,
    x: Tensor,
    /,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    storage_order: Flag = 0,
) -> Tensor | Sequence[Tensor]:
    geometry = kernel_shape, strides, pads, dilations, auto_pad, bool(ceil_mode)
    windows = windows_of(sizes := _spatial(x), *geometry)
    for_aten, wants_indices = _suits_aten(windows), any(ops.wanted[1:])
    arguments = _arguments(windows, for_aten)
    if for_aten and not wants_indices:
        return ops(f"max_pool{len(sizes)}d", x, *arguments)
    target = f"max_pool{len(sizes)}d_with_indices" if for_aten else "torchloom.max_pool"
    results: Sequence[Tensor] = ops.apply(target, x, *arguments)
    values, offsets = results
    if not wants_indices:
        return values
    offsets = _column_major(ops, offsets, sizes) if storage_order else offsets
    starts = ops("mul.Scalar", ops.arange(0, product(x.shape[:2])), product(sizes))
    return values, ops("add.Tensor", offsets, ops("view", starts, _collapsed(x)), 1)


def _column_major(ops: OnnxOps, offsets: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """Offsets within a channel, counted with the first axis running fastest."""
    if len(sizes) == 1:
        return offsets
    first = ops("floor_divide.Scalar", offsets, product(sizes[1:]))
    others = _column_major(ops, ops("remainder.Scalar", offsets, product(sizes[1:])), sizes[1:])
    return ops("add.Tensor", first, others, sizes[0])


def _collapsed(x: Tensor) -> list[Dim]:
    return [*x.shape[:2], *[1] * (x.rank - 2)]


@converts("MaxUnpool")
def max_unpool(
    ops: OnnxOps,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    /,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    """ONNX's indices count through the whole result, so it is a scatter along one axis."""
    windows = windows_of(sizes := _spatial(x), kernel_shape, strides, pads, None)
    spans = (w.position(size - 1) + w.extent - w.after for size, w in zip(sizes, windows))
    shape = [*x.shape[:2], *spans] if output_shape is None else ops.ints(output_shape)
    listed(shape or [-1], x.rank, "the output's shape", 0)
    misfit = f"indices must have the input's shape {list(x.shape)}, but has {list(indices.shape)}"
    require(all_of(x.rank == indices.rank, *map(equal, x.shape, indices.shape)), misfit)
    zeros = ops.full([product(shape)], 0, x.dtype)
    flat = (ops("reshape", tensor, [product(tensor.shape)]) for tensor in (indices, x))
    return ops("view", ops("scatter.src", zeros, 0, *flat), shape)


def _spatial_dims(x: Tensor) -> list[int]:
    return list(range(2, 2 + len(_spatial(x))))


@converts("GlobalAveragePool")
def global_average_pool(ops: OnnxOps, x: Tensor, /) -> Tensor:
    return ops("mean.dim", x, _spatial_dims(x), True, None)


@converts("GlobalMaxPool")
def global_max_pool(ops: OnnxOps, x: Tensor, /) -> Tensor:
    return ops("amax", x, _spatial_dims(x), True)


@converts("GlobalLpPool")
def global_lp_pool(ops: OnnxOps, x: Tensor, /, *, p: int = 2) -> Tensor:
    require(p >= 1, f"p must be at least 1, but is {p}")
    return ops("linalg_vector_norm", x, p, _spatial_dims(x), True, None)
