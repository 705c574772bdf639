"""Keeps `affine_grid` dynamic, by a twin op as in `symbolic_pools`: export would fix its size."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS

TWINS.define("affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor")
TWINS.impl("affine_grid_generator", torch.affine_grid_generator, "CPU")


def _fake_grid(theta: torch.Tensor, size: Sequence[int], align_corners: bool) -> torch.Tensor:
    return theta.new_empty((size[0], *size[2:], len(size) - 2))


TWINS.impl("affine_grid_generator", _fake_grid, "Meta")


def _traced(theta: torch.Tensor, size: Sequence[int], align_corners: bool | None = None) -> Any:
    if any(isinstance(extent, torch.SymInt) for extent in size):
        return torch.ops.torchloom.affine_grid_generator(theta, size, bool(align_corners))
    return F.affine_grid(theta, list(size), align_corners)


class SymbolicGrids(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_traced if func is F.affine_grid else func)(*args, **kwargs or {})
