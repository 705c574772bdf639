"""Convolutions and matrix products."""

from collections.abc import Sequence

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.meta import (
    TensorMeta,
    per_axis,
    require,
    require_at_least,
    require_shape,
    rule,
    same_size,
)
from torchloom.shape_lib.operands import broadcast
from torchloom.shape_lib.symbolic import Dim, any_of, constant, equal
from torchloom.shape_lib.windows import Window, pooled_sizes


def _common_dtype(*tensors: TensorMeta | None) -> DType | None:
    found = list(dict.fromkeys(x.dtype for x in tensors if x is not None and x.dtype is not None))
    require(len(found) <= 1, f"the tensors must have one dtype, but have {found}")
    require(dtypes.BOOL not in found, "the tensors must not be bool")
    return found[0] if found else None


def convolution_windows(
    weight: TensorMeta, stride: Sequence[Dim], padding: Sequence[Dim], dilation: Sequence[Dim]
) -> list[Window]:
    require(
        weight.rank >= 3, f"weight needs 3 or more dimensions, but has shape {list(weight.dims)}"
    )
    require_at_least(weight.dims[2:], 1, "the kernel's size")
    columns = []
    for name, values, least in (
        ("stride", stride, 1),
        ("padding", padding, 0),
        ("dilation", dilation, 1),
    ):
        require_at_least(values, least, name)
        columns.append(per_axis(values, weight.rank - 2, name))
    return [
        Window(kernel, step, pad, pad, spacing)
        for kernel, step, pad, spacing in zip(weight.dims[2:], *columns)
    ]


@rule("convolution", gpu_lacks=True)
def convolution(
    x: TensorMeta,
    weight: TensorMeta,
    bias: TensorMeta | None,
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    dilation: Sequence[Dim],
    transposed: bool,
    output_padding: Sequence[Dim],
    groups: Dim,
) -> TensorMeta:
    windows = convolution_windows(weight, stride, padding, dilation)
    batch, channels, *sizes = x.with_rank(weight.rank)
    require(constant(groups) >= 1, f"groups must be at least 1, but is {groups}")
    first, second = weight.dims[:2]
    require(
        equal(first % groups, 0), f"groups {groups} does not divide weight's {list(weight.dims)}"
    )
    taken, filters = (first, second * groups) if transposed else (second * groups, first)
    same_size(channels, taken, f"weight takes {taken} channels, but input has {channels}")
    if bias is not None:
        [count] = bias.with_rank(1, name="bias")
        same_size(count, filters, f"bias must have {filters} elements, but has {count}")
    require_at_least(sizes, 1, "input's size")
    if not transposed:
        return TensorMeta(
            (batch, filters, *pooled_sizes(tuple(sizes), windows)), _common_dtype(x, weight, bias)
        )
    extras = per_axis(output_padding, len(windows), "output_padding")
    require_at_least(extras, 0, "output_padding")
    for extra, window in zip(extras, windows):
        is_small = any_of(extra < window.stride, extra < window.dilation)
        require(is_small, f"output_padding {list(extras)} must be below the stride or the dilation")
    grown = [
        (n - 1) * w.stride - 2 * w.before + w.extent + e for n, w, e in zip(sizes, windows, extras)
    ]
    require_at_least(grown, 1, "the result's size")
    return TensorMeta((batch, filters, *grown), _common_dtype(x, weight, bias))


@rule("matmul", "torchloom.precise_matmul", gpu_lacks=True)
def matmul(a: TensorMeta, b: TensorMeta) -> TensorMeta:
    dtype = _common_dtype(a, b)
    if a.shape is None or b.shape is None:
        return TensorMeta(None, dtype)
    misfit = f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied"
    require(bool(a.shape and b.shape), misfit)
    same_size(a.shape[-1], b.shape[-2:][0], misfit)
    batch = broadcast(TensorMeta(a.shape[:-2], None), TensorMeta(b.shape[:-2], None)) or ()
    return TensorMeta((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), dtype)


@rule("linear", gpu_lacks=True)
def linear(x: TensorMeta, weight: TensorMeta, bias: TensorMeta | None) -> TensorMeta:
    product = matmul(x, TensorMeta(weight.with_rank(1, 2, name="weight")[::-1], weight.dtype))
    if bias is not None and bias.shape is not None and product.shape is not None:
        misfit = f"bias of shape {list(bias.shape)} does not fit a result of {list(product.shape)}"
        require(bias.rank <= product.rank, misfit)
        for size, wanted in zip(bias.shape[::-1], product.shape[::-1]):
            require(size == 1 or equal(size, wanted), misfit)
    return TensorMeta(product.shape, _common_dtype(x, weight, bias))


@rule("torchloom.attention", gpu_lacks=True)
def attention(
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    mask: TensorMeta | None,
    is_causal: bool,
    scale: float,
) -> TensorMeta:
    """Each tensor's axes are the batch, the heads, the tokens and the features."""
    (batch, heads, queries, width), dtype = query.with_rank(4), _common_dtype(query, key, value)
    require(dtype is None or dtype.is_float, f"query must hold floats, but holds {dtype}")
    _, own_heads, keys, _ = key.with_rank(4, name="key")
    features = value.with_rank(4, name="value")[3]
    require_shape(key.dims, (batch, own_heads, keys, width), "key")
    require_shape(value.dims, (batch, own_heads, keys, features), "value")
    require(equal(heads % own_heads, 0), f"query's {heads} heads must be a multiple of {own_heads}")
    if mask is not None:
        scores = TensorMeta((batch, heads, queries, keys), None)
        require_shape(broadcast(scores, mask) or scores.dims, scores.dims, "the broadcast mask")
        require(not is_causal, "attn_mask and is_causal exclude each other")
    return TensorMeta((batch, heads, queries, features), dtype)
