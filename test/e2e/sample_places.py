"""Where the tests of warps and regions, and those of their gradients, read an image."""

import torch
from harness import randn

MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")

MAP = randn(2, 18, 9, 12)
BOXES = torch.tensor(
    [
        [0, 1.3, 2.1, 7.9, 6.6],
        [1, 0, 0, 12, 9],  # the whole map
        [1, 2, 2, 8, 8],  # samples on pixels
        [0, 4.25, 3.5, 4.5, 3.75],  # within a pixel
        [1.5, 2.5, 0.5, 6.5, 4.5],  # ties
        [0, -6.5, -4, 5, 3],
        [1, 7, 5, 31.5, 19],
        [0, -40, -30, 50, 60],
        [0, 20, 20, 30, 26],  # outside
        [1, 3, 3, 3, 3],
        [1, 11.5, 10.5, -3, -2],  # inverted
    ]
)


def awkward(grid, is_finite=False):
    """Points inside and outside, on pixels and halfway between them, far away and nowhere."""
    grid[-1] = (grid[-1] * 8).round() / 8
    odd = [*([] if is_finite else [torch.nan, torch.inf, -torch.inf]), 1234.5, -77.25, 1, -1]
    grid.view(-1)[: 5 * len(odd) : 5] = torch.tensor(odd)
    return grid


def in_every_mode(make_case):
    """A case from `make_case(mode, padding, sizes, points)` for each way to sample."""
    planes = {f"{m}_{p}": (m, p, (5, 8), (4, 11)) for m in MODES for p in PADDINGS}
    volumes = {f"volume_{m}_{p}": (m, p, (4, 3, 5), (2, 3, 9)) for m in MODES[:2] for p in PADDINGS}
    pixel = {"one_pixel": ("bilinear", "reflection", (1, 1), (4, 5))}
    return {name: make_case(*own) for name, own in (planes | volumes | pixel).items()}
