"""Captures `torch.cond` and `torch.while_loop`.

PyTorch would hand their functions to Dynamo, out of sight of our guards. Here they run in the trace
of the model like any other code, and their nodes are then moved into graphs of their own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import fx

from torchloom.base.errors import CompileError
from torchloom.base.torch_control import (
    COND,
    WHILE_LOOP,
    attach_graph,
    call_node,
    is_graph,
    node_for,
    record_as,
    unknown_integer,
    untraced,
    within_a_region,
)
from torchloom.base.torch_internals import current_tracer, pytree, statically_known_true
from torchloom.frontend.pytorch.aliases import (
    storages,
    written_by,
)
from torchloom.frontend.pytorch.capture.twin_gradients import without_gradient
from torchloom.frontend.pytorch.capture.views import deciding_layouts
from torchloom.frontend.pytorch.capture.vision import diverted
from torchloom.frontend.pytorch.layouts import memory_order
from torchloom.frontend.pytorch.operators import SIZE_ARITHMETIC, op_name_of
from torchloom.shape_lib.indices import Order

_INTEGER = int | torch.SymInt


class _Region(NamedTuple):
    """What a function added to the trace. `values` are the examples of its `results`."""

    parameters: list[fx.Node]
    nodes: list[fx.Node]
    results: list[Any]
    values: list[Any]
    nesting: Any


@contextmanager
def traced_control_flow() -> Iterator[None]:
    with diverted(torch.cond, _cond), diverted(torch.while_loop, _while_loop):
        yield


def _cond(original: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    if current_tracer() is None or not isinstance(pred, torch.Tensor | torch.SymBool):
        return original(pred, true_fn, false_fn, operands)
    _require_single(pred, "the condition of torch.cond")
    test = node_for(pred)
    first = _trace("torch.cond", lambda: true_fn(*operands))
    second = _trace("torch.cond", lambda: false_fn(*operands), like=first.values)
    if first.nesting != second.nesting:
        raise CompileError("the sides of torch.cond return differently nested results")
    graphs, arguments = _cut_out([first, second])
    call = partial(_recorded, COND, (test, *graphs, arguments), first.values, second.values)
    results = without_gradient("torch.cond", call, [*first.values, *second.values])
    return pytree.tree_unflatten(results, first.nesting)


def _while_loop(original: Any, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    if current_tracer() is None:
        return original(cond_fn, body_fn, carried_inputs)
    initial, nesting = pytree.tree_flatten(tuple(carried_inputs))
    initial = list(map(_as_result, initial, initial))
    nodes = tuple(map(node_for, initial))

    def on_carried(function: Any) -> Callable[..., Any]:
        return lambda *leaves: function(*pytree.tree_unflatten(leaves, nesting))

    test = _trace("torch.while_loop", on_carried(cond_fn), initial)
    body = _trace("torch.while_loop", on_carried(body_fn), initial, like=initial)
    if len(test.values) != 1 or len(body.values) != len(initial):
        raise CompileError("torch.while_loop needs one condition, and a result for each input")
    _require_single(test.values[0], "the condition of torch.while_loop")
    for x, y in zip(initial, body.values):
        sizes = zip(x.shape, y.shape) if isinstance(x, torch.Tensor) else ()
        if any(m != n for m, n in sizes):
            raise CompileError(f"torch.while_loop changes the shape {x.shape} to {y.shape}")
    graphs, arguments = _cut_out([test, body])
    unknown = [x if isinstance(x, torch.Tensor) else None for x in initial]
    call = partial(_recorded, WHILE_LOOP, (*graphs, nodes, arguments), initial, unknown)
    results = without_gradient("torch.while_loop", call, [*initial, *body.values])
    return pytree.tree_unflatten(results, body.nesting)


def _require_single(x: Any, what: str) -> None:
    if isinstance(x, torch.Tensor) and x.numel() != 1:
        raise CompileError(f"{what} must have one element, but has shape {list(x.shape)}")


def _trace(
    name: str, function: Any, carried: Sequence[Any] = (), like: Sequence[Any] | None = None
) -> _Region:
    """`function` gets any values that are like `carried`. Its results are laid out as `like`."""
    graph = current_tracer().graph
    last = next(iter(reversed(graph.nodes)))
    with within_a_region():
        parameters, arguments = [], []
        for x in carried:
            parameters.append(graph.placeholder("carried"))
            arguments.append(_either(x, x if isinstance(x, torch.Tensor) else None))
            record_as(arguments[-1], parameters[-1])
        values, nesting = pytree.tree_flatten(function(*arguments))
        if like is not None and len(like) == len(values):
            for x, y in zip(like, values):
                _require_alike(name, x, y)
        values = list(map(_as_result, values, values if like is None else [*like, *values]))
        results = list(map(node_for, values))
    added = list(takewhile(lambda node: node is not last, reversed(graph.nodes)))[::-1]
    nodes = [node for node in added if node.op != "placeholder"]
    others = {x for node in nodes for x in node.all_input_nodes} - set(nodes)
    constants = (node for node in nodes if node.op == "get_attr")
    written = storages(*(x for node in nodes for x in written_by(node)))
    if written & storages(*others, *constants):
        raise CompileError(f"a function of {name} modifies a tensor that it did not make")
    return _Region(parameters, nodes, results, values, nesting)


def _require_alike(name: str, x: Any, y: Any) -> None:
    def kind(z: Any) -> str:
        if isinstance(z, torch.Tensor):
            return f"a {z.dtype} tensor of {z.dim()} dimensions"
        return "an integer" if isinstance(z, _INTEGER) else repr(z)

    if kind(x) != kind(y):
        raise CompileError(f"{name} needs results of one kind, but gets {kind(x)} and {kind(y)}")


def _as_result(x: Any, like: Any) -> Any:
    """A tensor becomes a dense copy. PyTorch wants no aliases, and one layout on both sides."""
    if not isinstance(x, torch.Tensor):
        if not isinstance(x, _INTEGER | torch.SymBool | None):
            raise CompileError(f"a branch or a loop can give tensors and integers, but not {x!r}")
        return x
    order = memory_order(like) if getattr(like, "ndim", None) == x.dim() else memory_order(x)
    if order == tuple(range(x.dim())):
        return x.clone(memory_format=torch.contiguous_format)
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(_inverse(order))


def _inverse(order: Order) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _either(x: Any, y: Any, is_size: bool = False) -> Any:
    """A new example for a value that may be `x` or `y`."""
    if isinstance(x, torch.Tensor):
        with untraced():
            sizes = [_either(m, n, is_size=True) for m, n in zip(x.shape, y.shape)]
            order = memory_order(x)
            return x.new_empty([sizes[axis] for axis in order]).permute(_inverse(order)).detach()
    with untraced():
        is_same = x is y or (y is not None and statically_known_true(x == y))
    return x if is_same else unknown_integer(is_size)


def _recorded(op: Any, arguments: Any, firsts: Sequence[Any], seconds: Sequence[Any]) -> Any:
    results = tuple(map(_either, firsts, seconds))
    record_as(results, call_node(op, arguments))
    return results


def _cut_out(regions: Sequence[_Region]) -> tuple[list[fx.Node], tuple[fx.Node, ...]]:
    """A graph for each region, and the arguments that all of those take after their own."""
    inner = {x for region in regions for x in region.parameters}
    _merge_equal_constants(regions)
    for region in regions:
        inner.update(x for x in region.nodes if not _stays(x, inner))
    arguments: dict[fx.Node, None] = {}
    for region in regions:
        for node in _needed_by(region, inner):
            arguments |= {x: None for x in _inputs(node) if not _is_copied(x, inner)}
        arguments |= {x: None for x in _inputs(region.results) if not _is_copied(x, inner)}
    graphs = [attach_graph(_copied(region, list(arguments), inner)) for region in regions]
    for node in sorted(inner, reverse=True):
        node.graph.erase_node(node)
    return graphs, tuple(arguments)


def _merge_equal_constants(regions: Sequence[_Region]) -> None:
    """Each use of a tensor has its own node. Export would give those one name as arguments."""
    first: dict[Any, fx.Node] = {}
    for region in regions:
        for node in [x for x in region.nodes if x.op == "get_attr"]:
            if first.setdefault(node.target, node) is not node:
                node.replace_all_uses_with(first[node.target])
                node.graph.erase_node(node)
                region.nodes.remove(node)


def _stays(node: fx.Node, inner: set[fx.Node]) -> bool:
    """Whether a node of a region belongs outside it.

    Export lifts constant tensors only from the outermost graph. And it adds the node for a size
    where that is first needed, and then uses it anywhere.
    """
    if node.op == "get_attr":
        return not is_graph(node)
    is_size = node.target in SIZE_ARITHMETIC or op_name_of(node.target).startswith("sym_")
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_size and is_number and inner.isdisjoint(node.all_input_nodes)


def _inputs(x: Any) -> list[fx.Node]:
    if isinstance(x, fx.Node):
        return x.all_input_nodes
    return [node for node in x if isinstance(node, fx.Node)]


def _is_copied(node: fx.Node, inner: set[fx.Node]) -> bool:
    """A region takes only tensors and integers, so it computes other numbers again."""
    is_number = isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool)
    return node in inner or (is_number and node.op == "call_function")


def _needed_by(region: _Region, inner: set[fx.Node]) -> list[fx.Node]:
    needed = {node for node in (*region.nodes, *_inputs(region.results)) if _is_copied(node, inner)}
    pending = list(needed)
    while pending:
        new = {x for x in pending.pop().all_input_nodes if _is_copied(x, inner)} - needed
        needed |= new
        pending += new
    return sorted(needed.difference(region.parameters))


def _copied(region: _Region, arguments: Sequence[fx.Node], inner: set[fx.Node]) -> fx.Graph:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for n, node in enumerate((*region.parameters, *arguments)):
        copies[node] = graph.placeholder(f"arg{n}")
        copies[node].meta["val"] = node.meta["val"]
    for node in _needed_by(region, inner):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(fx.map_arg(region.results, copies.__getitem__)))
    if deciding_layouts(graph):
        raise CompileError(
            "a branch or a loop writes to a tensor that may be a view or a copy; use .clone()"
        )
    return graph
