"""The gradients of the pools over regions. Each op is given the `shape` of the map."""

from torchloom.shape_lib.meta import TensorMeta, require_at_least, rule
from torchloom.shape_lib.rules import regions
from torchloom.shape_lib.rules.sampling_gradients import require_gradient_of
from torchloom.shape_lib.symbolic import Dim, Float


def _map(grad: TensorMeta, rois: TensorMeta, *shape: Dim) -> TensorMeta:
    require_at_least(shape, 0, "the input's size")
    return TensorMeta(shape, grad.dtype or rois.dtype)


def _require_pair(
    results: tuple[TensorMeta, TensorMeta], grad: TensorMeta, indices: TensorMeta, name: str
) -> None:
    require_gradient_of(results[0], grad)
    require_gradient_of(results[1], indices, name)


@rule("torchvision._roi_align_backward")
def roi_align_backward(
    grad: TensorMeta,
    rois: TensorMeta,
    scale: Float,
    rows: Dim,
    columns: Dim,
    images: Dim,
    channels: Dim,
    height: Dim,
    width: Dim,
    ratio: Dim,
    aligned: bool,
) -> TensorMeta:
    x = _map(grad, rois, images, channels, height, width)
    require_gradient_of(regions.roi_align(x, rois, scale, rows, columns, ratio, aligned), grad)
    return x


@rule("torchvision._roi_pool_backward")
def roi_pool_backward(
    grad: TensorMeta,
    rois: TensorMeta,
    argmax: TensorMeta,
    scale: Float,
    rows: Dim,
    columns: Dim,
    *shape: Dim,
) -> TensorMeta:
    x = _map(grad, rois, *shape)
    _require_pair(regions.roi_pool(x, rois, scale, rows, columns), grad, argmax, "argmax")
    return x


@rule("torchvision._ps_roi_align_backward")
def ps_roi_align_backward(
    grad: TensorMeta,
    rois: TensorMeta,
    mapping: TensorMeta,
    scale: Float,
    rows: Dim,
    columns: Dim,
    ratio: Dim,
    *shape: Dim,
) -> TensorMeta:
    x = _map(grad, rois, *shape)
    results = regions.ps_roi_align(x, rois, scale, rows, columns, ratio)
    _require_pair(results, grad, mapping, "channel_mapping")
    return x


@rule("torchvision._ps_roi_pool_backward")
def ps_roi_pool_backward(
    grad: TensorMeta,
    rois: TensorMeta,
    mapping: TensorMeta,
    scale: Float,
    rows: Dim,
    columns: Dim,
    *shape: Dim,
) -> TensorMeta:
    x = _map(grad, rois, *shape)
    results = regions.ps_roi_pool(x, rois, scale, rows, columns)
    _require_pair(results, grad, mapping, "channel_mapping")
    return x
