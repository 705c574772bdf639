"""Makes constants of the weights that `torch.compile` passes as arguments, to pack them once."""

import ctypes
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from torchloom.base.torch_dynamo import is_module_state
from torchloom.dynamo.variants import Graph, Variants


class _WithWeights(torch.nn.Module):
    """Holds the weights as buffers, which export fakes.

    It would really write to any other tensor.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Any], is_weight: Sequence[bool]) -> None:
        super().__init__()
        self.run, self.is_weight = partial(graph), is_weight  # not a submodule
        for n, weight in enumerate(itertools.compress(inputs, is_weight)):
            self.register_buffer(f"weight_{n}", weight.detach())

    def forward(self, *others: Any) -> Any:
        sources = {True: iter(self.buffers(recurse=False)), False: iter(others)}
        return self.run(*(next(sources[is_weight]) for is_weight in self.is_weight))


class Frozen:
    """Runs a graph with its weights as constants, while they are unchanged since the first call."""

    def __init__(self, general: Variants) -> None:
        self.general = general
        self.copies: list[tuple[torch.Tensor, bytearray]] | None = None

    def _freeze(self, inputs: Sequence[Any]) -> list[tuple[torch.Tensor, bytearray]]:
        general, self.is_weight = self.general, list(map(_is_weight, inputs))
        self.is_other = [not is_weight for is_weight in self.is_weight]
        self.frozen = Variants(
            _WithWeights(general.graph, inputs, self.is_weight),
            list(itertools.compress(general.examples, self.is_other)),
            general.settings,
            general.instead and _WithWeights(general.instead, inputs, self.is_weight),
        )
        weights = itertools.compress(inputs, self.is_weight)
        return [(x.detach(), bytearray(_bytes(x))) for x in weights]

    def __call__(self, *inputs: Any) -> Any:
        if self.copies is None:
            self.copies = self._freeze(inputs)
        # The bytes are compared, because a write through `.data` leaves no other trace.
        if self.copies and all(
            x.is_set_to(old) and copy == _bytes(x)
            for x, (old, copy) in zip(itertools.compress(inputs, self.is_weight), self.copies)
        ):
            return self.frozen(*itertools.compress(inputs, self.is_other))
        return self.general(*inputs)


def _is_weight(x: Any) -> bool:
    return is_module_state(x) and x.is_cpu and x.layout is torch.strided and x.numel() > 0


def _bytes(x: torch.Tensor) -> Any:
    """The memory from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return (ctypes.c_char * (span * x.itemsize)).from_address(x.data_ptr())
