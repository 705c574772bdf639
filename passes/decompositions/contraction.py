"""The variants of convolution and of the matrix product, and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torchloom.dialects.shorthands import Ops, converted, filled
from torchloom.passes.decompositions import decomposes, decomposes_for_gpu
from torchloom.shape_lib.dtypes import BOOL, INTEGERS
from torchloom.shape_lib.meta import TensorMeta, per_axis, require, require_shape, same_size
from torchloom.shape_lib.symbolic import Dim, Float, equal, real, trunc

Ints = Sequence[Dim]


def _batched(ops: Ops, rank: int, x: TensorMeta, weight: TensorMeta, *arguments: Any) -> Any:
    weight.with_rank(rank + 2, name="weight")
    if len(x.with_rank(rank + 1, rank + 2)) == rank + 2:
        return ops("convolution", x, weight, *arguments)
    return ops("squeeze.dim", ops("convolution", ops("unsqueeze", x, 0), weight, *arguments), 0)


def forward(
    rank: int,
    ops: Ops,
    x: TensorMeta,
    weight: TensorMeta,
    bias: TensorMeta | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: Dim,
) -> Any:
    if isinstance(padding, str):
        require(padding in ("valid", "same"), f"padding must be 'valid' or 'same', not '{padding}'")
        is_same = padding == "same"
        require(
            not is_same or set(stride) == {1}, f"padding 'same' needs stride 1, not {list(stride)}"
        )
        kernel = weight.with_rank(rank + 2, name="weight")[2:]
        totals = [
            (k - 1) * d * is_same for k, d in zip(kernel, per_axis(dilation, rank, "dilation"))
        ]
        padding = [total // 2 for total in totals]
        if any(total % 2 != 0 for total in totals):
            x = ops("constant_pad_nd", x, [n for total in totals[::-1] for n in (0, total % 2)], 0)
    return _batched(ops, rank, x, weight, bias, stride, padding, dilation, False, [0], groups)


def transposed(
    rank: int,
    ops: Ops,
    x: TensorMeta,
    weight: TensorMeta,
    bias: TensorMeta | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: Dim,
    dilation: Ints,
) -> Any:
    return _batched(
        ops, rank, x, weight, bias, stride, padding, dilation, True, output_padding, groups
    )


for _rank in (1, 2, 3):
    decomposes.each(
        {
            f"conv{_rank}d": partial(forward, _rank),
            f"conv{_rank}d.padding": partial(forward, _rank),
            f"conv_transpose{_rank}d" + ".input" * (_rank > 1): partial(transposed, _rank),
        },
        gpu_lacks=True,
    )


@decomposes("_convolution", gpu_lacks=True)
def traced_convolution(ops: Ops, *arguments: Any) -> Any:
    return ops("convolution", *arguments[:9])  # The rest are cuDNN's settings.


def product_of_ranks(first: int, second: int, ops: Ops, a: TensorMeta, b: TensorMeta) -> Any:
    left, right = a.with_rank(first, name="self"), b.with_rank(second, name="the second matrix")
    for ours, theirs in zip(left[:-2], right):
        same_size(ours, theirs, f"the batch sizes {ours} and {theirs} must be equal")
    return ops("matmul", a, b)


for _name, _ranks in {"dot": (1, 1), "mv": (2, 1), "mm": (2, 2), "bmm": (3, 3)}.items():
    decomposes(_name, gpu_lacks=True)(partial(product_of_ranks, *_ranks))


def added_product(
    name: str, ops: Ops, x: TensorMeta, a: TensorMeta, b: TensorMeta, *scales: Dim | Float
) -> Any:
    product = ops(name, a, b)
    beta, alpha = (trunc(n) if product.dtype in INTEGERS else n for n in scales)
    product = product if alpha == 1 else ops("mul.Scalar", product, alpha)
    if beta == 0:  # Then `x` is ignored, even its NaNs.
        return product
    return ops("add.Tensor", product, ops("expand", x, product.dims, False), beta)


decomposes("addmm", gpu_lacks=True)(partial(added_product, "mm"))
decomposes("baddbmm", gpu_lacks=True)(partial(added_product, "bmm"))


@decomposes("addbmm", gpu_lacks=True)
def added_products(ops: Ops, x: TensorMeta, a: TensorMeta, b: TensorMeta, *scales: Float) -> Any:
    """The sum of the products is one product, of the matrices laid end to end."""
    (count, rows, inner), given = a.with_rank(3, name="batch1"), b.with_rank(3, name="batch2")
    require_shape(given, (count, inner, given[2]), "batch2")
    wide = ops("view", ops("transpose.int", a, 0, 1), [rows, count * inner])
    return added_product("mm", ops, x, wide, ops("view", b, [count * inner, given[2]]), *scales)


@decomposes("scaled_dot_product_attention", gpu_lacks=True)
def attention(
    ops: Ops,
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    mask: TensorMeta | None,
    dropout_p: Float,
    is_causal: bool,
    scale: Float | None,
    enable_gqa: bool,
) -> Any:
    require(dropout_p == 0, f"dropout_p is {dropout_p}, and random results cannot be compiled")
    require(mask is None or not is_causal, "attn_mask and is_causal exclude each other")
    dtype = query.dtype
    require(key.dtype == value.dtype == dtype, "query, key and value must have one dtype")
    query, key, value = (converted(ops, x, dtype and dtype.widened) for x in (query, key, value))
    if enable_gqa:
        key, value = (_with_heads(ops, x, query.dims[-3]) for x in (key, value))
    scale = real("div", 1, real("sqrt", query.dims[-1])) if scale is None else scale
    scores = ops("mul.Scalar", ops("matmul", query, ops("transpose.int", key, -2, -1)), scale)
    if is_causal:
        mask = ops("tril", filled(ops, scores.dims[-2:], True, BOOL), 0)
    if mask is not None and mask.dtype is BOOL:
        scores = ops("masked_fill.Scalar", scores, ops("logical_not", mask), float("-inf"))
    elif mask is not None:
        scores = ops("add.Tensor", scores, mask, 1)
    # A row that is masked out altogether attends to nothing.
    weights = ops("softmax.int" if mask is None else "_safe_softmax", scores, -1, None)
    return converted(ops, ops("matmul", weights, value), dtype)


@decomposes_for_gpu("scaled_dot_product_attention")
def fused_attention(
    ops: Ops,
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    mask: TensorMeta | None,
    dropout_p: Float,
    is_causal: bool,
    scale: Float | None,
    enable_gqa: bool,
) -> Any:
    """Keeps whole the forms for which PyTorch may have a fused kernel."""
    tensors = query, key, value
    if dropout_p != 0 or not all(x.rank == 4 and 0 not in x.dims for x in tensors):
        return None
    scale = real("div", 1, real("sqrt", query.dims[-1])) if scale is None else scale
    broadcasts = any(
        len({x.dims[axis] == 1 for x in (tensors[1:] if axis and enable_gqa else tensors)}) > 1
        for axis in (0, 1)
    )
    fits = mask is None or (not is_causal and mask.rank <= 4 and mask.dtype in (BOOL, query.dtype))
    fits &= not enable_gqa or key.dims[1] == value.dims[1]
    if broadcasts or not fits or not isinstance(scale, int | float):
        return None
    if not enable_gqa:
        same_size(query.dims[1], key.dims[1], "query and key must have equally many heads")
    return ops("torchloom.attention", query, key, value, mask, is_causal, float(scale))


def _with_heads(ops: Ops, x: TensorMeta, heads: Dim) -> Any:
    *batch, own, length, width = x.dims
    require(equal(heads % own, 0), f"query's {heads} heads must be a multiple of {own}")
    shared = ops(
        "expand", ops("unsqueeze", x, -3), [*batch, own, heads // own, length, width], False
    )
    return ops("flatten.using_ints", shared, -4, -3)
