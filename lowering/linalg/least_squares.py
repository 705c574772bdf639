"""Least squares by two rounds of modified Gram-Schmidt, in float64.

The first is a pivoted QR of A, which finds its rank and leaves the equations `R x = Q^T B`. The
second makes their rows orthogonal. The shortest solution is then a plain sum of those rows.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torchloom.lowering.builder.regions import repeated
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.elementwise import select
from torchloom.lowering.linalg.matrices import largest_row, transposed
from torchloom.lowering.linalg.padding import read_padded
from torchloom.lowering.linalg.reductions import MAX, Reduction
from torchloom.lowering.linalg.views import shaped
from torchloom.shape_lib.dtypes import FLOAT64, INT64
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked, require
from torchloom.shape_lib.operands import epsilon
from torchloom.shape_lib.symbolic import Dim, Float, equal, maximum, minimum, real


def _squared_lengths(x: Tensor, rows: Dim, columns: Dim, first: Dim = 0) -> Tensor:
    def term(i: Shape, k: Shape) -> Value:
        value = x[*i[:-1], first + i[-1], *k]
        return value * value

    return x.builder.sum(Ranked((*x.shape[:-2], rows), x.dtype), [columns], term)


def _ratio(part: Value, whole: Value) -> Value:
    return select(whole.eq(0), 0, part / whole)


def _side_by_side(x: Tensor, sides: Tensor, batch: Shape) -> tuple[Tensor, Tensor]:
    """`[A | B]`, divided by the largest size in A so that no square overflows, and that size."""
    b, [rows, _] = x.builder, x.shape[-2:]
    largest = Reduction(x, [-2, -1]).combined(MAX, FLOAT64, lambda i: abs(x[i]))

    def checked(size: Value) -> Value:
        b.check(size < math.inf, "linalg.lstsq: A must be finite")
        return select(size > 0, size, 1)

    scale = largest.map(checked)

    def scaled(y: Tensor) -> Tensor:
        like = Ranked((*batch, rows, y.shape[-1]), FLOAT64)
        return b.tabulate(like, lambda *i: y.broadcast_at(i).to(FLOAT64) / scale.broadcast_at(i))

    return b.concat([scaled(x), scaled(sides)], len(batch) + 1), scale


def _pivoted_qr(
    columns: Tensor, unknowns: Dim, cutoff: Float, doubtful: Sequence[Float]
) -> list[Tensor]:
    """Takes the columns of `[A | B]` as rows. Gives what is left of them, and `[R | Q^T B]`.

    Each row of that is divided by its pivot, or is zero if the pivot is no longer than `cutoff`.
    Lengths are relative to the first pivot's. One between the two in `doubtful` is an error.
    """
    b, [*batch, count, length] = columns.builder, columns.shape
    given = _squared_lengths(columns, unknowns, length)
    longest = Reduction(given, -1).combined(MAX, FLOAT64, given.__getitem__)

    def step(k: Dim, x: Tensor, equations: Tensor) -> list[Tensor]:
        lengths = _squared_lengths(x, unknowns, length)
        pivots = largest_row(x, 0, unknowns, lambda i, row: lengths[*i, row])

        def pivot(i: Shape) -> Dim:
            return b.index(pivots[i], 0, unknowns - 1)

        like = Ranked((*batch, count), FLOAT64)
        dots = b.sum(like, [length], lambda i, n: x[*i, *n] * x[*i[:-1], pivot(i[:-1]), *n])

        def share(*i: Dim) -> Value:
            own = dots[*i[:-1], pivot(i[:-1])]
            relative = _ratio(own, longest.broadcast_at(i)).math("sqrt")
            if doubtful:
                is_clear = (relative <= doubtful[0]) | (relative > doubtful[1])
                b.check(is_clear, "linalg.lstsq: A has a singular value that is too near to rcond")
            return select(relative > cutoff, dots[i] / own, 0)

        def rest(*i: Dim) -> Value:
            return x[i] - shares[i[:-1]] * x[*i[:-2], pivot(i[:-2]), i[-1]]

        def noted(*i: Dim) -> Value:
            return b.select(equal(i[-2], k), shares[*i[:-2], i[-1]], equations[i])

        shares = b.tabulate(like, share)
        return [b.tabulate(x, rest), b.tabulate(equations, noted)]

    steps = minimum(length, unknowns)
    return repeated(b, steps, [columns, b.full(Ranked((*batch, steps, count), FLOAT64), 0)], step)


def _without_row(unknowns: Dim, row: Dim, x: Tensor) -> list[Tensor]:
    """Makes the later equations orthogonal to this one."""
    b = x.builder
    dots = b.sum(
        Ranked(x.shape[:-1], x.dtype), [unknowns], lambda i, k: x[*i, *k] * x[*i[:-1], row, *k]
    )

    def element(*i: Dim) -> Value:
        share = _ratio(dots[i[:-1]], dots[*i[:-2], row])
        return b.select(i[-2] > row, x[i] - share * x[*i[:-2], row, i[-1]], x[i])

    return [b.tabulate(x, element)]


def _shortest_solution(equations: Tensor, unknowns: Dim) -> tuple[Tensor, Tensor]:
    """Also gives the rank."""
    b, [*batch, steps, width] = equations.builder, equations.shape
    [equations] = repeated(b, steps - 1, [equations], partial(_without_row, unknowns))
    lengths = _squared_lengths(equations, steps, unknowns)

    def term(i: Shape, k: Shape) -> Value:
        row = (*i[:-2], *k)
        return equations[*row, i[-2]] * _ratio(equations[*row, unknowns + i[-1]], lengths[row])

    solution = b.sum(Ranked((*batch, unknowns, width - unknowns), FLOAT64), [steps], term)
    rank = b.sum(Ranked(tuple(batch), INT64), [steps], lambda i, k: (lengths[*i, *k] > 0).to(INT64))
    return solution, rank


def _limits(x: Tensor, rcond: Float | None, driver: str | None) -> tuple[Float, list[Float]]:
    """Pivots only estimate singular values. So a given `rcond` may drop nothing but noise."""
    noise = real("mul", epsilon(FLOAT64 if driver == "gels" else x.dtype), maximum(*x.shape[-2:]))
    if rcond is None or driver == "gels":
        return noise, []
    require(not isinstance(rcond, float) or rcond >= 0, f"rcond must not be negative: {rcond}")
    return rcond, [real("min", rcond, noise), real("mul", rcond, x.shape[-1])]


@lowers("linalg_lstsq")
def least_squares(
    b: TensorBuilder, results: Any, x: Tensor, sides: Tensor, *options: Any
) -> list[Tensor | None]:
    result, residuals, rank, spectrum = results
    require(spectrum is None or 0 in spectrum.shape, "singular values are not supported")
    batch, rows, unknowns = result.shape[: x.rank - 2], x.shape[-2], x.shape[-1]
    if 0 in (rows, unknowns):
        return [like and b.full(like, 0) for like in results]
    sides = sides if sides.rank == x.rank else shaped(sides, (*sides.shape, 1))
    joined, scale = _side_by_side(x, sides, batch)
    rest, equations = _pivoted_qr(transposed(joined), unknowns, *_limits(x, *options))
    solution, ranks = _shortest_solution(equations, unknowns)

    def unknown(*i: Dim) -> Value:
        if options[1] == "gels":
            is_full = ranks[i[:-2]].eq(minimum(rows, unknowns)) | ranks[i[:-2]].eq(0)
            b.check(is_full, "linalg.lstsq: the driver gels needs a matrix of full rank")
        return solution[i]

    def squared_errors() -> Tensor:
        """Eager gives them in an empty tensor unless the solution is the only one."""
        message = "linalg.lstsq: residuals need more rows than columns, and full rank"
        b.check(rows > unknowns, message)
        lengths = _squared_lengths(rest, sides.shape[-1], rows, first=unknowns)

        def element(*i: Dim) -> Value:
            b.check(ranks[i[:-1]].eq(unknowns), message)
            size = scale.broadcast_at((*i, 0))
            return lengths[i] * size * size

        return b.tabulate(residuals, element)

    def rank_of_own(*i: Dim) -> Value:
        return read_padded(ranks, i)

    return [
        shaped(b.tabulate(Ranked(solution.shape, x.dtype), unknown), result.shape),
        residuals and (b.empty(residuals) if 0 in residuals.shape else squared_errors()),
        rank and b.tabulate(rank, rank_of_own),
        spectrum and b.empty(spectrum),
    ]
