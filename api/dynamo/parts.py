"""Cuts a functional graph into parts, around the ops that are left to PyTorch.

Views and arithmetic on sizes belong to no one part: they are repeated wherever they are needed.
So a part takes and gives whole tensors, and a view that leaves it is a real one, made by PyTorch.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from torchloom.base.torch_internals import pytree
from torchloom.dynamo.variants import Graph
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.operators import SIZE_ARITHMETIC, op_name_of

_SIZES = ("sym_size.int", "sym_stride.int", "sym_storage_offset", "sym_numel")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that it takes and gives."""
    values = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return [x for x in values if isinstance(x, torch.Tensor)]


def is_free(node: fx.Node) -> bool:
    """Whether it computes no element of a tensor, and so may be repeated."""
    if node.target is operator.getitem:
        return is_free(node.all_input_nodes[0])
    is_size = node.target in SIZE_ARITHMETIC or op_name_of(node.target) in _SIZES
    is_view = (
        getattr(node.target, "is_view", False) or OPS[op_name_of(node.target)].is_unmarked_view
    )
    return is_size or is_view


def split(
    graph: fx.GraphModule, ours: Collection[fx.Node], compiled: Callable[[fx.GraphModule], Graph]
) -> Graph:
    """Replaces each run of consecutive nodes in `ours` by a call of `compiled(run)`."""
    nodes, ours = list(graph.graph.nodes), set(ours)
    repeated = {x for x in nodes if x.op == "get_attr" or (x in ours and is_free(x))}
    placed = [x for x in nodes if x not in repeated]
    runs = [list(run) for is_ours, run in itertools.groupby(placed, ours.__contains__) if is_ours]
    runs = [run for run in runs if any(map(tensors_of, run))]  # Others only check sizes.
    inner = {x for run in runs for x in run}
    parts = {run[-1]: _with_sources(run, repeated) for run in runs}
    rest = _with_sources([x for x in placed if x not in inner], repeated)
    passed = inner & {x for part in (rest, *parts.values()) for x in _inputs_of(part)}

    outer = fx.Graph()
    values: dict[fx.Node, fx.Node] = {}

    def value_of(node: fx.Node) -> fx.Node:
        if node not in values:
            values[node] = outer.node_copy(node, value_of)
        return values[node]

    for node in placed:
        if node in parts:
            results = [x for x in parts[node] if x in passed]
            part, inputs = _extract(graph, parts[node], results)
            call = outer.call_function(_as_function(compiled(part)), tuple(map(value_of, inputs)))
            for n, result in enumerate(results):
                values[result] = outer.call_function(operator.getitem, (call, n))
        elif node not in inner:
            value_of(node)
    return fx.GraphModule(graph, outer).forward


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
    graph: fx.GraphModule, nodes: Sequence[fx.Node], results: Sequence[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A graph of `nodes`, and what it takes."""
    part, needed = fx.Graph(), _inputs_of(nodes)
    sizes = _sizes_among(needed)
    inputs = [x for x in needed if x not in sizes]
    values = {x: part.placeholder(x.name) for x in inputs}
    for x, (tensor, axis) in sizes.items():
        values[x] = part.call_function(torch.ops.aten.sym_size.int, (values[tensor], axis))
    for x, value in values.items():
        value.meta["val"] = x.meta.get("val")
    for node in nodes:
        values[node] = part.node_copy(node, values.__getitem__)
    part.output([values[x] for x in results])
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
