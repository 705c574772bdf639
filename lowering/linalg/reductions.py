"""Reductions. Until the last step a reduced axis stays, one wide, so that results broadcast."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from xdsl.dialects.builtin import UnitAttr

from torchloom.dialects.kernels import LONG_REDUCTION
from torchloom.dialects.precision import AT_MOST_ZERO
from torchloom.lowering.builder.arithmetic import (
    LONGEST_FLOAT32_SUM,
    add_float32_term,
    integer_type_for,
)
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.eager_order import row_sum
from torchloom.lowering.linalg.elementwise import pointwise, power, select
from torchloom.lowering.linalg.padding import read_padded
from torchloom.lowering.linalg.views import reshape
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOAT64, DType
from torchloom.shape_lib.indices import Order, Shape, ravel, replaced
from torchloom.shape_lib.meta import Ranked, axis_of
from torchloom.shape_lib.rules.reductions import Dims, axes_of
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, minimum, product, surely

Term = Callable[[Shape], Value]

# Terms in a block of a running total, and blocks in a block of those. Each level is a few kernels.
_SCAN_BLOCKS = (16, 256)
_LONGEST_ORDERED = 64  # terms of a sum in eager's order, which is unrolled
_FEW_RESULTS, _FEWEST_SHARED_TERMS, _USUAL_PARTS, _MOST_PARTS = 256, 2**17, 8, 512


class Combiner(NamedTuple):
    combine: Callable[[Value, Value], Value]
    identity: Callable[[DType], float]


SUM = Combiner(operator.add, lambda _: 0)
_SUM_OF_FLOAT32 = SUM._replace(combine=add_float32_term)
PRODUCT = Combiner(operator.mul, lambda _: 1)
MAX = Combiner(Value.maximum, lambda dtype: dtype.lowest)
MIN = Combiner(Value.minimum, lambda dtype: dtype.highest)


class Reduction:
    """Some axes of a tensor's shape. A term is a function of an index into that shape."""

    def __init__(self, x: Tensor, dims: Dims) -> None:
        self.b, self.axes = x.builder, axes_of(dims, x.rank)
        self.extents = [x.shape[axis] for axis in self.axes]
        self.starts: dict[int, Dim] = {}  # for an axis in parts: how far each is from the last
        self.shape = tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape))

    @property
    def count(self) -> Dim:
        return product(self.extents)

    def over(self, initial: Sequence[Tensor], step: Callable[..., list[Value]]) -> list[Tensor]:
        """Updates `initial` by `step(index, *states)` for each index in row-major order."""
        if not self.axes:
            return self.b.reduce(initial, [1], lambda index, _, *states: step(index, *states))

        def merged(kept: Shape, reduced: Shape) -> Shape:
            own = {a: kept[a] * self.starts.get(a, 0) + k for a, k in zip(self.axes, reduced)}
            return tuple(own.get(axis, i) for axis, i in enumerate(kept))

        return self.b.reduce(initial, self.extents, lambda i, k, *old: step(merged(i, k), *old))

    def combined(self, combiner: Combiner, dtype: DType, term: Term) -> Tensor:
        if combiner is SUM:
            return self.sums(dtype, term)[0]
        return self._in_one_pass(combiner, dtype, [term])[0]

    def sums(self, dtype: DType, *terms: Term) -> list[Tensor]:
        """Threads share out results. So a few long sums are made of parts, fixed by the sizes."""
        if (parts := self._parts()) == 1:
            return self._in_one_pass(SUM, dtype, terms)
        axis, stage = self.axes[-2:][0], copy(self)
        length = self.extents[-2:][0] // parts
        stage.extents = list(replaced(self.extents, self.axes.index(axis), length))
        stage.shape, stage.starts = replaced(self.shape, axis, parts), {axis: length}
        sums = stage._in_one_pass(SUM, dtype, terms)
        wide = FLOAT64 if dtype.is_float else dtype
        return Reduction(sums[0], axis)._in_one_pass(SUM, wide, [x.__getitem__ for x in sums])

    def _parts(self) -> int:
        """Of the last axis but one. An image's runs then stay long, with channels first or last."""
        results = product(self.shape)
        if not surely(results <= _FEW_RESULTS, results * self.count >= _FEWEST_SHARED_TERMS):
            return 1
        if self.b.has_teams or not self.axes or not isinstance(length := self.extents[-2:][0], int):
            return 1
        counts = [
            n
            for n in range(1, _MOST_PARTS + 1)
            if length % n == 0 and surely(self.count >= n * LONG_REDUCTION)
        ]
        return next((n for n in counts if n >= _USUAL_PARTS), max(counts, default=1))

    def _in_one_pass(self, combiner: Combiner, dtype: DType, terms: Sequence[Term]) -> list[Tensor]:
        def step(index: Shape, *totals: Value) -> list[Value]:
            return [combiner.combine(x, term(index).to(dtype)) for x, term in zip(totals, terms)]

        dtype = dtype.widened
        if combiner is SUM and dtype is FLOAT32 and not surely(self.count <= LONGEST_FLOAT32_SUM):
            dtype, combiner = FLOAT64, _SUM_OF_FLOAT32
        like = Ranked(self.shape, dtype)
        return self.over([self.b.full(like, combiner.identity(dtype)) for _ in terms], step)

    def mean(self, dtype: DType, term: Term) -> Tensor:
        return self.combined(SUM, dtype, term).map(lambda sum_: sum_ / self.count, dtype.widened)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance, in two passes: one alone would cancel digits."""
        mean = self.mean(x.dtype, x.__getitem__)
        return mean, self.mean(x.dtype, lambda i: square(deviation(x, mean, i)))


def square(x: Value) -> Value:
    wide = x.to(x.dtype.widened)
    return wide * wide


def deviation(x: Tensor, centre: Tensor, index: Shape) -> Value:
    return x[index].to(centre.dtype) - centre.broadcast_at(index)


def finished(result: Ranked, x: Tensor, finish: Callable[[Value], Value] | None = None) -> Tensor:
    """Gives a reduced tensor the result's type, and drops the axes that are not to be kept."""
    return reshape(x.builder, result, x.map(finish, result.dtype) if finish else x.to(result.dtype))


def _combined(
    combiner: Combiner, b: TensorBuilder, result: Ranked, x: Tensor, dims: Dims, *options: object
) -> Tensor:
    reduction = Reduction(x, dims)
    return finished(
        result, reduction.combined(combiner, result.dtype, x.to(result.dtype).__getitem__)
    )


def _truth(
    combiner: Combiner, b: TensorBuilder, result: Ranked, x: Tensor, dims: Dims, keepdim: bool
) -> Tensor:
    truths = x.to(BOOL)
    return truths.to(result.dtype) if dims == [] else _combined(combiner, b, result, truths, dims)


def _summed(x: Tensor, dims: Dims, dtype: DType, input_order: Order, is_rounded: bool) -> Tensor:
    """A short sum that will be rounded adds in eager's order: along memory, and then across."""
    b, reduction, dtype = x.builder, Reduction(x, dims), dtype.widened
    axes, count = reduction.axes, reduction.count
    is_short = isinstance(count, int) and 1 < count <= _LONGEST_ORDERED
    if not (is_rounded and is_short and dtype is FLOAT32):
        return reduction.combined(SUM, dtype, x.__getitem__)
    order = [axis for axis in input_order if x.shape[axis] != 1]
    ordered = [axis for axis in order if axis in axes]
    if order[-len(ordered) :] == ordered:

        def element(*index: Dim) -> Value:
            places = itertools.product(*(range(constant(x.shape[axis])) for axis in ordered))
            moves = (dict(zip(ordered, place)) for place in places)
            return row_sum([x[[m.get(*i) for i in enumerate(index)]].to(dtype) for m in moves])

        return b.tabulate(Ranked(reduction.shape, dtype), element)
    if len(ordered) == 2 and order.index(ordered[1]) - order.index(ordered[0]) > 1:
        rows = _summed(x, ordered[1], dtype, input_order, is_rounded)
        return Reduction(rows, ordered[0]).combined(SUM, dtype, rows.__getitem__)
    return reduction.combined(SUM, dtype, x.__getitem__)


@lowers("sum.dim_IntList", has_exact_form=True)
def total(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    dims: Dims,
    *options: object,
    input_order: Order,
    is_rounded: bool,
) -> Tensor:
    return finished(
        result, _summed(x.to(result.dtype), dims, result.dtype, input_order, is_rounded)
    )


@lowers("mean.dim", has_exact_form=True)
def mean(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    dims: Dims,
    *options: object,
    input_order: Order,
    is_rounded: bool,
) -> Tensor:
    sums, count = _summed(x, dims, result.dtype, input_order, is_rounded), Reduction(x, dims).count
    return finished(result, sums.map(lambda sum_: sum_ / count, result.dtype.widened))


def _first_extreme(combiner: Combiner, x: Tensor, dims: Dims) -> list[Tensor]:
    """The extreme and its position among the reduced elements. The first tie or NaN wins."""
    b, reduction, dtype = x.builder, Reduction(x, dims), x.dtype.widened
    is_no_better = operator.le if combiner is MAX else operator.ge

    def step(index: Shape, best: Value, position: Value) -> list[Value]:
        value, own = x[index].to(dtype), [index[axis] for axis in reduction.axes]
        stays = is_no_better(value, best) | best.is_nan()
        return [
            select(stays, best, value),
            b.select(stays, position, ravel(own, reduction.extents)),
        ]

    best = b.full(Ranked(reduction.shape, dtype), combiner.identity(dtype))
    position = b.full(Ranked(reduction.shape, integer_type_for(reduction.count)), 0)
    return reduction.over([best, position], step)


def _position_of_extreme(
    combiner: Combiner, b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim | None, keepdim: bool
) -> Tensor:
    return finished(result, _first_extreme(combiner, x, dim)[1])


def _extreme_and_position(
    combiner: Combiner, b: TensorBuilder, results: Any, x: Tensor, dim: Dim, keepdim: bool
) -> list[Tensor | None]:
    if results[1] is None:
        return [_combined(combiner, b, results[0], x, dim), None]
    return list(map(finished, results, _first_extreme(combiner, x, dim)))


def _spread_and_mean(
    exponent: float, b: TensorBuilder, results: Any, x: Tensor, dims: Dims, *options: Any
) -> list[Tensor | None]:
    reduction, correction = Reduction(x, dims), 1 if options[0] is None else options[0]
    mean, variance = reduction.moments(x)
    count = b.value(reduction.count, variance.dtype)
    unbiasing = count / (count - correction).maximum(0)
    spread = finished(results[0], variance, lambda biased: power(biased * unbiasing, exponent))
    return [spread, results[1] and finished(results[1], mean)]


@lowers("linalg_vector_norm")
def vector_norm(
    b: TensorBuilder, result: Ranked, x: Tensor, order: float, dims: Dims, *options: object
) -> Tensor:
    dtype = result.dtype.widened
    combiner = {math.inf: MAX, -math.inf: MIN}.get(order, SUM)
    exponent = order if combiner is SUM and order else 1

    def term(index: Shape) -> Value:
        return power(abs(x[index].to(dtype)), exponent) if order else x[index].ne(0)

    total = Reduction(x, dims).combined(combiner, dtype, term)
    return finished(result, total, lambda sum_: power(sum_, 1 / exponent))


# Softmax


def _exponential(x: Tensor, shift: Tensor, is_largest: bool = True) -> Term:
    """`exp(x - shift)`. Where the shift `is_largest`, no element exceeds it."""
    marks = {AT_MOST_ZERO: UnitAttr()} if is_largest else {}
    return lambda index: x.builder.apply("math.exp", deviation(x, shift, index), attributes=marks)


def _softmax(
    is_safe: bool, b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim, dtype: object
) -> Tensor:
    """Where all is minus infinity, the safe kind gives zeros and the other NaN."""
    x, reduction = x.to(result.dtype), Reduction(x, dim)
    largest = reduction.combined(MAX, x.dtype, x.__getitem__)
    shift = largest.map(lambda top: select(top.eq(-math.inf), 0, top)) if is_safe else largest
    powers = b.tabulate(Ranked(x.shape, shift.dtype), lambda *i: _exponential(x, shift)(i))
    total = reduction.combined(SUM, powers.dtype, powers.__getitem__)
    scale = total.map(lambda sum_: select(sum_.eq(0), 0, 1 / sum_), powers.dtype)
    return pointwise(operator.mul, b, result, powers, scale, dtype=powers.dtype)


@lowers("log_softmax.int")
def log_softmax(b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim, dtype: object) -> Tensor:
    x, reduction = x.to(result.dtype), Reduction(x, dim)
    largest = reduction.combined(MAX, x.dtype, x.__getitem__)
    logarithm = reduction.combined(SUM, x.dtype, _exponential(x, largest)).to(largest.dtype)
    logarithm = logarithm.map(lambda sum_: sum_.math("log"))
    return b.tabulate(result, lambda *i: deviation(x, largest, i) - logarithm.broadcast_at(i))


@lowers("logsumexp")
def log_sum_exp(b: TensorBuilder, result: Ranked, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    reduction = Reduction(x, dims)
    largest = reduction.combined(MAX, result.dtype, x.__getitem__)
    shift = largest.map(lambda top: select(abs(top).eq(math.inf), 0, top))
    total = reduction.combined(SUM, shift.dtype, _exponential(x, shift, is_largest=False))
    return finished(
        result, pointwise(lambda sum_, top: sum_.math("log") + top, b, shift, total, shift)
    )


# Running totals


def _running(combiner: Combiner, x: Tensor, axis: int, blocks: Sequence[int]) -> Tensor:
    """A blocked scan: the total of the earlier blocks, combined with the prefix within a block."""
    b, identity, length = x.builder, combiner.identity(x.dtype), x.shape[axis]
    is_whole = not blocks or surely(length <= blocks[0])
    block = length if is_whole else blocks[0]

    def add_member(i: Shape, k: Shape, total: Value) -> list[Value]:
        member = replaced(i, axis, i[axis] * block + k[0])
        return [combiner.combine(total, read_padded(x, member, identity))]

    def add_earlier(i: Shape, k: Shape, total: Value) -> list[Value]:
        earlier = read_padded(x, replaced(i, axis, i[axis] - k[0]), identity)
        is_in_block = is_whole or k[0] <= i[axis] % block
        return [combiner.combine(total, b.select(is_in_block, earlier, identity))]

    if is_whole:
        return b.reduce([b.full(x, identity)], [length], add_earlier)[0]
    like = Ranked(replaced(x.shape, axis, ceil_div(length, block)), x.dtype)
    [totals] = b.reduce([b.full(like, identity)], [block], add_member)
    totals = _running(combiner, totals, axis, blocks[1:])
    before = b.tabulate(
        x, lambda *i: read_padded(totals, replaced(i, axis, i[axis] // block - 1), identity)
    )
    return b.reduce([before], [minimum(block, length)], add_earlier)[0]


def running(combiner: Combiner, x: Tensor, dim: Dim) -> Tensor:
    return _running(combiner, x, axis_of(dim, x.rank), _SCAN_BLOCKS) if x.rank else x


def _scan(
    combiner: Combiner, b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim, dtype: object
) -> Tensor:
    wide = FLOAT64 if result.dtype is FLOAT32 else result.dtype.widened  # as eager
    return running(combiner, x.to(result.dtype).to(wide), dim).to(result.dtype)


def _log_add_exp(a: Value, b: Value) -> Value:
    low, high = a.minimum(b), a.maximum(b)
    return high + select(low.eq(high), 0, low - high).math("exp").math("log1p")


@lowers("logcumsumexp", "_logcumsumexp")
def running_log_sum_exp(b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim) -> Tensor:
    combiner = Combiner(_log_add_exp, lambda _: -math.inf)
    return running(combiner, x.to(x.dtype.widened), dim).to(x.dtype)


lowers.each(
    {
        "prod.dim_int": partial(_combined, PRODUCT),
        "amax": partial(_combined, MAX),
        "amin": partial(_combined, MIN),
        "torchloom.amax": partial(_combined, MAX),
        "torchloom.amin": partial(_combined, MIN),
        "any.dims": partial(_truth, MAX),
        "all.dims": partial(_truth, PRODUCT),
        "argmax": partial(_position_of_extreme, MAX),
        "argmin": partial(_position_of_extreme, MIN),
        "max.dim": partial(_extreme_and_position, MAX),
        "min.dim": partial(_extreme_and_position, MIN),
        "var_mean.correction": partial(_spread_and_mean, 1),
        "std_mean.correction": partial(_spread_and_mean, 0.5),
        "softmax.int": partial(_softmax, False),
        "_safe_softmax": partial(_softmax, True),
        "cumsum": partial(_scan, SUM),
        "cumprod": partial(_scan, PRODUCT),
    }
)
