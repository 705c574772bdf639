"""The gradient of a resize: its own tap tables, transposed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torchloom.dialects.loom_axes import Axis, AxisKind
from torchloom.lowering.builder.tensors import Taps, Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg import tap_tables as tables
from torchloom.lowering.linalg.resize import filter_of, nearest_sources, whole_factor
from torchloom.lowering.linalg.transposed import transposed
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.resize import RESIZES, Resize, ResizedAxis, resized_axes
from torchloom.shape_lib.symbolic import Dim, Truth, all_of, equal, maximum, real, trunc


def resize_backward(
    kind: Resize,
    b: TensorBuilder,
    result: Ranked,
    gradient: Tensor,
    output_size: Sequence[Dim],
    _: Sequence[Dim],
    *options: Any,
) -> Tensor:
    axes, dtype = resized_axes(kind, result.shape, output_size, *options), result.dtype.widened
    is_copy = all_of(*(axis.scale in (None, 1) and equal(axis.before, axis.after) for axis in axes))
    if kind.antialias:
        axes = [axis for axis in axes if axis.before != axis.after]
    if not axes:
        return gradient
    taps = [_transposed_taps(b, kind, axis, dtype, is_copy) for axis in axes]
    return b.separable("sum", [gradient], taps, dtype)[0].to(result.dtype)


def _transposed_taps(
    b: TensorBuilder, kind: Resize, axis: ResizedAxis, dtype: DType, is_copy: Truth
) -> Taps:
    """Eager's backward kernels round positions alike for every size and layout."""
    if kind.copies:
        if factor := whole_factor(axis):
            return Taps(axis.before, Axis(axis.dim, factor, factor))
        sources = nearest_sources(b, kind.mode == "nearest-exact", dtype, True, axis)
        taps = Taps(axis.after, Axis(axis.dim, taps=1, kind=AxisKind.LOOKUP), 1, [sources])
        return transposed(b, taps, axis.before, _most_readers(axis, 1))
    kernel = filter_of(kind)
    if kind.antialias:
        taps = tables.antialiased(b, kernel, axis, dtype)
    else:
        is_cubic = kind.mode == "bicubic"
        taps = tables.interpolating(b, kernel, axis, dtype, not is_cubic or is_copy, not is_cubic)
    return transposed(b, taps, axis.before, _most_readers(axis, 2 * kernel.radius, kind.antialias))


def _most_readers(axis: ResizedAxis, diameter: int, is_stretched: bool = False) -> Dim:
    """At least as many as the outputs that have a tap on one input."""
    ends = int(axis.align_corners)
    scale = real("div", axis.after - ends, maximum(axis.before - ends, 1))
    beyond: Dim = 0
    if axis.scale is not None and not axis.align_corners:
        scale = axis.scale
        # With too small a scale, the outputs past the end all read the last input.
        beyond = maximum(axis.after - trunc(real("mul", axis.before, scale)), 0)
    span = diameter + 0.5  # Positions up to half a pixel before the first are moved onto it.
    readers = maximum(trunc(real("mul", scale, span)), diameter if is_stretched else 0)
    rounding = 2 + axis.after // 2**20  # A float32 position is inexact on a long axis.
    return readers + beyond + rounding


lowers.each({f"{name}_backward": partial(resize_backward, kind) for name, kind in RESIZES.items()})
