"""The gradients of sampling at the points of a grid, and of making such grids."""

from collections.abc import Sequence
from functools import partial

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import (
    TensorMeta,
    require,
    require_at_least,
    require_entries,
    require_shape,
    rule,
)
from torchloom.shape_lib.rules.sampling import grid_sample
from torchloom.shape_lib.symbolic import Dim


def require_gradient_of(result: TensorMeta, grad: TensorMeta, name: str = "grad") -> None:
    """`grad` must have the shape and the dtype of the forward op's `result`."""
    require_shape(grad.with_rank(result.rank, name=name), result.dims, name)
    grad.require_dtype(*([result.dtype] if result.dtype else dtypes.FLOATS), name=name)


def grid_sample_backward(
    rank: int,
    grad: TensorMeta,
    x: TensorMeta,
    grid: TensorMeta,
    mode: Dim,
    padding: Dim,
    corners: bool,
    wanted: Sequence[bool],
) -> tuple[TensorMeta | None, TensorMeta]:
    """Eager gives the grid's gradient even if that is not `wanted`."""
    require_entries(wanted, 2, "output_mask")
    require(isinstance(wanted[0], bool), "output_mask must be constant")
    sampled = grid_sample([rank], x, grid, mode, padding, corners)
    require_gradient_of(sampled, grad, "grad_output")
    for_input, for_grid = (TensorMeta(y.with_rank(rank), sampled.dtype) for y in (x, grid))
    return for_input if wanted[0] else None, for_grid


rule("grid_sampler_2d_backward")(partial(grid_sample_backward, 4))
rule("grid_sampler_3d_backward")(partial(grid_sample_backward, 5))


@rule("affine_grid_generator_backward")
def affine_grid_backward(grad: TensorMeta, size: Sequence[Dim], align_corners: bool) -> TensorMeta:
    require(len(size) in (4, 5), f"size must have 4 or 5 entries, but is {list(size)}")
    require_at_least(size, 0, "size")
    batch, _, *points = size
    require_gradient_of(TensorMeta((batch, *points, len(points)), None), grad)
    return TensorMeta((batch, len(points), len(points) + 1), grad.dtype)
