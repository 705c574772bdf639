"""Tensors that are made from numbers."""

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Number, Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.eager_order import EAGER_LANES
from torchloom.shape_lib.dtypes import FLOAT32, FLOAT64, INT64
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, maximum


@lowers("full")
def full(b: TensorBuilder, result: Ranked, size: object, value: Number, *options: object) -> Tensor:
    return b.full(result, value)


@lowers("arange.start_step", has_exact_form=True)
def arange(
    b: TensorBuilder,
    result: Ranked,
    start: Number,
    end: Number,
    step: Number,
    *options: object,
    is_rounded: bool,
) -> Tensor:
    dtype = FLOAT64 if result.dtype.is_float else INT64

    def plain(i: Dim) -> Value:
        return b.value(i, dtype) * step + start

    def by_vectors(i: Dim) -> Value:
        """Eager fills two vectors at a time, each counting on from its rounded first element."""
        lane, length = i % EAGER_LANES, result.shape[0]
        counted = plain(i - lane).to(FLOAT32).to(dtype) + b.value(lane, dtype) * step
        return b.select(i < length - length % (2 * EAGER_LANES), counted, plain(i))

    return b.tabulate(result, by_vectors if is_rounded and result.dtype is FLOAT32 else plain)


@lowers("linspace")
def linspace(
    b: TensorBuilder, result: Ranked, start: Number, end: Number, steps: Dim, *options: object
) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    dtype = result.dtype.widened if result.dtype.is_float else FLOAT64
    first, last = (b.value(number, result.dtype).to(dtype) for number in (start, end))
    step = (last - first) / maximum(steps - 1, 1)

    def element(i: Dim) -> Value:
        rising = step.math("fma", i, first)
        falling = step.math("fma", i - (steps - 1), last)
        return b.select(i < maximum(steps // 2, 1), rising, falling)

    return b.tabulate(result, element)
