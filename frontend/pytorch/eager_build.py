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
