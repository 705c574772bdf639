"""Reductions of placeholders, such as the mean that a change of contrast needs."""

from collections.abc import Callable
from typing import Any

import torch

from torchloom.deferred.layouts import Eager, ask_eager
from torchloom.deferred.nodes import call
from torchloom.deferred.record import Record
from torchloom.deferred.rules.registry import axes_of, either, listed, records

_TARGETS = {"amax": "amax", "amin": "amin", "mean": "mean.dim", "sum": "sum.dim_IntList"}


def _reduce(name: str, r: Record, x: torch.Tensor, dim: Any, keepdim: bool) -> torch.Tensor:
    layout = r.layout(x)
    rank = len(layout.shape)
    axes = tuple(sorted(range(rank) if dim is None else axes_of(listed([dim]), rank)))
    if not axes:
        raise Eager("it names no dimension")
    outcome = ask_eager(getattr(torch, name), layout.twin, axes, keepdim)
    sizes = enumerate(layout.shape)
    shape = tuple(1 if axis in axes else n for axis, n in sizes if keepdim or axis not in axes)
    takes_dtype = name in ("mean", "sum")
    node = call(
        shape, outcome.dtype, _TARGETS[name], r.read(x), axes, keepdim, *[None] * takes_dtype
    )
    return r.new(node, outcome.at(shape))


@records(*either(*_TARGETS), takes_callee=True)
def reduce(
    callee: Callable[..., Any],
    r: Record,
    x: torch.Tensor,
    /,
    dim: Any = None,
    keepdim: bool = False,
) -> torch.Tensor:
    return _reduce(callee.__name__, r, x, dim, keepdim)


@records(*either("min", "max"), takes_callee=True)
def extreme(callee: Callable[..., Any], r: Record, x: torch.Tensor, /) -> torch.Tensor:
    return _reduce(f"a{callee.__name__}", r, x, None, False)


@records(*either("aminmax"))
def aminmax(r: Record, x: torch.Tensor, /, *, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, tuple | list):
        raise Eager("it names several dimensions")
    return torch.return_types.aminmax(
        [_reduce(name, r, x, dim, keepdim) for name in ("amin", "amax")]
    )
