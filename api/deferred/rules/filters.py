"""Resizes, pools, warps and blurs."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F

from torchloom.deferred.layouts import (
    CPU,
    LARGE,
    REMEMBERED,
    SMALL_AXIS,
    Eager,
    Layout,
    Sizes,
    ask_eager,
)
from torchloom.deferred.nodes import Node, Size, Varying, call
from torchloom.deferred.placeholders import alias_of
from torchloom.deferred.record import Record
from torchloom.deferred.rules.registry import flag, if_large, integer, integers, records
from torchloom.shape_lib.dtypes import FLOAT32
from torchloom.shape_lib.meta import ShapeError, TensorMeta
from torchloom.shape_lib.rules import OPS
from torchloom.shape_lib.rules.resize import RESIZES

_RESIZE_TARGETS: dict[Any, str] = {kind: f"{name}.vec" for name, kind in RESIZES.items()}
_TINY = (SMALL_AXIS + 2,) * 2
_MOST_ELEMENTS = 2**30
_LEAST_UNCOPIED_BYTES, _LEAST_UNCOPIED_SHRINK = 1 << 20, 3
_SAMPLINGS, _BORDERS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _pair(x: Any) -> Sizes:
    pair = (x, x) if type(x) is int else integers(x)
    if len(pair) != 2:
        raise Eager("it is not for two axes")
    return pair


def _image(r: Record, x: torch.Tensor, *ranks: int) -> Layout:
    layout = r.layout(x)
    if len(layout.shape) not in ranks or min(layout.shape[-2:]) <= SMALL_AXIS:
        raise Eager("its input is not an image, or a very narrow one")
    if layout.gpu == CPU and torch.is_autocast_enabled("cpu") and layout.dtype == torch.float32:
        raise Eager("autocast is on")
    return layout


def _check_on_cpu(x: Layout) -> None:
    if x.gpu != CPU:
        raise Eager("its kernel on a GPU rounds in its own way")


def _is_alike_on_gpu(x: Layout, size: Sizes, scales: Any, mode: str, antialias: bool) -> bool:
    """Whether eager's taps there are the CPU's. The two skip an unchanged axis differently."""
    if mode == "nearest":  # The GPU's scale is always a float32.
        return x.dtype is not torch.float64 and all(map(float.is_integer, scales or ()))
    is_changed = all(old != new for old, new in zip(x.shape[2:], size))
    is_plain = mode in ("bilinear", "bicubic") and not antialias
    return is_changed and is_plain and x.dtype.is_floating_point


def _resized(layout: Layout, size: Sizes) -> Sizes:
    shape = (*layout.shape[:-2], *size)
    if min(size) <= SMALL_AXIS or math.prod(shape) > _MOST_ELEMENTS:
        raise Eager("its result is very narrow, or very large")
    return shape


def _runs_at_once(x: Layout, result: Sizes) -> bool:
    """Putting a resize off costs a copy of its input, and gains if the result is then cropped.

    That is seldom so for a crop. For a large shrink, the copy would cost more.
    """
    is_large = x.nbytes >= _LEAST_UNCOPIED_BYTES
    return not x.is_dense or (is_large and x.numel >= _LEAST_UNCOPIED_SHRINK * math.prod(result))


def _starts_resizing(is_large: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    size = kwargs.get("size")
    is_sized = isinstance(size, tuple | list) and all(type(n) is int for n in size)
    return is_large or (is_sized and math.prod(size) >= LARGE // 2)  # type: ignore[arg-type]


@records(F.interpolate, starts=_starts_resizing)
def interpolate(
    r: Record,
    x: torch.Tensor,
    /,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    layout, scales = _image(r, x, 4), None
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise Eager("it needs either a size or a scale")
    if size is None:
        factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * 2
        if not all(type(factor) is int or isinstance(factor, float) for factor in factors):
            raise Eager("a scale is not a Python number")  # Eager may multiply in its dtype.
        scales = list(map(float, factors))
        size = [int(n * factor) for n, factor in zip(layout.shape[2:], scales, strict=True)]
    shape = _resized(layout, _pair(size))
    if layout.gpu != CPU and not _is_alike_on_gpu(layout, shape[2:], scales, mode, antialias):
        _check_on_cpu(layout)
    outcome = ask_eager(
        F.interpolate, layout.twin, _TINY, None, mode, align_corners, None, antialias
    )
    sizes = tuple(map(Size, shape[2:]))
    if mode == "area":
        node = call(shape, layout.dtype, "adaptive_avg_pool2d", r.read(x), sizes)
        return r.new(node, outcome.at(shape))
    if (target := _RESIZE_TARGETS.get((mode, 2, bool(antialias)))) is None:
        raise Eager("we lack its mode")
    is_scaled = scales and not recompute_scale_factor
    new_size = (None, tuple(map(Varying, scales or ()))) if is_scaled else (sizes, None)
    corners = () if mode.startswith("nearest") else (bool(align_corners),)
    is_float = layout.dtype.is_floating_point
    is_uncopied = alias_of(x) is None and _runs_at_once(layout, shape)
    node = call(
        shape,
        layout.dtype,
        target,
        r.borrow(x) if is_uncopied else r.read(x),
        *(new_size[0], *corners, new_size[1]),
        input_order=layout.order if layout.is_dense else (0, 1, 2, 3),
        has_one_thread=is_float
        and mode == "bilinear"
        and layout.gpu == CPU
        and torch.get_num_threads() == 1,
    )
    r.has_float_resize |= is_float
    if is_uncopied:
        r.store(node)
    return r.new(node, outcome.at(shape))


@records(F.adaptive_avg_pool2d, starts=if_large)
def adaptive_avg_pool2d(r: Record, x: torch.Tensor, /, output_size: Any) -> torch.Tensor:
    _check_on_cpu(layout := _image(r, x, 3, 4))
    shape = _resized(layout, _pair(output_size))
    outcome = ask_eager(F.adaptive_avg_pool2d, layout.twin, _TINY)
    node = call(shape, layout.dtype, "adaptive_avg_pool2d", r.read(x), tuple(map(Size, shape[-2:])))
    return r.new(node, outcome.at(shape))


@lru_cache(REMEMBERED)
def _pooled_shape(name: str, shape: Sizes, *options: Any) -> Sizes:
    rule: Any = OPS[name].rule
    try:
        return tuple(rule(TensorMeta(shape, FLOAT32), *options).shape)
    except ShapeError:
        raise Eager("the window does not fit") from None


def _pool(r: Record, callee: Callable[..., Any], name: str, x: torch.Tensor, *options: Any) -> Any:
    layout = _image(r, x, 3, 4)
    shape = _resized(layout, _pooled_shape(name, layout.shape, *options)[-2:])
    if not layout.dtype.is_floating_point:
        raise Eager("it pools integers")
    outcome = ask_eager(callee, layout.twin, 2)
    return r.new(call(shape, layout.dtype, name, r.read(x), *options), outcome.at(shape))


@records(F.avg_pool2d, starts=if_large)
def avg_pool2d(
    r: Record,
    x: torch.Tensor,
    /,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    window = map(_pair, (kernel_size, kernel_size if stride is None else stride, padding))
    return _pool(r, F.avg_pool2d, "avg_pool2d", x, *window, ceil_mode, count_include_pad, None)


@records(F.max_pool2d, starts=if_large)
def max_pool2d(
    r: Record,
    x: torch.Tensor,
    /,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window = map(_pair, (kernel_size, kernel_size if stride is None else stride, padding, dilation))
    return _pool(r, F.max_pool2d, "max_pool2d", x, *window, flag(ceil_mode))


@records(F.grid_sample, starts=if_large)
def grid_sample(
    r: Record,
    x: torch.Tensor,
    grid: torch.Tensor,
    /,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> torch.Tensor:
    layout, points = _image(r, x, 4), r.layout(grid)
    _check_on_cpu(layout)
    if align_corners is None or points.shape[0] != layout.shape[0]:
        raise Eager("eager warns of its arguments, or rejects them")
    outcome = ask_eager(F.grid_sample, layout.twin, points.twin, mode, padding_mode, align_corners)
    options = _SAMPLINGS.index(mode), _BORDERS.index(padding_mode), align_corners
    shape = _resized(layout, points.shape[1:3])
    node = call(shape, layout.dtype, "grid_sampler", r.read(x), r.read(grid), *options)
    return r.new(node, outcome.at(shape))


def _fix_sizes(node: Node) -> Node:
    """The size of a filter's window must be fixed."""
    if not node.is_fixed:
        node.is_fixed = True
        for operand in node.operands:
            _fix_sizes(operand)
    return node


@records(F.conv2d, starts=if_large)
def conv2d(
    r: Record,
    x: torch.Tensor,
    /,
    weight: torch.Tensor,
    bias: None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    """Only a filter for each channel of an image. A network's layers are for `compile`."""
    layout, weights, pads = _image(r, x, 3, 4), r.layout(weight), _pair(padding)
    _check_on_cpu(layout)
    channels, window = layout.shape[-3], weights.shape[2:]
    is_filter = weights.shape[:2] == (channels, 1) and integer(groups) == channels <= SMALL_AXIS
    is_plain = bias is None and _pair(stride) == _pair(dilation) == (1, 1) and min(pads) >= 0
    if not (is_filter and is_plain and layout.dtype == torch.float32):
        raise Eager("it is not a plain filter of each channel")
    axes = zip(layout.shape[-2:], window, pads, strict=True)
    shape = _resized(layout, tuple(size + 2 * pad - taps + 1 for size, taps, pad in axes))
    outcome = ask_eager(F.conv2d, layout.twin, weights.twin, None, 1, 1, 1, channels)
    operands = r.read(x), _fix_sizes(r.read(weight))
    node = call(shape, layout.dtype, "conv2d", *operands, None, (1, 1), pads, (1, 1), channels)
    return r.new(node, outcome.at(shape))
