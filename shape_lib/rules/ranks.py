"""Ops that pick elements by their rank in sorted order."""

from torchloom.shape_lib.dtypes import FLOAT32, FLOAT64, FLOATS, INTEGERS
from torchloom.shape_lib.meta import TensorMeta, axis_of, require, rule
from torchloom.shape_lib.operands import at_least_1d, require_same_dtype
from torchloom.shape_lib.rules.reductions import extreme_and_position, reduced_shape
from torchloom.shape_lib.symbolic import Dim, Float, product, within

INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


@rule("median.dim", "nanmedian.dim")
def median(x: TensorMeta, dim: Dim, keepdim: bool) -> tuple[TensorMeta, TensorMeta]:
    x.require_dtype(*INTEGERS, *FLOATS)
    size = at_least_1d(x)[axis_of(dim, x.rank)]
    require(size > 0, f"dimension {dim} is empty")
    return extreme_and_position(x, dim, keepdim)


@rule("kthvalue", prefers_eager=True)
def kth_value(x: TensorMeta, k: Dim, dim: Dim, keepdim: bool) -> tuple[TensorMeta, TensorMeta]:
    size = at_least_1d(x)[axis_of(dim, x.rank)]
    require(within(k - 1, size), f"k must be from 1 to {size}, but is {k}")
    return median(x, dim, keepdim)


@rule(
    *("quantile", "quantile.scalar", "nanquantile", "nanquantile.scalar"),
    depends_on_build=True,
    float32_under_autocast=("cpu",),
)
def quantile(
    x: TensorMeta, q: TensorMeta | Float, dim: Dim | None, keepdim: bool, interpolation: str
) -> TensorMeta:
    x.require_dtype(FLOAT32, FLOAT64)
    require(product(x.dims) > 0, "the input is empty")
    known = ", ".join(INTERPOLATIONS)
    require(
        interpolation in INTERPOLATIONS,
        f"interpolation must be one of {known}, but is '{interpolation}'",
    )
    require(not isinstance(q, float) or 0 <= q <= 1, f"q must be from 0 to 1, but is {q}")
    if not isinstance(q, TensorMeta):
        return TensorMeta(reduced_shape(x, dim, keepdim), x.dtype)
    require_same_dtype(x, q, "q")
    return TensorMeta((*q.with_rank(0, 1, name="q"), *reduced_shape(x, dim, keepdim)), x.dtype)
