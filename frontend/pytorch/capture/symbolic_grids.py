"""Keeps `affine_grid` and `linspace` dynamic, by twin ops as in `symbolic_pools`.

Export would fix their sizes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS
from torchloom.shape_lib.indices import replaced

TWINS.define("affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor")
TWINS.impl("affine_grid_generator", torch.affine_grid_generator, "CPU")


def _fake_grid(theta: torch.Tensor, size: Sequence[int], align_corners: bool) -> torch.Tensor:
    return theta.new_empty((size[0], *size[2:], len(size) - 2))


TWINS.impl("affine_grid_generator", _fake_grid, "Meta")


TWINS.define(
    "linspace(Scalar start, Scalar end, SymInt steps, *, ScalarType? dtype=None, "
    "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"
)


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> torch.Tensor:
    is_traced = isinstance(steps, torch.SymInt)
    make = torch.empty if is_traced else partial(torch.linspace, start, end)
    return make(steps, **options)


TWINS.impl("linspace", _linspace, "CompositeExplicitAutograd")


def _traced_linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    if not options.get("requires_grad"):
        options.pop("requires_grad", None)
    has_numbers = not any(isinstance(x, torch.Tensor | complex) for x in (start, end))
    is_plain = has_numbers and options.keys() <= {"dtype", "layout", "device", "pin_memory"}
    twin = torch.ops.torchloom.linspace
    return (twin if is_plain and isinstance(steps, torch.SymInt) else torch.linspace)(
        start, end, steps, **options
    )


def _traced_grid(
    theta: torch.Tensor, size: Sequence[int], align_corners: bool | None = None
) -> Any:
    if any(isinstance(extent, torch.SymInt) for extent in size):
        return torch.ops.torchloom.affine_grid_generator(theta, size, bool(align_corners))
    return F.affine_grid(theta, list(size), align_corners)


def _meshgrid(*tensors: Any, indexing: str | None = None) -> Any:
    """As the views that it is. To decompose it, PyTorch would trace the whole model again."""
    axes = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    kinds = {(x.dim(), x.dtype, x.device) for x in axes}
    if indexing != "ij" or len(kinds) != 1 or axes[0].dim() != 1:
        return torch.meshgrid(*tensors, indexing=indexing)
    sizes = [x.shape[0] for x in axes]
    lines = (x.view(replaced([1] * len(axes), n, sizes[n])) for n, x in enumerate(axes))
    return tuple(line.expand(sizes) for line in lines)


_TRACED: dict[Any, Any] = {
    F.affine_grid: _traced_grid,
    torch.linspace: _traced_linspace,
    torch.meshgrid: _meshgrid,
}


class SymbolicGrids(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _TRACED.get(func, func)(*args, **kwargs or {})
