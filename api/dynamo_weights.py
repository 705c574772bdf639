"""Compiles in the weights that `torch.compile` passes as arguments, to pack them only once."""

import ctypes
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from torchloom.dynamo_graphs import Compiled, Graph


class _WithWeights(torch.nn.Module):
    """As buffers they are safe from export, which would really write to any other tensor."""

    def __init__(self, graph: Graph, inputs: Sequence[Any], is_weight: Sequence[bool]) -> None:
        super().__init__()
        self.run, self.is_weight = partial(graph), is_weight  # not a submodule
        for n, weight in enumerate(itertools.compress(inputs, is_weight)):
            self.register_buffer(f"weight_{n}", weight.detach())

    def forward(self, *others: Any) -> Any:
        sources = {True: iter(self._buffers.values()), False: iter(others)}
        return self.run(*(next(sources[is_weight]) for is_weight in self.is_weight))


class Frozen:
    """A graph with its weights compiled in, for as long as they stay as in the first call."""

    def __init__(self, graph: Graph, examples: Sequence[Any], axes: Sequence[Any]) -> None:
        self.graph, self.is_weight = graph, [_is_weight(x) for x in examples]
        self.axes = self._others(axes) or None
        self.copies: list[tuple[torch.Tensor, bytearray]] = []

    def _others(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(x for x, is_weight in zip(inputs, self.is_weight) if not is_weight)

    def fits(self, inputs: Sequence[Any]) -> bool:
        if not (weights := list(itertools.compress(inputs, self.is_weight))):
            return False
        if not self.copies:
            self.compiled = Compiled(_WithWeights(self.graph, inputs, self.is_weight), self.axes)
            self.copies = [(x.detach(), bytearray(_bytes(x))) for x in weights]
        is_eager = self.compiled.mixed is self.compiled.graph
        # The bytes are compared, because a write through `.data` leaves no other trace.
        return all(
            x.is_set_to(old) and (is_eager or copy == _bytes(x))
            for x, (old, copy) in zip(weights, self.copies)
        )

    def __call__(self, *inputs: Any) -> Any:
        return self.compiled(*self._others(inputs))


def _is_weight(x: Any) -> bool:
    is_state = isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
    return is_state and x.is_cpu and x.layout is torch.strided and x.numel() > 0


def _bytes(x: torch.Tensor) -> Any:
    """The memory from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return (ctypes.c_char * (span * x.itemsize)).from_address(x.data_ptr())
