"""Cuts a functional graph into parts, around the ops that are left to PyTorch.

Views and arithmetic on sizes belong to no one part: they are repeated wherever they are needed.
So a part takes and gives whole tensors, and a view that leaves it is a real one, made by PyTorch.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from torchloom.dynamo.borders import Borders, is_dense, laid_out
from torchloom.dynamo.nodes import is_free, tensors_of
from torchloom.dynamo.products import is_product
from torchloom.dynamo.roles import Role
from torchloom.dynamo.scheduling import scheduled
from torchloom.dynamo.variants import Graph
from torchloom.frontend.pytorch.layouts import memory_order
from torchloom.frontend.pytorch.operators import op_name_of
from torchloom.shape_lib.indices import Order

# It takes its inputs as a list, which it empties. So each is freed after its last use.
Boxed = Callable[[list[Any]], Any]
# From a part, and the positions of its loose inputs (`borders.py`)
Compiler = Callable[[fx.GraphModule, tuple[int, ...]], Graph]


def split(
    graph: fx.GraphModule, ours: Collection[fx.Node], role: Role, compiled: Compiler
) -> Boxed:
    """Replaces each run of nodes in `ours` by a call of what `compiled` makes of it."""
    nodes, ours = list(graph.graph.nodes), set(ours)
    repeated = {x for x in nodes if x.op == "get_attr" or (x in ours and is_free(x))}
    turns = scheduled(
        nodes, ours, repeated, set(filter(is_product, ours if role.is_training else ()))
    )
    placed = [x for turn in turns for x in turn]
    runs = [run for run in turns[1::2] if any(map(tensors_of, run))]  # Others only check sizes.
    inner = {x for run in runs for x in run}
    parts = {run[-1]: _with_sources(run, repeated) for run in runs}
    rest = _with_sources([x for x in placed if x not in inner], repeated)
    passed = inner & {x for part in (rest, *parts.values()) for x in _inputs_of(part)}
    outer = _Outer(graph.graph, borders := Borders(inner, rest, role))
    for node in placed:
        if node in parts:
            results = [x for x in parts[node] if x in passed]
            part, inputs = _extract(graph, parts[node], results, borders)
            loose = tuple(n for n, x in enumerate(inputs) if x in borders.loose)
            outer.call(compiled(part, loose), inputs, results)
        elif node not in inner:
            outer.value_of(node)
    return fx.GraphModule(graph, outer.graph).forward


class _Outer:
    """The graph that PyTorch runs: its own ops, and a call for each part."""

    def __init__(self, original: fx.Graph, borders: Borders) -> None:
        self.graph, self.borders = fx.Graph(), borders
        inputs = self.graph.placeholder("inputs")
        self.values = self._items(inputs, original.find_nodes(op="placeholder"))
        self.graph.call_method("clear", (inputs,))
        self.copies: dict[tuple[fx.Node, Order], fx.Node] = {}

    def value_of(self, node: fx.Node) -> fx.Node:
        if node not in self.values:
            orders = self.borders.orders_of_operands(node)
            self.values[node] = self.graph.node_copy(
                node, lambda x: self._laid_out(x, orders[x]) if x in orders else self.value_of(x)
            )
        return self.values[node]

    def call(self, part: Graph, inputs: Sequence[fx.Node], results: Sequence[fx.Node]) -> None:
        call = self.graph.call_function(_as_function(part), tuple(map(self.value_of, inputs)))
        self.values |= self._items(call, results)

    def _items(self, sequence: fx.Node, nodes: Sequence[fx.Node]) -> dict[fx.Node, fx.Node]:
        return {
            x: self.graph.call_function(operator.getitem, (sequence, n))
            for n, x in enumerate(nodes)
        }

    def _laid_out(self, node: fx.Node, order: Order) -> fx.Node:
        if (node, order) not in self.copies:
            arguments = self.value_of(node), order
            self.copies[node, order] = self.graph.call_function(laid_out, arguments)
        return self.copies[node, order]


def _as_function(callee: Graph) -> Graph:
    """Wraps `callee` in a function, because an FX graph can only call what has a `__name__`."""

    def part(*inputs: Any) -> Any:
        return callee(*inputs)

    return part


def _with_sources(nodes: Sequence[fx.Node], repeated: Collection[fx.Node]) -> list[fx.Node]:
    """`nodes`, and all of `repeated` that they need, in the graph's order."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        sources = [x for x in waiting.pop().all_input_nodes if x in repeated and x not in found]
        found.update(sources)
        waiting += sources
    return sorted(found)


def _inputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    return sorted({x for node in nodes for x in node.all_input_nodes} - set(nodes))


def _extract(
    graph: fx.GraphModule, nodes: Sequence[fx.Node], results: Sequence[fx.Node], borders: Borders
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A graph of `nodes`, and what it takes.

    It fixes the layouts of results and of `as_strided` operands, which later ops rely on. Export
    knows less about the sizes than AOTAutograd did, and may choose others.
    """
    part, needed = fx.Graph(), _inputs_of(nodes)
    sizes = _sizes_among(needed)
    inputs = [x for x in needed if x not in sizes]
    values = {x: part.placeholder(x.name) for x in inputs}
    for x, (tensor, axis) in sizes.items():
        values[x] = part.call_function(torch.ops.aten.sym_size.int, (values[tensor], axis))
    for x, value in values.items():
        value.meta["val"] = x.meta.get("val")

    def pinned(x: fx.Node, order: Order | None = None) -> fx.Node:
        if not is_dense(x):
            return values[x]
        value = part.call_function(laid_out, (values[x], order or memory_order(x.meta["val"])))
        value.meta["val"] = x.meta["val"]
        return value

    values |= {x: pinned(x) for x in inputs if x in borders.loose}
    for node in nodes:
        is_strided = op_name_of(node.target) == "as_strided"
        values[node] = part.node_copy(node, pinned if is_strided else values.__getitem__)
    part.output([pinned(x, borders.order_of_result(x)) for x in results])
    return fx.GraphModule(graph, part), inputs


def _sizes_among(inputs: Sequence[fx.Node]) -> dict[fx.Node, tuple[fx.Node, int]]:
    """Maps each integer input that is a size of a tensor input to that tensor and axis.

    If the two were separate inputs, export would not know that they are equal.
    """
    examples = {x: x.meta.get("val") for x in inputs}
    axes = {
        str(size): (x, axis)
        for x, example in examples.items()
        for axis, size in enumerate(getattr(example, "shape", ()))
    }
    numbers = {x: str(n) for x, n in examples.items() if isinstance(n, torch.SymInt)}
    return {x: axes[name] for x, name in numbers.items() if name in axes}
