"""The back end for `torch.compile(model, backend="torchloom")`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torchloom.dynamo_graphs import Compiled, Graph, dynamic_axes
from torchloom.dynamo_weights import Frozen


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Graph:
    examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    axes = tuple(map(dynamic_axes, examples))
    compiled, frozen = Compiled(graph, axes), Frozen(graph, example_inputs, axes)

    def run(*inputs: Any) -> Any:
        needs_gradients = any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
        if not (needs_gradients and torch.is_grad_enabled()):
            return (frozen if frozen.fits(inputs) else compiled)(*inputs)
        if compiled.prepare(inputs):
            return _Recomputed.apply(compiled, *inputs)
        return graph(*inputs)

    return run


class _Recomputed(torch.autograd.Function):
    """The forward pass is ours. A backward pass first repeats it in eager, to get its graph."""

    @staticmethod
    def forward(context: Any, compiled: Compiled, *inputs: Any) -> Any:
        context.graph = compiled.graph
        context.numbers = [None if isinstance(x, torch.Tensor) else x for x in inputs]
        context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
        device = "cuda" if any(getattr(x, "is_cuda", False) for x in inputs) else "cpu"
        context.autocast = {
            "device_type": device,
            "enabled": torch.is_autocast_enabled(device),
            "dtype": torch.get_autocast_dtype(device),
        }
        context.set_materialize_grads(False)
        return tuple(compiled(*inputs))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        is_higher_order = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(**context.autocast):
            # Views, so that one input that was computed from another is not differentiated twice.
            inputs = [
                n if x is None else x.view_as(x)
                for x, n in zip(context.saved_tensors, context.numbers)
            ]
            pairs = [
                (y, g)
                for y, g in zip(context.graph(*inputs), gradients)
                if g is not None and y.requires_grad
            ]
        wanted = list(itertools.compress(inputs, context.needs_input_grad[1:]))
        outputs, weights = [y for y, _ in pairs], [g for _, g in pairs]
        found = iter(
            torch.autograd.grad(
                outputs, wanted, weights, allow_unused=True, create_graph=is_higher_order
            )
            if pairs
            else ()
        )
        return None, *(
            next(found, None) if needed else None for needed in context.needs_input_grad[1:]
        )
