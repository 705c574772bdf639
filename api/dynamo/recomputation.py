"""Chooses which values of the forward pass are saved, and which the backward pass computes again.

The choice is a minimum cut of the joint graph. Saving a value costs its bytes, and computing it
again costs a share of them. What eager saves is one such cut, so we never save more.
"""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import networkx
import torch
from torch import fx

from torchloom.base import torch_dynamo
from torchloom.dynamo.nodes import bytes_of, is_size, is_tensor, is_view, origin_of, owner_of
from torchloom.dynamo.products import is_product
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.operators import (
    function_name_of,
    functions_where,
    is_random,
    op_name_of,
)

_ATEN = torch.ops.aten
_CHEAP = functions_where(lambda op: op.is_cheap_to_repeat)
# What it costs to compute a value again, as a share of the bytes that are read or written
_ELEMENTWISE_SHARE, _RESIZE_SHARE = 1 / 32, 1 / 4
# A value is computed again from at most so many large tensors, by at most so many large ops.
# Without a limit, each block of a residual network would repeat all the sums before it.
_MOST_SOURCES, _MOST_OPS = 3, 48
_LARGE_SHARE = 1 / 8  # of the value's own bytes

IsCompiled = Callable[[fx.Node], bool]


def recompute(graph: fx.Graph, forward_outputs: Collection[Any], is_compiled: IsCompiled) -> None:
    """Copies ops into the backward pass. What that still reads of the forward pass gets saved."""
    forward = dict.fromkeys(node for node in graph.nodes if torch_dynamo.is_forward(node))
    backward = [x for x in graph.nodes if x not in forward and x.op == "call_function"]
    readers = [x for x in backward if not is_size(x)]
    needed = {x for user in readers for x in user.all_input_nodes if x in forward and is_tensor(x)}
    exact = _compared_values(readers, forward)
    costs = _costs_of_repeating([x for x in forward if x not in exact], is_compiled)
    repeated = _cheapest_to_repeat(forward, needed, costs)
    # The caller may write to these after the forward pass, unless eager would have saved them.
    outputs = (owner_of(x) for x in forward_outputs if isinstance(x, fx.Node))
    exposed = {*graph.find_nodes(op="placeholder"), *outputs} - set(map(owner_of, needed))
    exposed |= _running_statistics(graph)
    last_input = max(graph.find_nodes(op="placeholder"))
    private: dict[fx.Node, fx.Node] = {}
    copies: dict[fx.Node, fx.Node] = {}

    def value_of(node: fx.Node) -> fx.Node:
        if node in repeated:
            if node not in copies:
                copies[node] = torch_dynamo.copy_for_backward(node, value_of)
            return copies[node]
        if is_tensor(node) and node in forward and owner_of(node) in exposed:
            if node not in private:
                with graph.inserting_after(max(node, last_input)):
                    private[node] = torch_dynamo.add_call(node, _ATEN.clone.default, (node,), {})
            return private[node]
        return node

    for node in readers:
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        if is_product(node) or not (is_compiled(node) or is_view(node)):
            copies.clear()  # A program may end here. The next computes its own, so none is kept.


def _running_statistics(graph: fx.Graph) -> set[fx.Node]:
    """Eager saves these, but autograd does not notice when a later call updates them."""
    norms = graph.find_nodes(op="call_function", target=_ATEN.native_batch_norm_backward.default)
    return {owner_of(x) for node in norms for x in node.args[3:5] if isinstance(x, fx.Node)}


def _compared_values(readers: Iterable[fx.Node], forward: Collection[fx.Node]) -> set[fx.Node]:
    """Values that the backward pass tests for equality, as that of `amax` does.

    Computed again in another kernel, they could differ in their last bit.
    """
    found: set[fx.Node] = set()
    waiting = [x for x in readers if x.target in (_ATEN.eq.Tensor, _ATEN.ne.Tensor)]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes if node not in forward or is_view(node) else []
    return {x for x in found if not is_view(x)}


def _share_of(node: fx.Node) -> float | None:
    """None for an op that is not worth repeating."""
    name = function_name_of(node.target)
    if is_view(node) or origin_of(node) is not node:
        return 0
    if is_random(node.target) or node.is_impure():
        return None
    if name in _CHEAP or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return _ELEMENTWISE_SHARE
    # A pool's result is no larger than its input, so reading it costs less than repeating it.
    return _RESIZE_SHARE if OPS[op_name_of(node.target)].is_resize else None


def _costs_of_repeating(nodes: Iterable[fx.Node], is_compiled: IsCompiled) -> dict[fx.Node, int]:
    """For each node that may be repeated."""
    costs: dict[fx.Node, int] = {}
    ancestors: dict[fx.Node, set[fx.Node]] = {}
    for node in nodes:
        operands = [x for x in node.all_input_nodes if bytes_of(x)]
        if node.op != "call_function" or any(map(torch_dynamo.is_checkpointed, [node, *operands])):
            continue
        is_result = origin_of(node) is not node
        if (share := _share_of(node)) is None or not is_compiled(node):
            continue
        if (is_result and origin_of(node) not in costs) or not bytes_of(node):
            continue
        behind = {y for x in operands for y in (x, *ancestors.get(x, ()))}
        large = {x for x in behind if bytes_of(x) >= _LARGE_SHARE * bytes_of(node)}
        if not share or (len(large - costs.keys()) <= _MOST_SOURCES and len(large) <= _MOST_OPS):
            costs[node] = math.ceil(share * max(map(bytes_of, [node, *operands])))
            ancestors[node] = large
    return costs


def _cheapest_to_repeat(
    forward: Iterable[fx.Node], needed: Collection[fx.Node], costs: dict[fx.Node, int]
) -> set[fx.Node]:
    """Each node is a call and a value. Cutting the edge from one to the other saves the value."""
    network = networkx.DiGraph()
    network.add_nodes_from(["forward", "backward"])
    kept = {x for x in map(owner_of, needed) if x.op == "placeholder"}  # by the caller, mostly
    numbers = {node: n for n, node in enumerate(forward) if bytes_of(node) or is_tensor(node)}
    for node, n in numbers.items():
        call, value = 2 * n, 2 * n + 1
        network.add_edge("forward", call, **({"capacity": costs[node]} if node in costs else {}))
        is_savable = is_tensor(node) and not (node in costs and is_view(node))
        cost = 0 if node in kept else bytes_of(owner_of(node))
        network.add_edge(call, value, **({"capacity": cost} if is_savable else {}))
        for x in node.all_input_nodes if node in costs else ():
            if x in numbers:
                network.add_edge(2 * numbers[x] + 1, call)
        if node in needed:
            network.add_edge(value, "backward")
    _, (_, in_backward) = networkx.minimum_cut(network, "forward", "backward")
    return {node for node, n in numbers.items() if 2 * n in in_backward}
