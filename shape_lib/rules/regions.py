"""Pools over regions of a map. A row of `rois` is an image's number and a box: x1, y1, x2, y2."""

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import TensorMeta, require, require_at_least, rule
from torchloom.shape_lib.symbolic import Dim, Float, all_of, any_of, equal, maximum

_MOST_SAMPLES = 2**31 - 1


def _pooled(x: TensorMeta, rois: TensorMeta, height: Dim, width: Dim) -> TensorMeta:
    dtype = x.dtype or rois.dtype
    TensorMeta(None, dtype).require_dtype(*dtypes.FLOATS)
    require(rois.dtype in (None, dtype), f"rois must be {dtype} like input, but is {rois.dtype}")
    images, channels, *sizes = shape = x.with_rank(4)
    count, fields = rois.with_rank(2, name="rois")
    require(equal(fields, 5), f"rois must have shape [K, 5], but has {[count, fields]}")
    require_at_least([height, width], 0, "the pooled size")
    require(
        any_of(equal(count, 0), all_of(*(size >= 1 for size in (images, *sizes)))),
        f"there are boxes, but no pixels in an input of shape {list(shape)}",
    )
    return TensorMeta((count, channels, height, width), dtype)


def _with_indices(pooled: TensorMeta) -> tuple[TensorMeta, TensorMeta]:
    return pooled, TensorMeta(pooled.shape, dtypes.INT32)


def _position_sensitive(pooled: TensorMeta) -> tuple[TensorMeta, TensorMeta]:
    """Each bin has channels of its own."""
    count, channels, height, width = pooled.dims
    require_at_least([height, width], 1, "the pooled size")
    bins = maximum(height * width, 1)
    require(equal(channels % bins, 0), f"{channels} channels are no multiple of the {bins} bins")
    return _with_indices(TensorMeta((count, channels // bins, height, width), pooled.dtype))


@rule("torchvision.roi_align", "torchloom.roi_align_max")
def roi_align(
    x: TensorMeta,
    rois: TensorMeta,
    scale: Float,
    height: Dim,
    width: Dim,
    ratio: Dim,
    aligned: bool,
) -> TensorMeta:
    require(ratio <= _MOST_SAMPLES, f"sampling_ratio must fit 32 bits, but is {ratio}")
    return _pooled(x, rois, height, width)


@rule("torchvision.ps_roi_align")
def ps_roi_align(
    x: TensorMeta, rois: TensorMeta, scale: Float, height: Dim, width: Dim, ratio: Dim
) -> tuple[TensorMeta, TensorMeta]:
    return _position_sensitive(roi_align(x, rois, scale, height, width, ratio, True))


@rule("torchvision.roi_pool")
def roi_pool(
    x: TensorMeta, rois: TensorMeta, scale: Float, height: Dim, width: Dim
) -> tuple[TensorMeta, TensorMeta]:
    return _with_indices(_pooled(x, rois, height, width))


@rule("torchvision.ps_roi_pool")
def ps_roi_pool(
    x: TensorMeta, rois: TensorMeta, scale: Float, height: Dim, width: Dim
) -> tuple[TensorMeta, TensorMeta]:
    return _position_sensitive(_pooled(x, rois, height, width))
