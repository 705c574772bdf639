"""Which convolutions and matrix products a training step leaves to PyTorch.

Weights change in every step, so we pack them in every call. We are still faster for depthwise
convolutions. In float32 we also are for a plain matrix product, for a few filters, which oneDNN
pads to a whole vector, and for a single volume, whose patches PyTorch often stores first.
Elsewhere oneDNN is as fast.
"""

from typing import Any

import torch
from torch import fx

from torchloom.dynamo.nodes import bytes_of
from torchloom.frontend.pytorch.layouts import hint
from torchloom.frontend.pytorch.operators import function_name_of

_ATEN = torch.ops.aten
_CONVOLUTION, _BACKWARD = _ATEN.convolution.default, _ATEN.convolution_backward.default
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"}
_NEGLIGIBLE_BYTES = 1 << 20
_FEW_FILTERS = 3


def is_product(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    return function_name_of(node.target) in _MATRIX_PRODUCTS or node.target in (
        _CONVOLUTION,
        _BACKWARD,
    )


def is_faster_in_pytorch(node: fx.Node) -> bool:
    if node.target in (_CONVOLUTION, _BACKWARD):
        is_for_weight = node.target is _BACKWARD and output_mask(node)[1]
        return is_for_weight or not is_our_kind_of_convolution(node)
    if is_product(node):
        return not _is_float32_on_cpu(node.meta["val"]) or _is_mostly_one_matrix(node)
    return function_name_of(node.target).startswith("_scaled_dot_product_")


def output_mask(backward: fx.Node) -> Any:
    """Whether it gives the gradient of the input, of the weight, and of the bias."""
    return backward.args[-1]


def is_our_kind_of_convolution(node: fx.Node) -> bool:
    """Whether it, or the one whose backward op it is, is of a kind that we run faster."""
    x, weight = _input_and_weight(node)
    if not x.is_cpu or not all(isinstance(size, int) for size in weight.shape):
        return False
    outputs, inputs, *taps = map(hint, weight.shape)
    is_depthwise = inputs == 1 and outputs == hint(x.size(1))
    options: Any = node.args[:-1] if node.target is _BACKWARD else node.args
    *_, is_transposed, _output_padding, groups = options
    is_one_volume = x.dim() == 5 and hint(x.size(0)) == 1
    is_wasteful = groups == 1 and not is_transposed and (outputs <= _FEW_FILTERS or is_one_volume)
    return is_depthwise or ((set(taps) == {1} or is_wasteful) and _is_float32_on_cpu(x))


def images_to_interleave(node: fx.Node) -> tuple[Any, ...]:
    """The operands of a convolution of PyTorch's that it should get with channels last.

    oneDNN then reorders only the weights. That pays unless they are larger than the images.
    """
    if node.target not in (_CONVOLUTION, _BACKWARD) or not is_faster_in_pytorch(node):
        return ()
    x, weight = _input_and_weight(node)
    least_ratio = 1
    if is_our_kind_of_convolution(node):
        # Its images have channels last anyway. But for the weights of a depthwise one, oneDNN then
        # takes about 1 KB of scratch memory each.
        least_ratio = 64 if weight.shape[1] == 1 else 0
    if x.is_cpu and x.dim() == 4 and hint(x.numel()) >= least_ratio * hint(weight.numel()):
        return node.args[: 1 + (node.target is _BACKWARD)]
    return ()


def _is_mostly_one_matrix(node: fx.Node) -> bool:
    """As a classifier is, for a small batch. A packed copy of that matrix would set the peak."""
    *others, largest = sorted(map(bytes_of, [node, *node.all_input_nodes]))
    return largest > max(_NEGLIGIBLE_BYTES, 8 * sum(others))


def _is_float32_on_cpu(x: torch.Tensor) -> bool:
    return x.is_cpu and x.dtype is torch.float32


def _input_and_weight(node: fx.Node) -> tuple[torch.Tensor, torch.Tensor]:
    operands: Any = node.args[1:] if node.target is _BACKWARD else node.args
    return operands[0].meta["val"], operands[1].meta["val"]
