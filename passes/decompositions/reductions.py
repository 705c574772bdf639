"""The overloads of each reduction, in terms of its most general one."""

from typing import Any

from torchloom.dialects.shorthands import Ops, filled
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import FLOAT32, INT64
from torchloom.shape_lib.meta import TensorMeta, require, same_size
from torchloom.shape_lib.operands import known_dtype
from torchloom.shape_lib.symbolic import Dim, Float

decomposes.each(
    {
        "sum": lambda ops, x, dtype: ops("sum.dim_IntList", x, None, False, dtype),
        "mean": lambda ops, x, dtype: ops("mean.dim", x, None, False, dtype),
        "max": lambda ops, x: ops("amax", x, [], False),
        "min": lambda ops, x: ops("amin", x, [], False),
        "any": lambda ops, x: ops("any.dims", x, None, False),
        "all": lambda ops, x: ops("all.dims", x, None, False),
        "any.dim": lambda ops, x, dim, keepdim: ops("any.dims", x, [dim], keepdim),
        "all.dim": lambda ops, x, dim, keepdim: ops("all.dims", x, [dim], keepdim),
        "_softmax": lambda ops, x, dim, widen: ops("softmax.int", x, dim, _float32_if(widen)),
        "_log_softmax": lambda ops, x, dim, widen: ops(
            "log_softmax.int", x, dim, _float32_if(widen)
        ),
    }
)


def _float32_if(half_to_float: bool) -> Dim | None:
    return FLOAT32.code if half_to_float else None


@decomposes("prod")
def product(ops: Ops, x: TensorMeta, dtype: Dim | None) -> Any:
    return ops("prod.dim_int", ops("flatten.using_ints", x, 0, -1), 0, False, dtype)


@decomposes("_cdist_forward", "cdist")
def distances(ops: Ops, a: TensorMeta, b: TensorMeta, p: Float, compute_mode: Dim | None) -> Any:
    require(min(a.rank, b.rank) >= 2, "x1 and x2 must have at least 2 dimensions")
    require(not isinstance(p, float) or p >= 0, f"p must not be negative, but is {p}")
    same_size(a.dims[-1], b.dims[-1], "x1 and x2 must have equally many columns")
    differences = ops("sub.Tensor", ops("unsqueeze", a, -2), ops("unsqueeze", b, -3), 1)
    return ops("linalg_vector_norm", differences, p, [-1], False, None)


@decomposes("_pdist_forward", "pdist")
def distances_between_rows(ops: Ops, x: TensorMeta, p: Float) -> Any:
    rows = x.with_rank(2)[0]
    count = rows * (rows - 1) // 2
    upper = ops("view", ops("triu", filled(ops, [rows, rows], 1, INT64), 1), [rows * rows])
    # Number the upper triangle from one. All other pairs go to position zero, which is cut off.
    positions = ops("mul.Tensor", ops("cumsum", upper, 0, None), upper)
    pairs = ops("view", distances(ops, x, x, p, None), [rows * rows])
    packed = ops("scatter.src", filled(ops, [count + 1], 0, known_dtype(x)), 0, positions, pairs)
    return ops("narrow", packed, 0, 1, count)


def _add_overloads_of_spread(name: str, general: str, gives_mean: bool) -> None:
    def corrected(ops: Ops, *arguments: Any) -> Any:
        results = ops(general, *arguments)
        return results if gives_mean else results[0]

    @decomposes(f"{name}.dim")
    def along(ops: Ops, x: TensorMeta, dims: Any, unbiased: bool, keepdim: bool) -> Any:
        return corrected(ops, x, dims, 1 if unbiased else 0, keepdim)

    decomposes(name)(lambda ops, x, unbiased: along(ops, x, None, unbiased, False))
    if not gives_mean:
        decomposes(f"{name}.correction")(corrected)


for _spread in ("var", "std"):
    _add_overloads_of_spread(_spread, f"{_spread}_mean.correction", gives_mean=False)
    _add_overloads_of_spread(f"{_spread}_mean", f"{_spread}_mean.correction", gives_mean=True)
