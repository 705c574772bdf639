import re

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import gradient_case, vector_jacobian_product
from harness import ANY_SIZE, case, channels_last, checked, randn, tensors_of, with_holes
from sample_places import MODES, PADDINGS, awkward, in_every_mode
from torch.export import Dim

import torchloom

aten = torch.ops.aten
ANY = Dim.DYNAMIC


def backward(mode="bilinear", padding="zeros", corners=(False,), mask=(True, True)):
    def gradients(grad, x, grid):
        op = aten.grid_sampler_2d_backward if x.dim() == 4 else aten.grid_sampler_3d_backward
        options = MODES.index(mode), PADDINGS.index(padding)
        results = [op(grad, x, grid, *options, c, list(mask)) for c in corners]
        return [y for pair in results for y, is_wanted in zip(pair, mask) if is_wanted]

    return gradients


def inputs(channels, sizes, points, batch=2, dtype=torch.float32):
    shapes = (channels, *points), (channels, *sizes), (*points, len(sizes))
    return [randn(batch, *shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def every_corner(mode, padding, sizes, points):
    grad, x, grid = inputs(2, sizes, points)
    # With a padding, eager's linear kernel for planes writes outside its result at a NaN.
    grid = awkward(grid, is_finite=padding != "zeros" and mode == "bilinear" and len(sizes) == 2)
    holes = [(with_holes(grad), x, grid), (grad, with_holes(x), grid)]
    return case(backward(mode, padding, (False, True)), grad, x, grid, also=holes)


def in_half(function, *tensors, dtype):
    def in_float32(*tensors):
        return [y.to(dtype) for y in function(*(x.float() for x in tensors))]

    return case(function, *(x.to(dtype) for x in tensors), reference=in_float32)


def then(reader):
    return lambda *tensors: reader(backward(mask=(True, False))(*tensors)[0], tensors[1])


SMALL, WIDE = inputs(3, (6, 7), (4, 9)), inputs(19, (5, 18), (9, 11))

SAMPLES = {
    **in_every_mode(every_corner),
    "one_voxel": every_corner("bilinear", "reflection", (1, 1, 1), (2, 2, 5)),
    "one_channel": case(backward(), *inputs(1, (6, 7), (1, 5), batch=1)),
    "many_channels": case(backward(), *WIDE),
    "channels_last": case(backward(), *map(channels_last, WIDE[:2]), WIDE[2]),
    "input_only": case(backward(mask=(True, False)), *SMALL),
    "grid_only": case(backward(mask=(False, True)), *SMALL),
    "added": case(then(lambda y, x: (y + x).relu()), *WIDE),
    "cropped": case(then(lambda y, x: y[1:, 2:11, 1:4, 3:]), *WIDE),
    "permuted": case(then(lambda y, x: channels_last(y)), *WIDE),
    "float64": case(
        backward("bicubic", "reflection"), *inputs(5, (6, 7), (4, 9), 1, torch.float64)
    ),
    "float16": in_half(backward(), *SMALL, dtype=torch.float16),
    "bfloat16": in_half(backward(padding="border"), *SMALL, dtype=torch.bfloat16),
    "no_batch": case(backward(), *inputs(3, (6, 7), (4, 9), batch=0)),
    "no_points": case(backward(), *inputs(3, (6, 7), (0, 9))),
    "any_size": case(
        backward(padding="reflection"),
        *SMALL,
        dynamic=[{1: ANY} | ANY_SIZE] * 2 + [{1: ANY, 2: ANY}],
        also=[inputs(2, (1, 20), (3, 1)), inputs(17, (4, 3), (35, 2)), inputs(5, (2, 2), (0, 3))],
    ),
}


def affine(*size, corners=(False, True)):
    return lambda theta: [F.affine_grid(theta, size, c) for c in corners]


def warp(x, theta):
    return F.grid_sample(x, F.affine_grid(theta, x.shape, False), align_corners=False)


def penalty(theta):
    """Its gradient differentiates the gradient of a grid."""
    [slope] = torch.autograd.grad(
        affine(2, 1, 4, 5)(theta)[0].sin().sum(), theta, create_graph=True
    )
    return torch.autograd.grad(slope.square().sum(), theta)


GRIDS = {
    "plane": gradient_case(affine(2, 3, 5, 11), randn(2, 2, 3)),
    "volume": gradient_case(
        affine(2, 1, 3, 1, 9, corners=[False]), randn(2, 3, 4, dtype=torch.float64)
    ),
    "bfloat16": gradient_case(
        affine(1, 3, 5, 11),
        randn(1, 2, 3, dtype=torch.bfloat16),
        reference=lambda theta: [y.bfloat16() for y in affine(1, 3, 5, 11)(theta.float())],
    ),
    "twice": case(
        torch.enable_grad()(lambda theta: penalty(theta.detach().requires_grad_())), randn(2, 2, 3)
    ),
    "identity": gradient_case(warp, randn(2, 2, 37, 50), torch.eye(2, 3).repeat(2, 1, 1)),
    "warp_any_size": gradient_case(
        warp,
        SMALL[1],
        randn(2, 2, 3),
        dynamic=(ANY_SIZE, None),
        also=[(randn(2, 3, 1, 10), randn(2, 2, 3))],
    ),
}

test_samples = checked(SAMPLES)
test_grids = checked(GRIDS)


@pytest.mark.parametrize("padding", PADDINGS[1:])
def test_a_nan_that_a_padding_moves_to_the_first_pixel_has_that_pixels_gradient(padding):
    grad, x, grid = SMALL
    moved, nowhere = grid.clone(), grid.clone()
    moved[0, 1, 2, 0], nowhere[0, 1, 2, 0] = -1, torch.nan
    gradients = backward(padding=padding)
    program = torchloom.compile(gradients, (grad, x, grid))
    torch.testing.assert_close(program(grad, x, nowhere), gradients(grad, x, moved))


@pytest.mark.parametrize("tile", ["1, 1, 5", "1, 2, 2", "1, 3, 1", "1, 8, 3"])
def test_no_tile_changes_a_bit(tile, tmp_path):
    gradient = backward(mask=(True, False))
    text = torchloom.lower(gradient, tuple(WIDE), to="plans")
    edited, count = re.subn(r"spread<tile = \[.*?\]", f"spread<tile = [{tile}, 18]", text)
    (path := tmp_path / "edited.mlir").write_text(edited)
    [expected] = torchloom.compile(gradient, tuple(WIDE))(*WIDE)
    for backend in ("native", "interpreter"):
        [actual] = tensors_of(torchloom.compile(path, backend=backend)(*WIDE))
        assert count == 1 and torch.equal(actual, expected)


def test_the_backward_pass_of_an_affine_warp_stores_no_grid():
    def gradients(grad, x, theta):
        return vector_jacobian_product(warp)(x, theta, [grad])

    x = randn(3, 5, 40, 48)
    text = torchloom.lower(gradients, (x.clone(), x, randn(3, 2, 3)), to="plans")
    stored = re.findall(r"scf.execute_region -> (.*) {", text)
    assert stored and not any("40x48x2x" in types for types in stored)


@pytest.mark.parametrize(
    "mode, padding, rank",
    [("bilinear", "reflection", 2), ("bicubic", "border", 2), ("bilinear", "zeros", 3)],
)
def test_gradcheck(mode, padding, rank):
    def function(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, x.shape, True), mode, padding, True)

    shapes = (2, 2, *[3, 4, 2][:rank]), (2, rank, rank + 1)
    leaves = tuple(randn(*shape, dtype=torch.float64).requires_grad_() for shape in shapes)
    assert torch.autograd.gradcheck(torchloom.compile(function, leaves, gradients=True), leaves)
