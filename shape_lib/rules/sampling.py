"""Sampling an image at the points of a grid, and making such grids."""

from collections.abc import Sequence
from functools import partial

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import TensorMeta, require, require_at_least, rule, same_size
from torchloom.shape_lib.symbolic import Dim, constant, equal

MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")


def _named(code: Dim, names: Sequence[str], argument: str) -> str:
    known = dict(enumerate(names))
    require(constant(code) in known, f"{argument} must be one of {known}, but is {code}")
    return known[constant(code)]


def grid_sample(
    ranks: Sequence[int], x: TensorMeta, grid: TensorMeta, mode: Dim, padding: Dim, corners: bool
) -> TensorMeta:
    is_cubic = _named(mode, MODES, "interpolation_mode") == "bicubic"
    _named(padding, PADDINGS, "padding_mode")
    dtype = x.dtype or grid.dtype
    TensorMeta(None, dtype).require_dtype(*dtypes.FLOATS)
    require(grid.dtype in (None, dtype), f"grid must be {dtype} like input, but is {grid.dtype}")
    if x.shape is None and grid.shape is not None:
        ranks = [len(grid.with_rank(*ranks, name="grid"))]
    if x.shape is None and len(ranks) > 1:
        return TensorMeta(None, dtype)
    shape = x.with_rank(*ranks)
    require(len(shape) == 4 or not is_cubic, "bicubic sampling needs an input of 4 dimensions")
    return TensorMeta(_sampled_shape(shape, grid), dtype)


@rule("torchloom.grid_sample")
def any_grid_sample(
    x: TensorMeta, grid: TensorMeta, mode: Dim, padding: Dim, corners: bool
) -> TensorMeta:
    if _named(mode, MODES, "interpolation_mode") != "nearest":
        x.require_dtype(*dtypes.FLOATS, *dtypes.INTEGERS)
    _named(padding, PADDINGS, "padding_mode")
    grid.require_dtype(*dtypes.FLOATS, name="grid")
    require(x.rank >= 3, f"input must have at least 3 dimensions, but has shape {list(x.dims)}")
    return TensorMeta(_sampled_shape(x.dims, grid), x.dtype)


def _sampled_shape(shape: Shape, grid: TensorMeta) -> Shape:
    batch, channels, *sizes = shape
    grids, *points, coordinates = grid_shape = grid.with_rank(len(shape), name="grid")
    misfit = f"grid must have shape [{batch}, ..., {len(sizes)}], but has {list(grid_shape)}"
    require(equal(coordinates, len(sizes)), misfit)
    require_at_least(sizes, 1, "the input's spatial size")
    return same_size(batch, grids, misfit), channels, *points


rule("grid_sampler")(partial(grid_sample, [4, 5]))
rule("grid_sampler_2d")(partial(grid_sample, [4]))
rule("grid_sampler_3d")(partial(grid_sample, [5]))


@rule("affine_grid_generator", is_cheap_to_repeat=True)
def affine_grid(theta: TensorMeta, size: Sequence[Dim], align_corners: bool) -> TensorMeta:
    theta.require_dtype(*dtypes.FLOATS, name="theta")
    require(len(size) in (4, 5), f"size must have 4 or 5 entries, but is {list(size)}")
    require_at_least(size, 0, "size")
    batch, _, *points = size
    shape, expected = theta.with_rank(3, name="theta"), [batch, len(points), len(points) + 1]
    misfit = f"theta must have shape {expected} for size {list(size)}, but has {list(shape)}"
    batch, *_ = (same_size(have, want, misfit) for have, want in zip(shape, expected))
    return TensorMeta((batch, *points, len(points)), theta.dtype)
