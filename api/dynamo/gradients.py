"""Backward passes that AOTAutograd lacks or gets wrong.

The compiled graph's autograd node gets a hook. In a backward pass with `create_graph=True`, the
hook repeats the forward pass in eager, and replaces the node's gradients with eager's.
So it does if a result is unused and a gradient has a NaN: eager skips that result, where the
compiled graph multiplies its slopes by zeros.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchloom.base.torch_dynamo import backward_retains_graph, version_of
from torchloom.base.torch_internals import base_of
from torchloom.dynamo.tracing import Traced
from torchloom.dynamo.variants import Graph


class TwiceDifferentiable:
    def __init__(self, traced: Traced, eager: Graph) -> None:
        self.traced, self.eager = traced, eager
        self.autocast = {
            device: (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in ("cpu", "cuda")
            if device == "cpu" or torch.cuda.is_initialized()
        }

    def __call__(self, *inputs: Any) -> Any:
        replay = _Replay(self, inputs)
        earlier = set(_nodes(inputs))
        outputs = self.traced.run(*inputs)
        nodes = list(_nodes([*outputs, *(inputs[n] for n in self.traced.returned_inputs)]))
        for node in nodes:  # Search back through views and writes to the compiled graph's node.
            if node is not None and node not in earlier:
                if isinstance(node, BackwardCFunction):
                    node.register_hook(replay)
                    bases: Iterator[Any] = (base_of(y) for y in outputs if isinstance(y, Tensor))
                    replay.tracked = {y.output_nr for y in bases if y.grad_fn is node}
                    break
                nodes += [source for source, _ in node.next_functions]
        return outputs


def _nodes(values: Sequence[Any]) -> Iterator[Any]:
    tensors = (x for x in values if isinstance(x, Tensor) and x.requires_grad)
    return (base_of(x).grad_fn for x in tensors)


class _Replay:
    """The hook for one call. It holds what is needed to repeat the call in eager."""

    def __init__(self, function: TwiceDifferentiable, inputs: Sequence[Any]) -> None:
        self.function, self.inputs = function, list(inputs)
        for n in function.traced.mutated:
            self.inputs[n] = inputs[n].clone()
        self.versions = _versions(self.inputs)
        self.tracked: set[int] = set()  # the node's outputs that the caller may differentiate
        self.grad_mode = torch.is_grad_enabled()
        self.generator_states = _generator_states() if function.traced.is_random else {}

    # A compiled function may run the backward pass. Dynamo would then trace this hook.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, gradients: Sequence[Any], output_gradients: Sequence[Any]) -> Any:
        if torch.is_grad_enabled():
            if not self._has_inputs():
                raise RuntimeError(
                    "create_graph=True needs the inputs of the compiled graph, but one has been "
                    "modified by an inplace operation"
                )
            return self._in_eager(gradients, output_gradients)
        has_unused = any(output_gradients[n] is None for n in self.tracked)
        is_suspect = has_unused and any(x is not None and x.sum().isnan() for x in gradients)
        repeats = is_suspect and self._has_inputs()
        eagers = self._in_eager(gradients, output_gradients) if repeats else None
        if not backward_retains_graph():
            self.inputs = []
        return eagers

    def _has_inputs(self) -> bool:
        return _versions(self.inputs) == self.versions

    def _in_eager(self, gradients: Sequence[Any], output_gradients: Sequence[Any]) -> Any:
        # Views, so that one input that was computed from another is not differentiated twice.
        with torch.enable_grad():
            inputs = [x.view_as(x) if isinstance(x, Tensor) else x for x in self.inputs]
            results = self._results(inputs)
        pairs = [
            (y, output_gradient)
            for y, output_gradient in zip(results, output_gradients, strict=True)
            if output_gradient is not None and y.requires_grad
        ]
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        wanted = [x for x, old in zip(tensors, gradients, strict=True) if old is not None]
        found = iter(
            torch.autograd.grad(
                [y for y, _ in pairs],
                wanted,
                [output_gradient for _, output_gradient in pairs],
                create_graph=torch.is_grad_enabled(),
                materialize_grads=True,
            )
            if wanted
            else ()
        )
        return tuple(None if old is None else next(found) for old in gradients)

    def _results(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of AOTAutograd's node, computed again in eager to be differentiable."""
        traced = self.function.traced
        inputs = [x.clone() if n in traced.mutated else x for n, x in enumerate(inputs)]
        with ExitStack() as stack:
            stack.enter_context(_using_generator_states(self.generator_states))
            stack.enter_context(torch.set_grad_enabled(self.grad_mode))
            for device, settings in self.function.autocast.items():
                stack.enter_context(torch.autocast(device, *settings, cache_enabled=False))
            outputs = self.function.eager(*inputs)
        bases = (base_of(outputs[n]) for n in traced.returned_bases)
        return [*(inputs[n] for n in traced.returned_inputs), *outputs, *bases]


def _versions(values: Sequence[Any]) -> list[int]:
    return [version_of(x) for x in values if isinstance(x, Tensor)]


def _generator_states() -> dict[torch.Generator, Tensor]:
    generators = (torch.default_generator, *torch.cuda.default_generators)
    return {generator: generator.get_state() for generator in generators}


@contextmanager
def _using_generator_states(states: dict[torch.Generator, Tensor]) -> Iterator[None]:
    now = {generator: generator.get_state() for generator in states}
    try:
        for generator, state in states.items():
            generator.set_state(state)
        yield
    finally:
        for generator, state in now.items():
            generator.set_state(state)
