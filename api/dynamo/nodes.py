"""Facts about the nodes of a graph from AOTAutograd."""

import operator

import torch
from torch import fx

from torchloom.base.torch_internals import pytree
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.layouts import hint
from torchloom.frontend.pytorch.operators import SIZE_ARITHMETIC, op_name_of

_SIZES = ("sym_size.int", "sym_stride.int", "sym_storage_offset", "sym_numel")
_EMPTY = (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_permuted.default)


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that it takes and gives."""
    values = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return [x for x in values if isinstance(x, torch.Tensor)]


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def bytes_of(node: fx.Node) -> int:
    """The size of what it gives, for the example inputs."""
    values = pytree.tree_leaves(node.meta.get("val"))
    return sum(hint(x.numel()) * x.itemsize for x in values if isinstance(x, torch.Tensor))


def origin_of(node: fx.Node) -> fx.Node:
    """The call that computes it: itself, unless it picks one of several results."""
    return origin_of(node.all_input_nodes[0]) if node.target is operator.getitem else node


def is_size(node: fx.Node) -> bool:
    return node.target in SIZE_ARITHMETIC or op_name_of(node.target) in _SIZES


def is_view(node: fx.Node) -> bool:
    target = origin_of(node).target
    return getattr(target, "is_view", False) or OPS[op_name_of(target)].is_unmarked_view


def owner_of(node: fx.Node) -> fx.Node:
    """The node that owns its memory."""
    return owner_of(node.all_input_nodes[0]) if is_view(node) else node


def is_free(node: fx.Node) -> bool:
    """Whether it computes no element of a tensor, and so may be repeated."""
    return is_size(node) or is_view(node) or node.target in _EMPTY
