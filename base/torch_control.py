"""PyTorch's private API for branches and loops in a trace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, track_tensor_tree
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchloom.base.torch_internals import (
    current_shapes,
    current_tracer,
    patched,
    statically_known_true,
)

COND: Any = cond_op  # takes the condition, a graph for each side, and their arguments
WHILE_LOOP: Any = while_loop_op  # takes the test's graph, the body's, what is carried, and the rest

untraced = disable_proxy_modes_tracing  # Ops on fake tensors then leave no node.


def node_for(value: Any) -> Any:
    """The node that gives a traced tensor or number. A plain number stands for itself."""
    tracer = current_tracer()
    return tracer.create_arg(tracer.unwrap_proxy(value))


def call_node(op: Any, arguments: Any) -> fx.Node:
    """Adds a node to the trace, and runs nothing."""
    node: fx.Node = current_tracer().create_node("call_function", op, arguments, {})
    return node


def record_as(values: Any, node: fx.Node) -> None:
    """Tells the trace that `node` gives these new fake tensors and numbers."""
    tracer = current_tracer()
    track_tensor_tree(values, fx.Proxy(node, tracer), constant=None, tracer=tracer)


def unknown_integer(is_size: bool) -> torch.SymInt:
    """It must reach `record_as` before the next op."""
    number: torch.SymInt = current_shapes().create_unbacked_symint()
    if is_size:
        current_shapes().constrain_symbol_range(number.node.expr, 0, torch.iinfo(torch.int64).max)
    return number


def attach_graph(graph: fx.Graph) -> fx.Node:
    """Makes it a part of the traced module, and gives the node that refers to it."""
    tracer = current_tracer()
    name = tracer.get_fresh_qualname("region_")
    tracer.root.register_module(name, fx.GraphModule(tracer.root, graph))
    node: fx.Node = tracer.create_node("get_attr", name, (), {})
    return node


def is_graph(node: fx.Node) -> bool:
    """Whether a `get_attr` node of the trace refers to a graph, and not to a tensor."""
    return isinstance(attrgetter(str(node.target))(current_tracer().root), fx.GraphModule)


@contextmanager
def within_a_region() -> Iterator[None]:
    """For code that may not run: the trace keeps none of its sizes, and none of its requirements.

    A `torch._check` becomes an op where it stands, since export would check it outside.
    """
    tracer, shapes = current_tracer(), current_shapes()
    tables: Sequence[dict[Any, Any]] = (
        tracer.symnode_tracker.sym_node_dict,
        tracer.sympy_expr_tracker,
    )
    before, outer_symbols = [dict(table) for table in tables], set(shapes.var_to_range)

    def insist(original: Any, fact: Any, *place: Any) -> Any:
        condition, symbols = torch.SymBool(fact), fact.expr.free_symbols
        if current_tracer() and not statically_known_true(condition):
            torch.ops.aten._assert_scalar.default(condition, "Runtime assertion failed")
        is_guard = fact.expr.is_Equality and not free_unbacked_symbols(fact.expr)
        if is_guard or outer_symbols.isdisjoint(symbols) or (fact.has_hint() and not fact.hint):
            return original(fact, *place)
        return True

    try:
        with patched(SymNode, "expect_true", insist):
            yield
    finally:
        for table, entries in zip(tables, before):
            table.clear()
            table.update(entries)
        fake_mode: Any = detect_fake_mode()
        fake_mode.epoch += 1  # A tensor would remember the symbol for its `item` or `nonzero`.
