"""Roundings that differ between builds of PyTorch. The installed one is asked."""

from functools import cache

import torch
import torch.nn.functional as F

from torchloom.base.torch_internals import outside_of_the_trace


@cache
def fuses_linear_coordinates() -> bool:
    """Whether eager's general linear kernel finds a float32 coordinate by a fused multiply-add.

    That is up to the C++ compiler. From 131 to 136 pixels, it changes the coordinate of output 66.
    """
    with outside_of_the_trace(), torch.autocast("cpu", enabled=False):
        ramp = torch.arange(131, dtype=torch.float32, device="cpu")
        step = ramp.new_tensor(131) / 136
        fraction = F.interpolate((ramp == 64).float()[None, None], 136, mode="linear")[0, 0, 66]
        return bool(fraction != step * 66.5 - 0.5 - 63)


@cache
def _has_wide_ranks() -> bool:
    """Whether `quantile` finds a rank in float64. In float32, a tenth of 10 rounds down to 1."""
    with outside_of_the_trace(), torch.autocast("cpu", enabled=False):
        ramp = torch.arange(11, dtype=torch.float32, device="cpu")
        return bool(ramp.quantile(0.1, interpolation="higher") == 2)


@cache
def _fuses_affine_grids() -> bool:
    """Whether the matrix product behind `affine_grid` fuses. That is up to the processor too."""
    with outside_of_the_trace(), torch.autocast("cpu", enabled=False):
        identity = torch.eye(2, 3, dtype=torch.float32, device="cpu")[None]
        centres, grid = (
            torch.affine_grid_generator(theta, [1, 1, 32, 32], False)
            for theta in (identity, identity.new_tensor([[[0.7, 0.3, 0]] * 2]))
        )
        return not torch.equal(grid[..., 0], centres[..., 0] * 0.7 + centres[..., 1] * 0.3)


def is_unfused(target: str) -> bool:
    """For an op that `depends_on_build`, whether this build has the extra rounding."""
    if target == "affine_grid_generator":
        return not _fuses_affine_grids()
    return not (_has_wide_ranks() if "quantile" in target else fuses_linear_coordinates())
