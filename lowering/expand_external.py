"""The plain meaning of `loom.external`, for a CPU and for other compilers."""

from math import inf
from typing import Any

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import contraction
from torchloom.shape_lib.dtypes import BOOL
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim


def _convolution(b: TensorBuilder, result: Ranked, x: Tensor, w: Tensor, **options: Any) -> Tensor:
    return contraction.convolution(b, result, x, w, None, **options)


def _linear(
    b: TensorBuilder, result: Ranked, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return contraction.linear(b, result, x, weight, bias)


def _attention(
    b: TensorBuilder,
    result: Ranked,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: bool,
    scale: float,
    enable_gqa: bool,
) -> Tensor:
    dtype, length = result.dtype.widened, key.shape[2]
    rows, sharing = Ranked(query.shape[:3], dtype), query.shape[1] // key.shape[1]

    def of_head(x: Tensor, index: Shape, *at: Dim) -> Value:
        return x[index[0], index[1] // sharing if enable_gqa else index[1], *at].to(dtype)

    def masked(*index: Dim) -> Value:
        score = products[index] * scale
        if mask is None:
            return b.select(index[3] <= index[2] if is_causal else True, score, -inf)
        entry = mask.broadcast_at(index)
        return b.select(entry, score, -inf) if mask.dtype is BOOL else score + entry.to(dtype)

    def weight(*index: Dim) -> Value:
        most = greatest[index[:3]]
        return (scores[index] - b.select(most.eq(-inf), 0, most)).math("exp")

    products = b.sum(
        Ranked((*rows.shape, length), dtype),
        query.shape[3:],
        lambda i, k: query[*i[:3], *k].to(dtype) * of_head(key, i, i[3], *k),
    )
    scores = b.tabulate(products, masked)
    [greatest] = b.reduce(
        [b.full(rows, -inf)], [length], lambda i, k, m: [m.maximum(scores[i + k])]
    )
    weights = b.tabulate(scores, weight)
    totals = b.sum(rows, [length], lambda i, k: weights[i + k])
    sums = b.sum(
        Ranked(result.shape, dtype),
        [length],
        lambda i, k: weights[*i[:3], *k] * of_head(value, i, *k, i[3]),
    )
    # A row that is masked out altogether attends to nothing.
    return b.tabulate(result, lambda *i: b.select(totals[i[:3]].eq(0), 0, sums[i] / totals[i[:3]]))


MEANINGS: dict[str, Any] = {
    "convolution": _convolution,
    "matmul": contraction.matmul,
    "linear": _linear,
    "attention": _attention,
}
