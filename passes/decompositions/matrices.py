"""Inverses, solutions and determinants, from the LU factors."""

import math
from typing import Any

from torchloom.dialects.shorthands import Ops, require_all
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import INT32
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.operands import known_dtype
from torchloom.shape_lib.ops import declare
from torchloom.shape_lib.rules.matrices import square_matrices
from torchloom.shape_lib.symbolic import all_of, equal, negate


@decomposes("_linalg_check_errors")
def check_errors(ops: Ops, info: TensorMeta, name: str, is_matrix: bool = False) -> tuple[()]:
    fault = "is singular" if "cholesky" not in name else "is not positive-definite"
    require_all(ops, ops("eq.Scalar", info, 0), f"{name}: a matrix {fault}")
    return ()


def _factors(ops: Ops, x: TensorMeta) -> Any:
    square_matrices(x)
    return ops("linalg_lu_factor_ex", x, True, False)


def lu_factor(ops: Ops, x: TensorMeta, pivots: bool) -> Any:
    factors, swaps, info = ops("linalg_lu_factor_ex", x, pivots, False)
    check_errors(ops, info, "linalg.lu_factor")
    return factors, swaps


def inverse(ops: Ops, x: TensorMeta, checks: bool) -> Any:
    factors, swaps, info = _factors(ops, x)
    if checks:
        check_errors(ops, info, "linalg.inv")
    identity = ops("eye", square_matrices(x)[1], known_dtype(x), None, None, None)
    return ops("linalg_lu_solve", factors, swaps, identity, True, False), info


def _are_vectors(x: TensorMeta, sides: TensorMeta) -> bool:
    """Eager takes B for a batch of vectors if it has the shape of A without its last axis."""
    if sides.rank == 1 or sides.rank != x.rank - 1:
        return sides.rank == 1
    fits = all_of(*map(equal, sides.dims, x.dims))
    are_vectors = fits is True or (fits is not False and sides.dims[-2] != x.dims[-1])
    kind = "vectors" if are_vectors else "matrices"
    require(
        fits if are_vectors else negate(fits),
        f"B was taken for {kind}, but these sizes say otherwise",
    )
    return are_vectors


def solve(ops: Ops, x: TensorMeta, sides: TensorMeta, is_left: bool, checks: bool) -> Any:
    factors, swaps, info = _factors(ops, x)
    if checks:
        check_errors(ops, info, "linalg.solve")
    if not _are_vectors(x, sides):
        return ops("linalg_lu_solve", factors, swaps, sides, is_left, False), factors, swaps, info
    require(is_left, "B cannot be a vector if left is False")
    columns = ops("linalg_lu_solve", factors, swaps, ops("unsqueeze", sides, -1), True, False)
    return ops("squeeze.dim", columns, -1), factors, swaps, info


def _pivots(ops: Ops, x: TensorMeta) -> Any:
    """Numbers whose product is the determinant, and the factors."""
    factors, swaps, _ = _factors(ops, x)
    diagonal = ops("diagonal", factors, 0, -2, -1)
    unswapped = ops("arange.start", 1, swaps.dims[-1] + 1, INT32, None, None, None)
    signed = ops("where.self", ops("eq.Tensor", swaps, unswapped), diagonal, ops("neg", diagonal))
    return signed, factors, swaps


def determinant(ops: Ops, x: TensorMeta) -> Any:
    pivots, *factors = _pivots(ops, x)
    return ops("prod.dim_int", pivots, -1, False, None), *factors


def sign_and_logarithm(ops: Ops, x: TensorMeta) -> Any:
    pivots, *factors = _pivots(ops, x)
    sign = ops("prod.dim_int", ops("sign", pivots), -1, False, None)
    return sign, ops("sum.dim_IntList", ops("log", ops("abs", pivots)), [-1], False, None), *factors


def logarithm(ops: Ops, x: TensorMeta) -> Any:
    sign, size, *_ = sign_and_logarithm(ops, x)
    return ops("masked_fill.Scalar", size, ops("lt.Scalar", sign, 0), math.nan)


decomposes.each(
    {
        "linalg_lu_factor": lu_factor,
        "linalg_inv_ex": inverse,
        **dict.fromkeys(("linalg_inv", "inverse"), lambda ops, x: inverse(ops, x, True)[0]),
        "_linalg_solve_ex": solve,
        "linalg_solve_ex": lambda *arguments: solve(*arguments)[::3],
        "linalg_solve": lambda ops, x, sides, is_left: solve(ops, x, sides, is_left, True)[0],
        "_linalg_det": determinant,
        **dict.fromkeys(("linalg_det", "det"), lambda ops, x: determinant(ops, x)[0]),
        "_linalg_slogdet": sign_and_logarithm,
        **dict.fromkeys(
            ("linalg_slogdet", "slogdet"), lambda *given: sign_and_logarithm(*given)[:2]
        ),
        "logdet": logarithm,
    },
    prefers_eager=True,
)
# Eager may factor the transpose here, depending on its layout.
declare("_linalg_solve_ex", "_linalg_det", for_backward=(1, 2))
declare("_linalg_slogdet", for_backward=(2, 3))
