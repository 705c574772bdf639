"""The back end for `torch.compile(model, backend="torchloom")`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from torchloom.base.errors import CompileError
from torchloom.base.options import check_options
from torchloom.dynamo.gradients import TwiceDifferentiable
from torchloom.dynamo.graphs import in_parts
from torchloom.dynamo.tracing import functionalize
from torchloom.dynamo.variants import Graph, Settings
from torchloom.frontend.pytorch.terms import source_line


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,  # Its values all choose among Inductor's settings.
    options: Mapping[str, Any] | None = None,
) -> Graph:
    lines = (source_line(node) for node in graph.graph.nodes if node.op.startswith("call"))
    settings = Settings(_threads(options or {}), next(filter(None, lines), None))

    def in_eager(reason: str, *inputs: Any) -> Any:
        settings.warn_of_eager(reason)
        return graph(*inputs)

    try:
        traced = functionalize(
            graph, example_inputs, partial(in_parts, settings=settings), settings.warn_of_eager
        )
    except CompileError as error:
        reason = str(error)
        return lambda *inputs: in_eager(reason, *inputs)
    compiled = TwiceDifferentiable(traced, graph) if traced.has_gradients else traced.run
    if not traced.mutated:
        return compiled

    def run(*inputs: Any) -> Any:
        if _share_memory(inputs, traced.mutated):  # Dynamo does not guard against this.
            return in_eager("it modifies an input that shares memory with another", *inputs)
        return compiled(*inputs)

    return run


def _threads(options: Mapping[str, Any]) -> int | None:
    if unknown := [name for name in options if name != "threads"]:
        raise CompileError(f"torchloom's only option is 'threads', but options has {unknown}")
    check_options("native", threads := options.get("threads"))
    return threads


def _share_memory(inputs: Sequence[Any], mutated: Sequence[int]) -> bool:
    storages = [
        x.untyped_storage().data_ptr() if getattr(x, "layout", None) is torch.strided else 0
        for x in inputs
    ]
    written = {storages[n] for n in mutated} - {0}
    return sum(map(written.__contains__, storages)) > len(written)
