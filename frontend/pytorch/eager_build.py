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


def is_unfused(target: str) -> bool:
    """For an op that `depends_on_build`, whether this build has the extra rounding."""
    return not (_has_wide_ranks() if "quantile" in target else fuses_linear_coordinates())
