"""Inverses, solutions, determinants and least squares."""

import math

import pytest
import torch
from harness import assert_same, case, checked, randn, since
from torch import linalg

import torchloom

ANY = torch.export.Dim.DYNAMIC
SINGULAR = torch.tensor([[1.0, 2, 3], [2, 4, 6], [0, 1, 5]])


def regular(*batch, size=3, dtype=torch.float32):
    """Well conditioned, but with zeros and small numbers where the pivots would be."""
    matrices = randn(*batch, size, size) + 5 * torch.eye(size).roll(1, 0)
    matrices[..., 0, 0] = 0
    return matrices.to(dtype)


def deficient(rows, columns, rank):
    return (randn(2, rows, rank) * 3).round().double() @ (
        randn(2, rank, columns) * 3
    ).round().double()


def fitted(*inputs, results=3, **options):
    def function(a, b):
        return tuple(linalg.lstsq(a, b, **options)[:results])

    return case(function, *inputs)


test_matrices = checked(
    {
        "inverse": case(
            linalg.inv,
            regular(11),
            dynamic=({0: ANY},),
            also=[(regular(0),), (regular(1),), (regular(2) * math.nan,)],
        ),
        "solve": case(
            lambda a, b: [
                linalg.solve(a, b),
                linalg.solve(a, b[0, :, 0]),
                linalg.solve(a, b.mT, left=False),
            ],
            regular(2, 1, size=4, dtype=torch.float64),
            randn(3, 4, 2, dtype=torch.float64),
        ),
        "solve for a batch of vectors": case(
            linalg.solve,
            regular(5, size=8),
            randn(5, 8),
            dynamic=({0: ANY}, {0: ANY}),
            also=[(regular(8, size=8), randn(8, 8))],
        ),
        "any size": case(
            lambda a: [linalg.inv(a), a.det(), linalg.lstsq(a, a.flip(0), driver="gels").solution],
            regular(size=5),
            dynamic=({0: ANY, 1: ANY},),
            also=[(torch.ones(0, 0),), (torch.ones(1, 1),), (regular(size=9),)],
        ),
        "determinants": case(
            lambda a: [a.det(), *linalg.slogdet(a), a.logdet(), a[:, :0, :0].det()],
            torch.cat([regular(3), -regular(2), torch.zeros(1, 3, 3)]),
        ),
        "info": case(
            lambda a: linalg.inv_ex(a).info, torch.stack([SINGULAR, regular(), 0 * SINGULAR])
        ),
        "factors": case(lambda a: [*linalg.lu_factor(a), *linalg.lu_factor(a.mT)], randn(2, 3, 4)),
        "triangular": case(
            lambda a, b: [
                linalg.solve_triangular(a, b, upper=True),
                linalg.solve_triangular(a, b, upper=False, left=False, unitriangular=True),
            ],
            randn(3, 3) + 4 * torch.eye(3),
            randn(2, 3, 3),
        ),
        "least squares": fitted(randn(2, 7, 3), randn(2, 7, 2), driver="gels"),
        "the shortest solution": fitted(randn(2, 4), randn(2)),
        "a lower rank": case(
            lambda a, b: linalg.lstsq(a, b, driver="gelsd")[::2],
            deficient(6, 4, 2),
            randn(2, 6).double(),
        ),
        "any number of points": case(
            lambda a, b: linalg.lstsq(a, b, driver="gelss").solution,
            randn(9, 3),
            randn(9, 2),
            dynamic=({0: ANY}, {0: ANY}),
            also=[(randn(n, 3), randn(n, 2)) for n in (0, 2, 40)],
            layout=False,
        ),
    }
)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.inv, "linalg.inv: a matrix is singular"),
        (lambda a: linalg.solve(a, a), "linalg.solve: a matrix is singular"),
        (lambda a: linalg.lu_factor_ex(a, check_errors=True).LU, "a matrix is singular"),
        (lambda a: linalg.lstsq(a, a, driver="gels").solution, "full rank"),
        (lambda a: linalg.lstsq(a / a, a).solution, "A must be finite"),
    ],
)
def test_a_singular_matrix_is_refused(function, message):
    a = torch.stack([regular() + 0.1, SINGULAR])
    program = torchloom.compile(function, (a,))
    with pytest.raises(torchloom.InputError, match=message):
        program(a)
    program(a[[0, 0]])


def test_a_cutoff_that_would_decide_the_result_is_refused():
    a = torch.tensor([1, 0.01]).diag()
    program = torchloom.compile(lambda a: linalg.lstsq(a, a, rcond=0.1).solution, (a,))
    assert_same(program(a.sign()), torch.eye(2), layout=False)
    with pytest.raises(torchloom.InputError, match="too near to rcond"):
        program(a)


def test_singular_values_are_refused():
    with pytest.raises(torchloom.CompileError, match="singular values are not supported"):
        torchloom.compile(lambda a: linalg.lstsq(a, a, driver="gelsd"), (regular(),))


@since("2.14", "PyTorch may drop the check when it decomposes")
def test_a_decomposed_export_keeps_its_check():
    class Model(torch.nn.Module):
        def forward(self, a):
            return a.inverse(), linalg.solve(a, a[0]), a.det(), a.logdet()

    program = torchloom.compile(torch.export.export(Model(), (regular(),)).run_decompositions())
    assert_same(program(regular()), Model()(regular()))
    with pytest.raises(torchloom.InputError, match="singular"):
        program(SINGULAR)


def test_torch_compile_gives_eagers_gradients():
    def loss(a):
        return (a * 2).det().sum() + linalg.solve(a + 1, a).sum() + linalg.inv(a).sum()

    a = regular(2).requires_grad_()
    with pytest.warns(UserWarning, match="run in eager"):
        actual = torch.autograd.grad(torch.compile(loss, backend="torchloom")(a), a)
    assert_same(actual, torch.autograd.grad(loss(a), a), layout=False)


def test_kornia_warps_by_corners():
    geometry = pytest.importorskip("kornia.geometry")

    def warp(image, corners, moved):
        matrix = geometry.get_perspective_transform(corners, moved)
        back = geometry.invert_affine_transform(matrix[:, :2])
        return geometry.warp_perspective(image, matrix, (9, 12)), geometry.warp_affine(
            image, back, (9, 12)
        )

    corners = torch.tensor([[[0.0, 0], [11, 0], [11, 9], [0, 9]]]).repeat(2, 1, 1)
    inputs = randn(2, 3, 10, 12), corners, corners + randn(2, 4, 2)
    assert_same(torchloom.compile(warp, inputs)(*inputs), warp(*inputs), tolerance=1e-4)
