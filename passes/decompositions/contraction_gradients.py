"""The gradients of a convolution: another convolution, a matrix product, and a sum."""

from collections.abc import Sequence
from typing import Any

from torchloom.dialects.shorthands import Ops, converted
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta, require_entries, require_shape
from torchloom.shape_lib.operands import known_dtype, require_same_dtype
from torchloom.shape_lib.rules.contraction import convolution, convolution_windows
from torchloom.shape_lib.symbolic import Dim, product, surely
from torchloom.shape_lib.windows import Window


def _convolved(
    ops: Ops,
    x: TensorMeta,
    weight: TensorMeta,
    windows: Sequence[Window],
    groups: Dim,
    extras: Sequence[Dim] | None = None,
) -> Any:
    """With `extras` as its output padding, the convolution is transposed."""
    columns = map(list, zip(*((w.stride, w.before, w.dilation) for w in windows)))
    return ops("convolution", x, weight, None, *columns, bool(extras), list(extras or [0]), groups)


def _cropped(ops: Ops, x: TensorMeta, sizes: Sequence[Dim]) -> Any:
    for axis, size in enumerate(sizes):
        x = x if x.dims[axis] == size else ops("narrow", x, axis, 0, size)
    return x


def _spread(
    ops: Ops,
    gradient: TensorMeta,
    x: TensorMeta,
    weight: TensorMeta,
    windows: Sequence[Window],
    groups: Dim,
) -> Any:
    """The input's gradient. Without strides it is a plain convolution, which has more schedules."""
    if not all(w.stride == 1 and surely(w.before < w.extent) for w in windows):
        sizes = zip(x.dims[2:], gradient.dims[2:], windows)
        extras = [n + 2 * w.before - (m - 1) * w.stride - w.extent for n, m, w in sizes]
        return _convolved(ops, gradient, weight, windows, groups, extras)
    filters, channels, *taps = weight.dims
    grouped = ops("view", weight, [groups, filters // groups, channels, *taps])
    turned = ops("flatten.using_ints", ops("transpose.int", grouped, 1, 2), 0, 1)
    mirrored = ops("flip", turned, list(range(2, weight.rank)))
    margins = [w.extent - 1 - w.before for w in windows]
    full = [Window(w.size, 1, n, n, w.dilation) for w, n in zip(windows, margins)]
    return _convolved(ops, gradient, mirrored, full, groups)


def _correlation(
    ops: Ops, outputs: TensorMeta, image: TensorMeta, windows: Sequence[Window], groups: Dim
) -> Any:
    """For each filter, channel and tap: the sum of each output times the pixel under that tap."""
    (batch, filters, *sizes), channels = outputs.dims, image.dims[1] // groups
    taps, area, dtype = [w.size for w in windows], product(sizes), known_dtype(image)
    outputs, image = (converted(ops, x, dtype.widened) for x in (outputs, image))
    patches = ops("constant_pad_nd", image, [w.before for w in windows[::-1] for _ in range(2)], 0)
    for axis, w in enumerate(windows, 2):
        patches = ops("unfold", patches, axis, w.extent, w.stride)
        patches = ops("slice.Tensor", patches, -1, 0, None, w.dilation)
    patches = _cropped(ops, patches, [*image.dims[:2], *sizes])
    patches = ops("view", patches, [batch, groups, channels, area, product(taps)])
    columns = ops("flatten.using_ints", ops("transpose.int", patches, 2, 3), 3, 4)
    each = ops("matmul", ops("view", outputs, [batch, groups, filters // groups, area]), columns)
    return ops("view", ops("sum.dim_IntList", each, [0], False, dtype), [filters, channels, *taps])


@decomposes("convolution_backward", gpu_lacks=True)
def convolution_backward(
    ops: Ops, gradient: TensorMeta, x: TensorMeta, weight: TensorMeta, *arguments: Any
) -> Any:
    _bias_sizes, *options, wanted = arguments
    stride, padding, dilation, is_transposed, _output_padding, groups = options
    require_entries(wanted, 3, "output_mask")
    require_shape(gradient.dims, convolution(x, weight, None, *options).dims, "grad_output")
    require_same_dtype(x, gradient, "grad_output")
    windows = convolution_windows(weight, stride, padding, dilation)

    def of_input() -> Any:
        if is_transposed:
            return _cropped(ops, _convolved(ops, gradient, weight, windows, groups), x.dims)
        return _spread(ops, gradient, x, weight, windows, groups)

    def of_weight() -> Any:
        outputs, image = (x, gradient) if is_transposed else (gradient, x)
        return _correlation(ops, outputs, image, windows, groups)

    def of_bias() -> Any:
        return ops("sum.dim_IntList", gradient, [0, *range(2, x.rank)], False, None)

    return tuple(f() if is_ else None for f, is_ in zip((of_input, of_weight, of_bias), wanted))
