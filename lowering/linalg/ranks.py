"""Medians and quantiles: the elements that a stable sort would put at a few places."""

from functools import partial
from typing import Any

from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.regions import repeated
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.elementwise import lerp, select
from torchloom.lowering.linalg.sorting import order_of_keys, picked, sort_keys
from torchloom.lowering.linalg.views import shaped, with_axis
from torchloom.shape_lib.dtypes import FLOAT64, INT64, DType
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.meta import Ranked, axis_of
from torchloom.shape_lib.symbolic import Dim, Float, equal, product, surely

_SHORT_AXIS = 128  # Up to here, comparing all pairs is faster than a search.
_DIGIT_BITS = 4  # of a key that one pass of a search finds

Results = tuple[Ranked, Ranked | None]


def _searched(keys: Tensor, axis: int, ranks: Tensor, source: DType) -> Tensor:
    """Finds the rank's key digit by digit, in linear time, by counting the keys below guesses."""
    b, length, guesses = keys.builder, keys.shape[axis], (1 << _DIGIT_BITS) - 1
    span = keys.dtype if source.is_float else source
    found = b.full(Ranked(ranks.shape, keys.dtype), span.lowest)
    counts = Ranked(ranks.shape, ranks.dtype)

    def is_below(limit: Value, i: Shape, k: Shape) -> Value:
        return (keys[replaced(i, axis, k[0])] < limit).to(counts.dtype)

    def refined(step: Dim, known: Tensor) -> list[Tensor]:
        shift = span.bits - (step + 1) * _DIGIT_BITS

        def guess(i: Shape, digit: Dim | Value) -> Value:
            return known[i] + (b.value(digit, keys.dtype) << shift)

        below = b.sum(
            Ranked((guesses, *counts.shape), counts.dtype),
            [length],
            lambda i, k: is_below(guess(i[1:], i[0] + 1), i[1:], k),
        )
        digits = b.sum(known, [guesses], lambda i, n: (below[*n, *i] <= ranks[i]).to(keys.dtype))
        return [b.tabulate(known, lambda *i: guess(i, digits[i]))]

    [found] = repeated(b, span.bits // _DIGIT_BITS, [found], refined)

    def among_equals(i: Shape, k: Shape, rank: Value, position: Value) -> list[Value]:
        is_equal = keys[replaced(i, axis, k[0])].eq(found[i])
        return [
            rank + is_equal.to(rank.dtype),
            b.select(is_equal & rank.eq(ranks[i]), k[0], position),
        ]

    smaller = b.sum(counts, [length], lambda i, k: is_below(found[i], i, k))
    return b.reduce([smaller, b.full(counts, 0)], [length], among_equals)[1]


def _positions(x: Tensor, axis: int, ranks: Tensor) -> Tensor:
    """Where the elements of these ranks are. `ranks` has the shape of `x`, but for `axis`."""
    b, length, keys = x.builder, x.shape[axis], sort_keys(x, descending=False)
    ranks = ranks.to(integer_type_for(length))
    if surely(length <= _SHORT_AXIS):

        def precedes(i: Shape, k: Shape) -> Value:
            own, other = keys[i], keys[replaced(i, axis, k[0])]
            return b.select(k[0] < i[axis], other <= own, other < own).to(ranks.dtype)

        places = b.sum(Ranked(x.shape, ranks.dtype), [length], precedes)

        def own_position(i: Shape, k: Shape) -> Value:
            is_wanted = places[replaced(i, axis, k[0])].eq(ranks[i])
            return select(is_wanted, b.value(k[0], ranks.dtype), 0)

        return b.sum(ranks, [length], own_position)
    if ranks.shape[axis] == 1:  # For more ranks, sorting is faster.
        return _searched(keys, axis, ranks, x.dtype)
    return picked(order_of_keys(keys, axis, length), axis, ranks)


def _nans(x: Tensor, axis: int) -> Tensor:
    """How many there are along the axis, which stays. They sort last."""
    b, like = x.builder, Ranked(replaced(x.shape, axis, 1), integer_type_for(x.shape[axis]))
    if not x.dtype.is_float:
        return b.full(like, 0)
    return b.sum(
        like, [x.shape[axis]], lambda i, k: x[replaced(i, axis, k[0])].is_nan().to(like.dtype)
    )


def _values_and_positions(results: Results, x: Tensor, axis: int, ranks: Tensor) -> list[Tensor]:
    positions = _positions(x, axis, ranks)
    return [shaped(y, results[0].shape) for y in (picked(x, axis, positions), positions.to(INT64))]


@lowers("kthvalue")
def kth_value(
    b: TensorBuilder, results: Results, x: Tensor, k: Dim, dim: Dim, keepdim: bool
) -> list[Tensor]:
    [x], axis = with_axis(x), axis_of(dim, x.rank)
    ranks = b.full(Ranked(replaced(x.shape, axis, 1), INT64), k - 1)
    return _values_and_positions(results, x, axis, ranks)


def median(
    skips_nan: bool, b: TensorBuilder, results: Results, x: Tensor, dim: Dim, keepdim: bool
) -> list[Tensor]:
    [x], axis = with_axis(x), axis_of(dim, x.rank)

    def rank(nans: Value) -> Value:
        numbers = x.shape[axis] - nans
        middle = (numbers - 1).maximum(0) >> 1
        return middle if skips_nan else select(nans > 0, numbers, middle)

    return _values_and_positions(results, x, axis, _nans(x, axis).map(rank))


def quantile(
    skips_nan: bool,
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    q: Tensor | Float,
    dim: Dim | None,
    keepdim: bool,
    interpolation: str,
    *,
    is_unfused: bool,
    has_one_thread: bool,
) -> Tensor:
    axis = 0 if dim is None else axis_of(dim, x.rank)
    x = shaped(x, (product(x.shape),)) if dim is None or not x.rank else x
    [shares] = with_axis(q) if isinstance(q, Tensor) else [b.full(Ranked((1,), x.dtype), q)]
    nans, last, [count] = _nans(x, axis), x.shape[axis] - 1, shares.shape

    def exact_rank(*i: Dim) -> Value:
        share, missing = shares[i[axis]], nans.broadcast_at(i)
        b.check((share >= 0) & (share <= 1), "quantile: q must be from 0 to 1")
        rank = share.to(x.dtype if is_unfused else FLOAT64)
        rank = (rank * (last - missing).maximum(0).to(rank.dtype)).to(FLOAT64)
        return rank if skips_nan else b.select(missing > 0, last, rank)

    exact = b.tabulate(Ranked(replaced(x.shape, axis, count), FLOAT64), exact_rank)
    roundings = {"lower": ["floor"], "higher": ["ceil"], "nearest": ["roundeven"]}.get(
        interpolation, ["floor", "ceil"]
    )

    def whole_rank(*i: Dim) -> Value:
        pair, side = i[axis] // len(roundings), i[axis] % len(roundings)
        rank = exact[replaced(i, axis, pair)]
        return b.select(equal(side, 0), rank.math(roundings[0]), rank.math(roundings[-1]))

    like = Ranked(replaced(x.shape, axis, count * len(roundings)), INT64)
    values = picked(x, axis, _positions(x, axis, b.tabulate(like, whole_rank)))

    def element(n: Dim, *others: Dim) -> Value:
        def at(tensor: Tensor, position: Dim) -> Value:
            return tensor[*others[:axis], position, *others[axis:]]

        if len(roundings) == 1:
            return at(values, n)
        rank = at(exact, n)
        weight: Any = 0.5 if interpolation == "midpoint" else rank - rank.math("floor")
        return lerp(at(values, 2 * n), at(values, 2 * n + 1), b.value(weight, x.dtype))

    shape = (count, *x.shape[:axis], *x.shape[axis + 1 :])
    return shaped(b.tabulate(Ranked(shape, x.dtype), element), result.shape)


for _prefix, _skips_nan in {"": False, "nan": True}.items():
    lowers(f"{_prefix}median.dim")(partial(median, _skips_nan))
    lowers(f"{_prefix}quantile", f"{_prefix}quantile.scalar")(partial(quantile, _skips_nan))
