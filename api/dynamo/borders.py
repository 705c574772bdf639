"""How tensors lie in memory as they pass between our programs and PyTorch's ops.

Each op behaves as if its operands lay as in the trace. In training, some really lie otherwise, and
are called loose: incoming gradients, saved tensors, and images around a convolution. A program
reads a loose tensor in place. For any other op that needs the traced layout, PyTorch copies it.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from torchloom.dynamo.nodes import is_tensor, is_view, origin_of
from torchloom.dynamo.products import images_to_interleave
from torchloom.dynamo.roles import Role
from torchloom.dynamo.variants import is_always_dense
from torchloom.frontend.pytorch.layouts import channels_last, copy_in_order, memory_order
from torchloom.shape_lib.indices import Order

_INTERLEAVED = channels_last(4)


def laid_out(x: torch.Tensor, order: Order) -> Any:
    """`x` if it is dense in this order of axes, and otherwise a copy that is."""
    return x if x.permute(order).is_contiguous() else copy_in_order(x, order)


def is_dense(node: fx.Node) -> bool:
    return is_tensor(node) and is_always_dense(node.meta["val"])


class Borders:
    """`inner` are the nodes that programs compute, and `outer` those that PyTorch does."""

    def __init__(self, inner: Collection[fx.Node], outer: Collection[fx.Node], role: Role) -> None:
        self.role = role
        self.images = {x: images_to_interleave(x) if role.is_training else () for x in outer}
        results = {x for x in outer if self.images[origin_of(x)] and is_dense(x)}
        operands = {x for images in self.images.values() for x in images}
        as_traced = {x for user in outer for x in self._needed_as_traced(user)}
        around = _images_around(results | operands, inner)
        self.interleaved = {x for x in around if x in inner and is_dense(x)} - as_traced
        given = {x for x in outer if role.is_backward and x.op == "placeholder" and is_dense(x)}
        self.loose = given | results | self.interleaved

    def order_of_result(self, node: fx.Node) -> Order:
        """The layout in which a program gives it."""
        return _INTERLEAVED if node in self.interleaved else memory_order(node.meta.get("val"))

    def orders_of_operands(self, user: fx.Node) -> dict[fx.Node, Order]:
        """For one of PyTorch's nodes, the layouts that its operands must be brought into."""
        loose = (x for x in self._needed_as_traced(user) if x in self.loose)
        orders = {x: memory_order(x.meta["val"]) for x in loose}
        return orders | dict.fromkeys(self.images[user], _INTERLEAVED)

    def _needed_as_traced(self, user: fx.Node) -> list[fx.Node]:
        if user.op == "output":
            outputs: Any = user.args[0]
            return [x for x in outputs[: len(outputs) - self.role.saved] if isinstance(x, fx.Node)]
        if user.target in (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default):
            return []
        return [x for x in user.all_input_nodes if x not in self.images[user]]


def _images_around(images: set[fx.Node], inner: Collection[fx.Node]) -> set[fx.Node]:
    """The images that our ops connect with these, through no view that would reorder their axes."""
    found, waiting = set(images), list(images)
    while waiting:
        node = waiting.pop()
        sources = node.all_input_nodes if _keeps_axes(node, inner) else []
        for x in [*sources, *(user for user in node.users if _keeps_axes(user, inner))]:
            if x not in found and _holds_an_image(x):
                found.add(x)
                waiting.append(x)
    return found


def _keeps_axes(node: fx.Node, inner: Collection[fx.Node]) -> bool:
    if not is_view(node):
        return node in inner
    reorders = node.target in (torch.ops.aten.permute.default, torch.ops.aten.transpose.int)
    return not reorders and _holds_an_image(node) and _holds_an_image(node.all_input_nodes[0])


def _holds_an_image(node: fx.Node) -> bool:
    value = node.meta.get("val")
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, torch.Tensor) and first.dim() == 4
