"""ONNX's resizing and sampling: an aten op if that gives exactly ONNX's result, or our own."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal

from torchloom.dialects.torch_values import any_value_of
from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Flag, Floats, Ints, OnnxOps, Tensor
from torchloom.shape_lib.dtypes import UINT8
from torchloom.shape_lib.meta import axis_of, require, require_at_least, require_entries
from torchloom.shape_lib.rules.resample import CROPPING, Conventions, power_of_two
from torchloom.shape_lib.rules.resize import RESIZES, Resize, ResizedAxis
from torchloom.shape_lib.rules.sampling import MODES, PADDINGS
from torchloom.shape_lib.symbolic import Dim, Float, all_of, choose, less, real, surely, trunc

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_ATEN_RESIZES = {kind: f"{name}.vec" for name, kind in RESIZES.items()}
_ATEN_MODES = {
    ("linear", 2): "bilinear",
    ("linear", 3): "trilinear",
    ("cubic", 2): "bicubic",
}


def _in_float32(x: Float) -> Float:
    """Rounds to float32 in float64 arithmetic, by Veltkamp's splitting."""
    spread = real("mul", x, 2.0**29 + 1)
    return real("sub", spread, real("sub", spread, x))


def _scaled_size(ops: OnnxOps, x: Tensor, dim: int, scale: Float) -> Dim:
    """The size of an axis after scaling.

    ONNX floors the exact product. ONNX Runtime rounds it to float32 first, which can give one more.
    Old exporters rely on that, and so does a model that declares the larger size.
    """
    product = real("mul", x.shape[dim], scale)
    if isinstance(scale, float) and (scale * 256).is_integer():
        return trunc(product)
    declared = any_value_of(ops.node.results[0].type).shape or ()
    rounded = trunc(_in_float32(product))
    return rounded if ops.opset < 11 or declared[dim : dim + 1] == (rounded,) else trunc(product)


def _scaled_axes(ops: OnnxOps, x: Tensor, dims: Ints, given: Tensor | Floats) -> list[ResizedAxis]:
    scales = ops.floats(given)
    require_entries(scales, len(dims), "scales")
    for scale in scales:
        is_valid = all_of(less(0.0, scale), less(scale, math.inf))
        require(is_valid, f"scales must be positive and finite, but is {scales}")
    return [
        ResizedAxis(dim, x.shape[dim], _scaled_size(ops, x, dim, scale), scale, False)
        for dim, scale in zip(dims, scales)
    ]


def _sized_axes(x: Tensor, dims: Ints, sizes: Sequence[Dim], policy: str) -> list[ResizedAxis]:
    require_entries(sizes, len(dims), "sizes")
    axes = [ResizedAxis(dim, x.shape[dim], size, None, False) for dim, size in zip(dims, sizes)]
    if policy == "stretch":
        return axes

    def better(a: tuple[Dim, Dim], b: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
        """The scale that `policy` prefers. Each is a numerator and a denominator."""
        sides = (a[0] * b[1], b[0] * a[1])[:: 1 if policy == "not_larger" else -1]
        return choose(sides[0] <= sides[1], a[0], b[0]), choose(sides[0] <= sides[1], a[1], b[1])

    require_at_least([axis.before for axis in axes], 1, f"with {policy}, each resized axis")
    scale = real("div", *reduce(better, ((axis.after, axis.before) for axis in axes)))
    return [
        axis._replace(after=trunc(real("add", real("mul", scale, axis.before), 0.5)), scale=scale)
        for axis in axes
    ]


def _as_aten(
    ops: OnnxOps, x: Tensor, axes: Sequence[ResizedAxis], how: Conventions
) -> Tensor | None:
    """The resize as an aten op, or None if that could give another result.

    Only spatial axes may change, and only by scales at which ATen's float32 arithmetic is exact.
    """
    rank, changed = x.rank - 2, {axis.dim: axis for axis in axes}
    spatial = [
        changed.get(dim, ResizedAxis(dim, size, size, None, False))
        for dim, size in enumerate(x.shape)
    ][2:]
    modes, scales = {how.aten_mode(axis) for axis in axes}, list(map(power_of_two, spatial))
    if min(changed) < 2 or len(modes) > 1 or None in scales or not (mode := modes.pop()):
        return None
    kind = Resize(_ATEN_MODES.get((mode, rank), mode), rank)
    # ATen's filters round their weights for narrower types, and also run along unchanged axes.
    is_exact = x.dtype.is_float and x.dtype.bits >= 32 and len(axes) == rank
    is_exact = is_exact or (kind.copies and (x.dtype.is_float or x.dtype is UINT8))
    may_be_empty = 0 in x.shape or any(
        not surely(axis.after >= 1) and not surely(axis.after >= axis.before) for axis in axes
    )
    if kind not in _ATEN_RESIZES or not is_exact or may_be_empty:
        return None
    return ops(_ATEN_RESIZES[kind], x, None, *[False] * (not kind.copies), scales)


def _resized(
    ops: OnnxOps,
    x: Tensor,
    axes: Sequence[ResizedAxis],
    how: Conventions,
    roi: Sequence[Float] | None = None,
) -> Tensor:
    if roi is None:
        axes = [a for a in axes if a.before != a.after or a.scale not in (None, 1)]
        if not axes:
            return x
        if (result := _as_aten(ops, x, axes, how)) is not None:
            return result
    dims, _, sizes, scales, _ = map(list, zip(*axes))
    return ops("torchloom.resample", x, dims, sizes, None if None in scales else scales, roi, *how)


@converts("Upsample")
def upsample(
    ops: OnnxOps,
    x: Tensor,
    /,
    scales: Tensor | Floats,
    *,
    mode: Literal["nearest", "linear"] = "nearest",
) -> Tensor:
    how = Conventions(mode, "asymmetric", "legacy", -0.75, False, False, 0.0)
    return _resized(ops, x, _scaled_axes(ops, x, range(x.rank), scales), how)


@converts("Resize")
def resize(
    ops: OnnxOps,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    /,
    *,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Coordinates | None = None,
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] | None = None,
    cubic_coeff_a: float = -0.75,
    antialias: Flag = 0,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Tensor:
    defaults = "half_pixel", "round_prefer_floor"
    if ops.opset < 11:  # It was Upsample under another name.
        require(scales is None and sizes is None, "before opset 11, Resize has two inputs")
        roi, scales, defaults = None, roi, ("asymmetric", "legacy")
    how = Conventions(
        mode,
        coordinate_transformation_mode or defaults[0],
        nearest_mode or defaults[1],
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
        extrapolation_value,
    )
    require(mode != "nearest" or not antialias, "antialias does not apply to mode 'nearest'")
    require(x.rank > 0, "input must have a dimension to resize")
    dims = [axis_of(dim, x.rank, "an axis") for dim in axes or range(x.rank)]
    require(len(set(dims)) == len(dims), f"axes must differ, but are {axes}")
    # Opset 11 can leave an input out only by making it empty.
    roi, scales, sizes = (None if t is None or 0 in t.shape else t for t in (roi, scales, sizes))
    require((scales is None) != (sizes is None), "exactly one of scales and sizes must be given")
    if scales is not None:
        policy = keep_aspect_ratio_policy
        require(policy == "stretch", f"keep_aspect_ratio_policy '{policy}' needs sizes")
        resized = _scaled_axes(ops, x, dims, scales)
    else:
        resized = _sized_axes(x, dims, ops.sizes(sizes or [], "sizes"), keep_aspect_ratio_policy)
    if how.coordinates != CROPPING:
        return _resized(ops, x, resized, how)
    require(roi is not None, f"{CROPPING} needs roi")
    return _resized(ops, x, resized, how, ops.floats(roi or []))


@converts("GridSample")
def grid_sample(
    ops: OnnxOps,
    x: Tensor,
    grid: Tensor,
    /,
    *,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: Flag = 0,
) -> Tensor:
    name = mode if mode in MODES else f"bi{mode}"
    # Aten's nearest mode breaks ties in another way.
    aten_ranks = {"bilinear": (4, 5), "bicubic": (4,), "nearest": ()}[name]
    for_aten = x.rank in aten_ranks and x.dtype is grid.dtype
    options = MODES.index(name), PADDINGS.index(padding_mode), bool(align_corners)
    return ops("grid_sampler" if for_aten else "torchloom.grid_sample", x, grid, *options)


@converts("AffineGrid")
def affine_grid(ops: OnnxOps, theta: Tensor, size: Tensor, /, *, align_corners: Flag = 0) -> Tensor:
    return ops("affine_grid_generator", theta, ops.ints(size), bool(align_corners))
