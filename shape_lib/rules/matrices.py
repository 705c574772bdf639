"""Factors of small matrices, and the systems of equations that they solve."""

from torchloom.shape_lib.dtypes import FLOAT32, FLOAT64, INT32, INT64
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import TensorMeta, require, require_shape, rule, same_size
from torchloom.shape_lib.operands import broadcast, require_same_dtype
from torchloom.shape_lib.symbolic import Dim, Float, minimum, surely

DRIVERS = (None, "gels", "gelsy", "gelsd", "gelss")
_BY_SINGULAR_VALUES = ("gelsd", "gelss")


def matrices(x: TensorMeta, name: str = "A") -> tuple[Shape, Dim, Dim]:
    """The batch's shape, and the numbers of rows and columns."""
    x.require_dtype(FLOAT32, FLOAT64, name=name)
    require(x.rank >= 2, f"{name} must have at least 2 dimensions, but has shape {list(x.dims)}")
    return x.dims[:-2], x.dims[-2], x.dims[-1]


def square_matrices(x: TensorMeta) -> tuple[Shape, Dim]:
    batch, rows, columns = matrices(x)
    return batch, same_size(rows, columns, f"A must be square, but has shape {list(x.dims)}")


def _common(*batches: Shape) -> Shape:
    return broadcast(*(TensorMeta(batch, None) for batch in batches)) or ()


@rule("linalg_lu_factor_ex", prefers_eager=True)
def lu_factor(x: TensorMeta, pivots: bool, checks: bool) -> tuple[TensorMeta, ...]:
    require(pivots, "eager has no LU without pivoting on the CPU")
    batch, rows, columns = matrices(x)
    swaps = TensorMeta((*batch, minimum(rows, columns)), INT32)
    return TensorMeta(x.shape, x.dtype), swaps, TensorMeta(batch, INT32)


def _solution(x: TensorMeta, sides: TensorMeta, is_left: bool) -> TensorMeta:
    (batch, size), (other_batch, *own) = square_matrices(x), matrices(sides, "B")
    require_same_dtype(x, sides, "B")
    misfit = f"A of shape {list(x.dims)} and B of shape {list(sides.dims)} do not fit"
    own[not is_left] = same_size(own[not is_left], size, misfit)
    return TensorMeta((*_common(batch, other_batch), *own), x.dtype)


@rule("linalg_lu_solve", prefers_eager=True)
def lu_solve(
    factors: TensorMeta, swaps: TensorMeta, sides: TensorMeta, is_left: bool, is_adjoint: bool
) -> TensorMeta:
    swaps.require_dtype(INT32, name="pivots")
    require_shape(swaps.dims, factors.dims[:-1], "pivots")
    return _solution(factors, sides, is_left)


@rule("linalg_solve_triangular", prefers_eager=True)
def solve_triangular(
    x: TensorMeta, sides: TensorMeta, is_upper: bool, is_left: bool, is_unit: bool
) -> TensorMeta:
    return _solution(x, sides, is_left)


@rule("linalg_lstsq", prefers_eager=True, float32_under_autocast=("cpu",))
def least_squares(
    x: TensorMeta, sides: TensorMeta, rcond: Float | None, driver: str | None
) -> tuple[TensorMeta, ...]:
    """The solution, the residuals, the rank and the singular values. Each driver omits some."""
    require(driver in DRIVERS, f"driver must be one of {DRIVERS}, but is '{driver}'")
    batch, rows, columns = matrices(x)
    require_same_dtype(x, sides, "B")
    given = sides.with_rank(x.rank - 1, x.rank, name="B")
    other_batch, (length, *count) = given[: len(batch)], given[len(batch) :]
    same_size(rows, length, f"A has {rows} rows, but B has {length}")
    common = _common(batch, other_batch)
    has_residuals = driver not in (None, "gelsy") and not surely(rows <= columns)
    spectrum = (*batch, minimum(rows, columns))
    return (
        TensorMeta((*common, columns, *count), x.dtype),
        TensorMeta((*common, *(count or [1])) if has_residuals else (0,), x.dtype),
        TensorMeta((0,) if driver == "gels" else batch, INT64),
        TensorMeta(spectrum if driver in _BY_SINGULAR_VALUES else (0,), x.dtype),
    )
