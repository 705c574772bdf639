import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, randn, with_holes
from sample_places import awkward, in_every_mode
from torch.export import Dim


def sample(mode="bilinear", padding="zeros", corners=(False,)):
    return lambda x, grid: [F.grid_sample(x, grid, mode, padding, c) for c in corners]


def every_corner(mode, padding, sizes, points):
    x, grid = randn(2, 2, *sizes), awkward(randn(2, *points, len(sizes)))
    return case(sample(mode, padding, (False, True)), x, grid, also=[(with_holes(x), grid)])


def in_float32(function):
    return lambda *inputs: [y.to(inputs[0].dtype) for y in function(*(x.float() for x in inputs))]


def in_half(function, *inputs, dtype):
    return case(function, *(x.to(dtype) for x in inputs), reference=in_float32(function))


def affine(*size):
    return lambda theta: [F.affine_grid(theta, size, corners) for corners in (False, True)]


IMAGE, GRID = randn(2, 3, 6, 7), randn(2, 4, 9, 2)
ANY_GRID = {1: Dim.DYNAMIC, 2: Dim.DYNAMIC}

SAMPLES = {
    **in_every_mode(every_corner),
    "channels_last": case(sample(), channels_last(randn(2, 9, 6, 7)), GRID),
    "float64": case(sample("bicubic", "reflection"), IMAGE.double(), GRID.double()),
    "float16": in_half(sample(), IMAGE, GRID, dtype=torch.float16),
    "bfloat16": in_half(sample("nearest"), IMAGE, GRID, dtype=torch.bfloat16),
    "no_batch": case(sample(), IMAGE[:0], GRID[:0]),
    "no_points": case(sample(), IMAGE, GRID[:, :0]),
    "by_rank": case(lambda x, grid: torch.grid_sampler_2d(x, grid, 0, 1, True), IMAGE, GRID),
    "any_size": case(
        sample(padding="reflection"),
        IMAGE,
        GRID,
        dynamic=(ANY_SIZE, ANY_GRID),
        also=[(randn(2, 3, 1, 20), randn(2, 17, 1, 2))],
    ),
}

GRIDS = {
    "plane": case(affine(2, 3, 5, 11), randn(2, 2, 3)),
    "volume": case(affine(2, 1, 3, 1, 9), randn(2, 3, 4, dtype=torch.float64)),
    "bfloat16": in_half(affine(1, 3, 5, 11), randn(1, 2, 3), dtype=torch.bfloat16),
    "warp_any_size": case(
        lambda x, theta: sample()(x, F.affine_grid(theta, x.shape, False)),
        IMAGE,
        randn(2, 2, 3),
        dynamic=(ANY_SIZE, None),
        also=[(randn(2, 3, 1, 10), randn(2, 2, 3))],
    ),
}

test_samples = checked(SAMPLES)
test_grids = checked(GRIDS)
