"""Which convolutions and matrix products a training step leaves to PyTorch.

Its weights change in every step, so we would pack them in every call. And their gradients come from
PyTorch, so a program would end at each layer anyway. Wide products are then no faster with us.
"""

from typing import Any

import torch
from torch import fx

from torchloom.frontend.pytorch.layouts import hint

_ATEN = torch.ops.aten
_CONVOLUTION, _BACKWARD = _ATEN.convolution.default, _ATEN.convolution_backward.default
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"}


def is_faster_in_pytorch(node: fx.Node) -> bool:
    if node.target is _BACKWARD:
        return bool(output_mask(node)[1]) or not is_depthwise(node)
    if node.target is _CONVOLUTION:
        return not is_depthwise(node)
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return name in _MATRIX_PRODUCTS or name.startswith("_scaled_dot_product_")


def output_mask(backward: fx.Node) -> Any:
    """Whether it gives the gradient of the input, of the weight, and of the bias."""
    return backward.args[-1]


def is_depthwise(node: fx.Node) -> bool:
    """Whether a convolution, or its backward op, filters each channel by itself."""
    x, weight = _input_and_weight(node)
    return bool(
        x.is_cpu and hint(weight.shape[1]) == 1 and hint(weight.shape[0]) == hint(x.size(1))
    )


def images_to_interleave(node: fx.Node) -> tuple[Any, ...]:
    """The operands of a convolution of PyTorch's that it should get with channels last.

    oneDNN then reorders only the weights. That pays unless they are larger than the images.
    """
    if node.target not in (_CONVOLUTION, _BACKWARD) or not is_faster_in_pytorch(node):
        return ()
    x, weight = _input_and_weight(node)
    if x.is_cpu and x.dim() == 4 and hint(x.numel()) >= hint(weight.numel()):
        return node.args[: 1 + (node.target is _BACKWARD)]
    return ()


def _input_and_weight(node: fx.Node) -> tuple[torch.Tensor, torch.Tensor]:
    operands: Any = node.args[1:] if node.target is _BACKWARD else node.args
    return operands[0].meta["val"], operands[1].meta["val"]
