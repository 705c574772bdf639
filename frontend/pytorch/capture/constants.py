"""Computes, while a model is being traced, the tensors that do not depend on its inputs."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from torchloom.base.torch_control import COND, WHILE_LOOP
from torchloom.base.torch_internals import (
    UNTRACEABLE,
    is_fake,
    node_of,
    outside_of_the_trace,
    pytree,
)
from torchloom.frontend.pytorch.aliases import storages, written_by
from torchloom.frontend.pytorch.operators import (
    RUN_TIME_FLOAT,
    is_importable,
    is_random,
    op_name_of,
)


class Constants:
    """`state` pairs the fake tensor of each parameter and buffer with the real one."""

    def __init__(self, tracer: Any, state: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self.tracer = tracer
        self.state = {node_of(stand_in, tracer): real for stand_in, real in state}

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` on the real tensors. Returns NotImplemented if one is not a constant."""
        given, nest = pytree.tree_flatten((args, kwargs))
        nodes = [node_of(x, self.tracer) if isinstance(x, torch.Tensor) else None for x in given]
        history = self._history({node for node in nodes if node})
        is_untraced = any(is_fake(x) and node is None for x, node in zip(given, nodes))
        if is_untraced or not all(map(self._is_repeatable, history)):
            return NotImplemented
        values: dict[fx.Node, Any] = {}
        with outside_of_the_trace():
            for node in history:
                values[node] = self._run(node, values)
            real = [values[node] if node else x for x, node in zip(given, nodes)]
            args, kwargs = pytree.tree_unflatten(real, nest)
            return function(*args, **kwargs)

    def trace_or_call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Traces the call. If export cannot, as for `geqrf`, it may still run on constants."""
        graph = self.tracer.graph
        count = len(graph.nodes)
        try:
            return function(*args, **kwargs)
        except UNTRACEABLE:
            added = list(graph.nodes)[count:]
            is_pure = not any(written_by(node) or is_random(node.target) for node in added)
            value = self.call(function, *args, **kwargs) if is_pure else NotImplemented
            if value is NotImplemented:
                raise
        for node in reversed(added):
            if node.op == "call_function" and "val" not in node.meta and not node.users:
                graph.erase_node(node)
        return value

    def random_source(self, *args: Any) -> str | None:
        """An op that drew random numbers on which these tensors depend."""
        nodes = (node_of(x, self.tracer) for x in args if isinstance(x, torch.Tensor))
        targets = (node.target for node in self._history(set(filter(None, nodes))))
        return next(
            (op_name_of(op) for op in targets if is_random(op) and not is_importable(op)), None
        )

    def _history(self, needed: set[fx.Node]) -> list[fx.Node]:
        """The nodes that `needed` come from, with those that wrote to them through any view."""
        history, memory = [], storages(*needed)
        for node in reversed(self.tracer.graph.nodes):
            if node in needed or storages(*written_by(node)) & memory:
                history.append(node)
                needed |= set(node.all_input_nodes)
                memory |= storages(*node.all_input_nodes)
        return history[::-1]

    def _is_repeatable(self, node: fx.Node) -> bool:
        if node.target in (COND, WHILE_LOOP):
            return False
        if node.op == "call_function":
            return not is_random(node.target) and op_name_of(node.target) != RUN_TIME_FLOAT
        return node in self.state or (node.op == "get_attr" and not is_fake(self._source(node)))

    def _source(self, node: fx.Node) -> Any:
        if node in self.state:
            return self.state[node]
        return operator.attrgetter(str(node.target))(self.tracer.root)

    def _run(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if not callable(node.target):
            return self._source(node).detach().clone()  # What follows may write to it.
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        return node.target(*args, **kwargs)
