"""Convolutions, matrix products and attention."""

from collections.abc import Sequence
from typing import Literal

from torchloom.passes.decompositions.deformable import deformable_convolution
from torchloom.passes.onnx import converts
from torchloom.passes.onnx.ops import Ints, OnnxOps, Tensor
from torchloom.passes.onnx.views import padded
from torchloom.passes.onnx.windows import AutoPad, halves, listed, windows_of
from torchloom.shape_lib.dtypes import BOOL
from torchloom.shape_lib.meta import require
from torchloom.shape_lib.symbolic import Dim, all_of, equal, maximum
from torchloom.shape_lib.windows import Window


def _kernel(x: Tensor, weight: Tensor, kernel_shape: Ints) -> Sequence[Dim]:
    kernel = weight.with_rank(x.rank, name="the weight")[2:]
    fits = len(kernel_shape) in (0, len(kernel)) and all_of(*map(equal, kernel, kernel_shape))
    require(fits, f"kernel_shape is {list(kernel_shape)}, but the weight's is {list(kernel)}")
    return kernel


def _shared_padding(before: Dim, after: Dim) -> int:
    """The padding that an aten convolution can take, which is static and the same on both sides."""
    return max(min(before, after), 0) if isinstance(before, int) and isinstance(after, int) else 0


def padded_for_convolution(
    ops: OnnxOps,
    x: Tensor,
    weight: Tensor,
    kernel_shape: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    auto_pad: AutoPad,
    fill: Tensor | float = 0,
) -> tuple[Tensor, Sequence[Window], Sequence[int]]:
    """`x` with the padding that the op cannot take, the windows, and the rest of the padding."""
    kernel = _kernel(x, weight, kernel_shape)
    windows = windows_of(x.shape[2:], kernel, strides, pads, dilations, auto_pad)
    shared = [_shared_padding(w.before, w.after) for w in windows]
    margins = [(w.before - n, w.after - n) for w, n in zip(windows, shared)]
    return padded(ops, x, margins, ops.number(fill)), windows, shared


def _convolved(
    ops: OnnxOps,
    tensors: Sequence[Tensor | None],
    windows: Sequence[Window],
    padding: Sequence[int],
    group: int,
    output_padding: Sequence[Dim] | None = None,
) -> Tensor:
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    transposed, extra = output_padding is not None, output_padding or [0] * len(windows)
    return ops("convolution", *tensors, strides, padding, dilations, transposed, extra, group)


@converts("Conv")
def convolution(
    ops: OnnxOps,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    geometry = kernel_shape, strides, pads, dilations, auto_pad
    x, windows, shared = padded_for_convolution(ops, x, weight, *geometry)
    return _convolved(ops, [x, weight, bias], windows, shared, group)


@converts("DeformConv")
def deformable(
    ops: OnnxOps,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    /,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = len(_kernel(x, weight, kernel_shape))
    result = deformable_convolution(
        ops,
        *(ops.widened(own) for own in (x, weight, offset)),
        *(own and ops.widened(own) for own in (mask, bias)),
        stride=listed(strides, rank, "strides", 1),
        padding=listed(pads, 2 * rank, "pads", 0),
        dilation=listed(dilations, rank, "dilations", 1),
        groups=group,
        offset_groups=offset_group,
    )
    return ops.cast(result, x.dtype)


@converts("ConvTranspose")
def transposed_convolution(
    ops: OnnxOps,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    sizes, kernel = x.shape[2:], _kernel(x, weight, kernel_shape)
    windows = windows_of(sizes, kernel, strides, pads, dilations, auto_pad)
    extras = listed(output_padding, len(sizes), "output_padding", 0)
    margins = [(w.before, w.after) for w in windows]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = [size * w.stride for size, w in zip(sizes, windows)]
        if output_shape:
            wanted = list(listed(output_shape[-len(sizes) :], len(sizes), "output_shape", 1))
        for axis, w in enumerate(windows):
            excess = (sizes[axis] - 1) * w.stride + w.extent + extras[axis] - wanted[axis]
            before, _ = halves(maximum(excess, 0), auto_pad)
            margins[axis] = (before, excess - before)
    shared = [_shared_padding(*margin) for margin in margins]
    remaining = [(n - before, n - after) for (before, after), n in zip(margins, shared)]
    if all(margin == (0, 0) for margin in remaining):
        return _convolved(ops, [x, weight, bias], windows, shared, group, extras)
    # The added padding gets the bias too.
    sums = padded(
        ops, _convolved(ops, [x, weight, None], windows, shared, group, extras), remaining
    )
    return ops("add.Tensor", sums, ops("view", bias, [-1, *[1] * len(sizes)]), 1) if bias else sums


@converts("MatMul")
def matrix_product(ops: OnnxOps, a: Tensor, b: Tensor, /) -> Tensor:
    return ops("matmul", a, b)


@converts("Gemm")
def general_product(
    ops: OnnxOps,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    b.with_rank(2, name="B")
    a = ops("mT", a) if transA and a.rank > 1 else a
    y = ops("matmul", a, ops("t", b) if transB else b)
    y = y if alpha == 1 else ops("mul.Scalar", y, alpha)
    if c and beta != 0:
        c = c if beta == 1 else ops("mul.Scalar", c, beta)
        y = ops("add.Tensor", y, ops("expand", c, list(y.shape), False), 1)
    return ops.cast(y, a.dtype)


@converts("Einsum")
def einsum(ops: OnnxOps, first: Tensor, /, *others: Tensor, equation: str) -> Tensor:
    return ops.cast(ops("einsum", equation, [first, *others], None), first.dtype)


def _by_head(ops: OnnxOps, x: Tensor, heads: int | None, name: str) -> Tensor:
    if len(x.with_rank(3, 4)) == 4:
        require(heads is None or equal(x.shape[1], heads), f"{name} is not {x.shape[1]}")
        return x
    require(heads is not None, f"needs {name} for inputs of 3 dimensions")
    return ops("transpose.int", ops("unflatten.int", x, 2, [heads, -1]), 1, 2)


@converts("Attention")
def attention(
    ops: OnnxOps,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    /,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: Literal[0] = 0,
    qk_matmul_output_mode: Literal[0] = 0,
    softmax_precision: Literal[1] = 1,
    left_window_size: Literal[-1] = -1,
    right_window_size: Literal[-1] = -1,
) -> Tensor:
    q = _by_head(ops, query, q_num_heads, "q_num_heads")
    k, v = (_by_head(ops, x, kv_num_heads, "kv_num_heads") for x in (key, value))
    if mask:
        hidden = False if mask.dtype is BOOL else float("-inf")
        missing = k.shape[2] - mask.shape[ops.axis(mask, -1)]
        require(missing >= 0, "the mask is longer than the keys")
        if ops.opset >= 24:
            mask = padded(ops, mask, [(0, missing)], hidden)
        if is_causal:
            earlier = ops("tril", ops.full([q.shape[2], k.shape[2]], True, BOOL), 0)
            mask = ops("where.ScalarOther", earlier, mask, hidden)
    is_masked_inside, is_grouped = bool(is_causal) and not mask, q.shape[1] != k.shape[1]
    y = ops("scaled_dot_product_attention", q, k, v, mask, 0.0, is_masked_inside, scale, is_grouped)
    return y if query.rank == 4 else ops("flatten.using_ints", ops("transpose.int", y, 1, 2), 2, 3)


@converts("Det")
def determinant(ops: OnnxOps, x: Tensor, /) -> Tensor:
    return ops.cast(ops("linalg_det", ops.widened(x)), x.dtype)
