"""Reductions of placeholders, such as the mean that a change of contrast needs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchloom.deferred.layouts import CPU, Eager, Sizes, ask_eager
from torchloom.deferred.nodes import Varying, call
from torchloom.deferred.record import Record
from torchloom.deferred.rules.registry import axes_of, axis_of, either, listed, records

_TARGETS = {"amax": "amax", "amin": "amin", "mean": "mean.dim", "sum": "sum.dim_IntList"}


def _reduced(shape: Sizes, axes: Sizes, keepdim: bool) -> Sizes:
    sizes = enumerate(shape)
    return tuple(1 if axis in axes else n for axis, n in sizes if keepdim or axis not in axes)


def _reduce(name: str, r: Record, x: torch.Tensor, dim: Any, keepdim: bool) -> torch.Tensor:
    layout = r.layout(x)
    rank = len(layout.shape)
    axes = tuple(sorted(range(rank) if dim is None else axes_of(listed([dim]), rank)))
    if not axes:
        raise Eager("it names no dimension")
    outcome = ask_eager(getattr(torch, name), layout.twin, axes, keepdim)
    shape, dtype = _reduced(layout.shape, axes, keepdim), [None] * (name in ("mean", "sum"))
    is_scaled = name == "mean" and layout.gpu != CPU  # There eager multiplies, and does not divide.
    target = _TARGETS["sum" if is_scaled else name]
    node = call(shape, outcome.dtype, target, r.read(x), axes, keepdim, *dtype)
    if is_scaled:
        kind = np.float32 if node.dtype is torch.float32 else np.float64
        factor = float(kind(node.numel) / kind(layout.numel))
        node = call(shape, node.dtype, "mul.Scalar", node, Varying(factor))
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
def extreme(
    callee: Callable[..., Any],
    r: Record,
    x: torch.Tensor,
    /,
    dim: Any = None,
    keepdim: bool = False,
) -> Any:
    """The indices are a node of their own, so they are computed only if they are kept."""
    name, layout = callee.__name__, r.layout(x)
    if dim is None:
        return _reduce(f"a{name}", r, x, None, False)
    if type(dim) is not int or layout.dtype is torch.bool:
        raise Eager("its rule does not take these arguments")
    axis = axis_of(dim, len(layout.shape))
    shape, results = _reduced(layout.shape, (axis,), keepdim), []
    for n, (target, along) in enumerate([(f"a{name}", (axis,)), (f"arg{name}", axis)]):
        outcome = ask_eager(_result_of, layout.twin, callee, axis, keepdim, n)
        node = call(shape, outcome.dtype, target, r.read(x), along, keepdim)
        results.append(r.new(node, outcome.at(shape)))
    return getattr(torch.return_types, name)(results)


def _result_of(x: torch.Tensor, callee: Any, axis: int, keepdim: bool, position: int) -> Any:
    return callee(x, axis, keepdim)[position]


@records(*either("aminmax"))
def aminmax(r: Record, x: torch.Tensor, /, *, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, tuple | list):
        raise Eager("it names several dimensions")
    least, most = (_reduce(name, r, x, dim, keepdim) for name in ("amin", "amax"))
    return torch.return_types.aminmax((least, most))
