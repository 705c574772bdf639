"""Gaussian elimination. Each step works on the whole batch of matrices."""

from collections.abc import Callable
from typing import Any

from torchloom.lowering.builder.regions import repeated
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.elementwise import select
from torchloom.shape_lib.dtypes import INT32
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, equal, minimum


def largest_row(x: Tensor, first: Dim, rows: Dim, size: Callable[[Shape, Dim], Value]) -> Tensor:
    """For each matrix, the earliest row from `first` on for which `size(batch, row)` is largest."""
    b, batch = x.builder, x.shape[:-2]

    def step(i: Shape, row: Shape, best: Value, chosen: Value) -> list[Value]:
        own = size(i, *row)
        wins = (own > best) & (row[0] > first)
        return [select(wins, own, best), b.select(wins, row[0], chosen)]

    initial = b.tabulate(Ranked(batch, x.dtype), lambda *i: size(i, first))
    return b.reduce([initial, b.full(Ranked(batch, INT32), first)], [rows], step)[1]


def _eliminated(k: Dim, x: Tensor, swaps: Tensor) -> list[Tensor]:
    """Swaps the best pivot into row `k`, notes that, and clears the column below."""
    b, rows = x.builder, x.shape[-2]
    pivots = largest_row(x, k, rows, lambda i, row: abs(x[*i, row, k]))

    def element(*index: Dim) -> Value:
        *i, row, column = index
        chosen = pivots[i]
        source = b.select(equal(row, k), chosen, b.select(chosen.eq(row), k, b.value(row, INT32)))
        own, top = (b.index(n, 0, rows - 1) for n in (source, chosen))
        value, pivot = x[*i, own, column], x[*i, top, k]
        factor = x[*i, own, k] / select(pivot.eq(0), 1, pivot)
        changed = b.select(column > k, value - factor * x[*i, top, column], factor)
        return b.select(minimum(row - 1, column) >= k, changed, value)

    noted = b.tabulate(swaps, lambda *i: b.select(equal(i[-1], k), pivots[i[:-1]] + 1, swaps[i]))
    return [b.tabulate(x, element), noted]


@lowers("linalg_lu_factor_ex")
def lu_factor(
    b: TensorBuilder, results: Any, x: Tensor, has_pivots: bool, checks: bool
) -> list[Tensor]:
    batch, steps = x.shape[:-2], minimum(*x.shape[-2:])
    x, swaps = repeated(b, steps, [x, b.full(Ranked((*batch, steps), INT32), 0)], _eliminated)

    def first_zero(i: Shape, k: Shape, found: Value) -> list[Value]:
        return [b.select(found.eq(0) & x[*i, *k, *k].eq(0), k[0] + 1, found)]

    [info] = b.reduce([b.full(Ranked(batch, INT32), 0)], [steps], first_zero)

    def checked(*index: Dim) -> Value:
        b.check(info[index[:-2]].eq(0), "linalg.lu_factor_ex: a matrix is singular")
        return x[index]

    return [b.tabulate(x, checked) if checks else x, swaps, info]


def transposed(x: Tensor) -> Tensor:
    *batch, rows, columns = x.shape
    like = Ranked((*batch, columns, rows), x.dtype)
    return x.builder.tabulate(like, lambda *i: x[*i[:-2], i[-1], i[-2]])


def _on_the_left(result: Ranked, sides: Tensor, is_left: bool) -> Tensor:
    """The right-hand sides as columns, for the whole batch."""
    sides = sides.builder.tabulate(result, lambda *i: sides.broadcast_at(i))
    return sides if is_left else transposed(sides)


def _substituted(x: Tensor, sides: Tensor, is_upper: bool, is_unit: bool) -> Tensor:
    """Solves with one triangle of `x`, and ignores the other."""
    b, size = x.builder, sides.shape[-2]

    def with_unknown(step: Dim, known: Tensor) -> list[Tensor]:
        k = size - 1 - step if is_upper else step

        def element(*index: Dim) -> Value:
            *i, row, column = index
            solved = known[*i, k, column]
            solved = solved if is_unit else solved / x.broadcast_at((*i, k, k))
            changed = known[index] - x.broadcast_at((*i, row, k)) * solved
            is_open = row < k if is_upper else row > k
            return b.select(is_open, changed, b.select(equal(row, k), solved, known[index]))

        return [b.tabulate(known, element)]

    return repeated(b, size, [sides], with_unknown)[0]


@lowers("linalg_solve_triangular")
def solve_triangular(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    sides: Tensor,
    is_upper: bool,
    is_left: bool,
    is_unit: bool,
) -> Tensor:
    sides = _on_the_left(result, sides, is_left)
    if is_left:
        return _substituted(x, sides, is_upper, is_unit)
    return transposed(_substituted(transposed(x), sides, not is_upper, is_unit))


def _swapped(x: Tensor, swaps: Tensor, undoes: bool) -> Tensor:
    """`x` after each row in turn is swapped with the one that `swaps` names."""
    b, size = x.builder, x.shape[-2]

    def trace_back(i: Shape, n: Shape, row: Value) -> list[Value]:
        k = n[0] if undoes else size - 1 - n[0]
        other = swaps[*i[:-1], k] - 1
        b.check((other >= 0) & (other < size), "linalg.lu_solve: a pivot is out of range")
        return [select(row.eq(k), other, b.select(row.eq(other), k, row))]

    [sources] = b.reduce([b.tabulate(swaps, lambda *i: i[-1])], [size], trace_back)

    def element(*i: Dim) -> Value:
        source = sources.broadcast_at(i[:-1]).clamp(0, size - 1)
        return x[*i[:-2], b.index(source, 0, size - 1), i[-1]]

    return b.tabulate(x, element)


@lowers("linalg_lu_solve")
def lu_solve(
    b: TensorBuilder,
    result: Ranked,
    factors: Tensor,
    swaps: Tensor,
    sides: Tensor,
    is_left: bool,
    is_adjoint: bool,
) -> Tensor:
    x = _on_the_left(result, sides, is_left)
    if is_plain := is_left != is_adjoint:
        x = _swapped(x, swaps, undoes=False)
    else:
        factors = transposed(factors)
    x = _substituted(factors, x, is_upper=False, is_unit=is_plain)
    x = _substituted(factors, x, is_upper=True, is_unit=not is_plain)
    x = x if is_plain else _swapped(x, swaps, undoes=True)
    return x if is_left else transposed(x)
