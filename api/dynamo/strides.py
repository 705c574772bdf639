"""Lets programs read tensors of any strides in place, as an incoming gradient may have them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.export import Dim

from torchloom.base.torch_internals import statically_known_true
from torchloom.frontend.pytorch.layouts import has_gaps, memory_order

_COPIED_BYTES = 1 << 16  # Up to this size, a copy in each call is better than another program.


def is_worth_a_program(example: torch.Tensor) -> bool:
    """Whether a tensor of this fake one's size should be read in place, whatever its strides."""
    return not statically_known_true(example.numel() * example.itemsize <= _COPIED_BYTES)


def loose_layout(x: torch.Tensor) -> Any:
    """Tensors for which this is equal share a program."""
    return _layout_for(x.shape, x.stride())


@lru_cache(1024)
def _layout_for(sizes: Sequence[int], strides: Sequence[int]) -> Any:
    x = torch.empty_strided(sizes, strides, device="meta")
    axes = _expanded_axes(x)
    return axes, memory_order(core := _shrunk(x, axes)), has_gaps(core)


def _expanded_axes(x: torch.Tensor) -> tuple[int, ...]:
    return tuple(n for n, (size, step) in enumerate(zip(x.shape, x.stride())) if size > 1 > step)


def _shrunk(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    return x.as_strided([1 if n in axes else size for n, size in enumerate(x.shape)], x.stride())


@dataclass(frozen=True)
class Expanded:
    """The inputs that repeat their elements, as the gradient of a sum does.

    A program takes them without the repeats, and then the sizes that are dynamic among those.
    """

    axes: dict[int, tuple[int, ...]]  # by the input's position
    dynamic_shapes: Sequence[Any]

    @classmethod
    def among(
        cls, inputs: Sequence[Any], positions: Sequence[int], dynamic_shapes: Sequence[Any]
    ) -> "Expanded | None":
        axes = {n: found for n in positions if (found := _expanded_axes(inputs[n]))}
        return cls(axes, dynamic_shapes) if axes else None

    def compile(
        self, graph: Callable[..., Any], inputs: Sequence[Any], compiled: Callable[..., Any]
    ) -> Callable[..., Any]:
        places = [(n, axis) for n, axes in self.axes.items() for axis in axes]
        sizes = {(n, axis): inputs[n].shape[axis] for n, axis in places}
        varying = [(n, axis) for n, axis in places if axis in self.dynamic_shapes[n]]
        count = len(inputs)

        def arguments(inputs: Sequence[Any]) -> tuple[Any, ...]:
            shrunk = (
                _shrunk(x, self.axes[n]) if n in self.axes else x for n, x in enumerate(inputs)
            )
            return (*shrunk, *(inputs[n].shape[axis] for n, axis in varying))

        def expanding(*given: Any) -> Any:
            whole, actual = list(given[:count]), sizes | dict(zip(varying, given[count:]))
            for n in self.axes:
                shape = [actual.get((n, axis), -1) for axis in range(whole[n].dim())]
                whole[n] = whole[n].expand(shape)
            return graph(*whole)

        dynamic_shapes = [
            {axis: x[axis] for axis in x if axis not in self.axes[n]} if n in self.axes else x
            for n, x in enumerate(self.dynamic_shapes)
        ]
        program = compiled(
            expanding, arguments(inputs), (*dynamic_shapes, *[Dim.AUTO] * len(varying))
        )
        return lambda *inputs: program(*arguments(inputs))
