"""For a GPU: convolutions, matrix products and attention, each as one `loom.external`.

The changes of layout around it are ordinary ops. So they fuse, or cancel, or fold into weights.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import add
from typing import Any

from torchloom.dialects.loom_external import ExternalOp
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import contraction, lowers, lowers_for_gpu
from torchloom.shape_lib.dtypes import FLOAT32, FLOAT64
from torchloom.shape_lib.indices import Order, Shape, inverse
from torchloom.shape_lib.meta import Ranked, per_axis
from torchloom.shape_lib.rules.contraction import convolution_windows
from torchloom.shape_lib.symbolic import Dim, constant
from torchloom.shape_lib.windows import Window

_TOKENS_FIRST = (0, 2, 1, 3)  # The fused kernels of attention have the heads within each token.
_CHANNELS_IN_A_VECTOR = 8


def permuted(x: Tensor, order: Order) -> Tensor:
    if order == tuple(sorted(order)):
        return x
    b, like = x.builder, Ranked(tuple(x.shape[axis] for axis in order), x.dtype)

    def make() -> Tensor:
        return b.tabulate(like, lambda *index: x[[index[n] for n in inverse(order)]])

    return b.shared(("permuted", x.ssa, order), make, lambda _: 0)


def _row_major(x: Ranked) -> Order:
    return tuple(range(x.rank))


def _call(
    function: str,
    result: Ranked,
    inputs: Sequence[Tensor],
    orders: Sequence[Order] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Tensor:
    b, orders = inputs[0].builder, orders or [*map(_row_major, (*inputs, result))]
    output = b.empty(Ranked(tuple(result.shape[axis] for axis in orders[-1]), result.dtype))
    operands = [x.ssa for x in (*map(permuted, inputs, orders), output)]
    op = b.add(ExternalOp.of(function, options or {}, operands, orders))
    return permuted(b.adopt(op.results[0], output.shape), inverse(orders[-1]))


def _with_bias(sums: Tensor, bias_at: Callable[[Shape], Value]) -> Tensor:
    wide = sums.dtype.widened
    return sums.builder.tabulate(sums, lambda *at: sums[at].to(wide) + bias_at(at).to(wide))


def _suits_a_library(*inputs: Tensor) -> bool:
    return all(x.dtype.is_float and 0 not in x.shape for x in inputs)


def _likes_channels_last(x: Tensor, groups: int) -> bool:
    """Tensor cores do. PyTorch has that layout only for images and volumes, and not in float64."""
    if x.rank not in (4, 5) or x.dtype is FLOAT64:
        return False
    if groups == 1 or groups != x.shape[1]:
        return True
    # On planes, a depthwise filter is PyTorch's own kernel. That never rounds to TF32.
    return x.dtype is not FLOAT32 and x.rank == 4 and groups % _CHANNELS_IN_A_VECTOR == 0


@lowers_for_gpu("convolution")
def convolution(
    b: TensorBuilder, result: Ranked, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    if not _suits_a_library(x, weight) or x.rank > 5:
        return contraction.convolution(b, result, x, weight, bias, *options)
    stride, padding, dilation, transposed, output_padding, groups = options
    windows = convolution_windows(weight, stride, padding, dilation)
    if transposed and not all(isinstance(n, int) for n in (*padding, *output_padding)):
        return _cropped_from_the_largest(result, x, weight, bias, windows, groups)
    extras = per_axis(output_padding if transposed else [0], len(windows), "output_padding")
    keywords = {
        "stride": [constant(window.stride) for window in windows],
        "padding": [constant(window.before) for window in windows],
        "dilation": [constant(window.dilation) for window in windows],
        "transposed": bool(transposed),
        "output_padding": list(map(constant, extras)),
        "groups": constant(groups),
    }
    is_last = _likes_channels_last(x, constant(groups))
    order = (0, *range(2, x.rank), 1) if is_last else _row_major(x)
    sums = _call("convolution", result, [x, weight], [order] * 3, keywords)
    # PyTorch adds a bias in a kernel of its own. Ours can do more.
    return sums if bias is None else _with_bias(sums, lambda index: bias[index[1]])


def _cropped_from_the_largest(
    result: Ranked,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    windows: Sequence[Window],
    groups: Dim,
) -> Tensor:
    """A transposed convolution with dynamic paddings. A call's options must be constants."""
    b, strides, dilations = x.builder, [w.stride for w in windows], [w.dilation for w in windows]
    extras = [max(constant(w.stride), constant(w.dilation)) - 1 for w in windows]
    sizes = ((n - 1) * w.stride + w.extent + e for n, w, e in zip(x.shape[2:], windows, extras))
    like, options = Ranked((*result.shape[:2], *sizes), x.dtype), (dilations, True, extras, groups)
    largest = convolution(b, like, x, weight, bias, strides, [0], *options)
    starts = (0, 0, *(w.before for w in windows))
    return b.tabulate(result, lambda *index: largest[list(map(add, index, starts))])


@lowers_for_gpu("matmul")
def matmul(b: TensorBuilder, result: Ranked, x: Tensor, y: Tensor) -> Tensor:
    if not _suits_a_library(x, y) or contraction.is_short_product(x.shape, y.shape):
        return contraction.matmul(b, result, x, y)
    return _call("matmul", result, [x, y])


@lowers_for_gpu("linear")
def linear(
    b: TensorBuilder, result: Ranked, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if not _suits_a_library(x, weight) or contraction.is_short_product(x.shape, weight.shape[::-1]):
        return contraction.linear(b, result, x, weight, bias)
    if bias is None or (weight.rank == 2 and bias.shape == weight.shape[:1]):
        return _call("linear", result, [x, weight] if bias is None else [x, weight, bias])
    return _with_bias(_call("linear", result, [x, weight]), bias.broadcast_at)


@lowers("torchloom.attention")
def attention(
    b: TensorBuilder,
    result: Ranked,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> Tensor:
    inputs, orders = [query, key, value], list[Order]([_TOKENS_FIRST] * 4)
    if mask is not None:
        # The fused kernels take a mask of four axes, and broadcast along none of its last two.
        batch: tuple[Dim, ...] = (1, 1, *mask.shape[:-2])[-2:]
        like = Ranked((*batch, query.shape[2], key.shape[2]), mask.dtype)
        inputs.append(b.tabulate(like, lambda *index: mask.broadcast_at(index)))
        orders.insert(3, _row_major(like))
    is_grouped = query.shape[1] != key.shape[1]
    options = {"is_causal": bool(is_causal), "scale": float(scale), "enable_gqa": is_grouped}
    return _call("attention", result, inputs, orders, options)
