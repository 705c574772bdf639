"""Ops that count equal elements: `unique`, `bincount` and `histc`."""

import math
from typing import Any, NamedTuple

from torchloom.dialects.shorthands import Ops, converted, filled, flat, require_all
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, DType
from torchloom.shape_lib.meta import TensorMeta, axis_of, require, require_at_least, same_size
from torchloom.shape_lib.operands import epsilon, known_dtype
from torchloom.shape_lib.symbolic import Dim, Float, less, maximum, negate, product


class _Distinct(NamedTuple):
    values: Any
    inverse: Any
    counts: Any

    def as_asked(self, ops: Ops, has_inverse: bool, has_counts: bool) -> tuple[Any, Any, Any]:
        nothing = filled(ops, [0], 0, INT64)
        inverse = self.inverse if has_inverse else nothing
        return self.values, inverse, self.counts if has_counts else nothing


def _tally(ops: Ops, bins: TensorMeta, count: Dim) -> Any:
    ones = filled(ops, bins.dims, 1, INT64)
    return ops("scatter_add", filled(ops, [count], 0, INT64), 0, bins, ones)


def _numbered(ops: Ops, is_counted: TensorMeta) -> Any:
    """For each position, the number of the last counted one up to there, from zero."""
    return ops("sub.Scalar", ops("cumsum", is_counted, 0, None), 1, 1)


def _runs(ops: Ops, x: TensorMeta) -> _Distinct:
    """Merges equal neighbours along the first axis. A NaN equals nothing."""
    length, inner = x.dims[0], list(range(1, x.rank))
    differs = ops("any.dims", ops("ne.Tensor", x, ops("roll", x, [1], [0])), inner, False)
    is_first = ops("eq.Scalar", ops("arange", length, INT64, None, None, None), 0)
    is_start = ops("logical_or", converted(ops, differs, BOOL), is_first)
    [starts], inverse = ops("nonzero_numpy", is_start), _numbered(ops, is_start)
    return _Distinct(ops("index_select", x, 0, starts), inverse, _tally(ops, inverse, *starts.dims))


def _sorted_runs(ops: Ops, x: TensorMeta, order: TensorMeta) -> _Distinct:
    runs = _runs(ops, ops("index_select", x, 0, order))
    return runs._replace(inverse=ops("scatter.src", runs.inverse, 0, order, runs.inverse))


def _by_table(ops: Ops, x: TensorMeta) -> _Distinct:
    """A narrow integer has so few values that each can have a counter."""
    dtype = known_dtype(x)
    bins = ops("sub.Scalar", converted(ops, x, INT64), dtype.lowest, 1)
    counts = _tally(ops, bins, 1 << dtype.bits)
    [present] = ops("nonzero_numpy", counts)
    return _Distinct(
        converted(ops, ops("add.Scalar", present, dtype.lowest, 1), dtype),
        ops("index_select", _numbered(ops, converted(ops, counts, BOOL)), 0, bins),
        ops("index_select", counts, 0, present),
    )


@decomposes("_unique2")
def unique(ops: Ops, x: TensorMeta, in_order: bool, *wanted: bool) -> Any:
    """Eager sorts the values even if it is not asked to."""
    elements, dtype = flat(ops, x), known_dtype(x)
    if dtype.is_float or dtype.bits > 16:
        distinct = _sorted_runs(ops, elements, ops("argsort", elements, 0, False))
    else:
        distinct = _by_table(ops, elements)
    inverse = ops("view", distinct.inverse, list(x.dims))
    return distinct._replace(inverse=inverse).as_asked(ops, *wanted)


@decomposes("_unique")
def unique_without_counts(ops: Ops, x: TensorMeta, in_order: bool, has_inverse: bool) -> Any:
    return unique(ops, x, in_order, has_inverse, False)[:2]


def _slices(ops: Ops, x: TensorMeta, dim: Dim, sorts: bool) -> Any:
    """Eager gives the inverse and the counts even if it is not asked to."""
    require(x.rank > 0, "a tensor without dimensions has no slices")
    slices = ops("movedim.int", x, axis_of(dim, x.rank), 0)
    length, *others = slices.dims
    require(product(others) > 0, f"only dimension {dim} may be empty, but input is {list(x.dims)}")
    if sorts:
        rows = ops("view", slices, [length, product(others)])
        distinct = _sorted_runs(ops, slices, ops("torchloom.argsort_rows", rows))
    else:
        distinct = _runs(ops, slices)
    return ops("movedim.int", distinct.values, 0, dim), distinct.inverse, distinct.counts


decomposes.each(
    {
        "unique_dim": lambda ops, x, dim, *_: _slices(ops, x, dim, sorts=True),
        "unique_dim_consecutive": lambda ops, x, dim, *_: _slices(ops, x, dim, sorts=False),
    }
)


@decomposes("unique_consecutive")
def unique_neighbours(
    ops: Ops, x: TensorMeta, has_inverse: bool, has_counts: bool, dim: Dim | None
) -> Any:
    if dim is not None:
        return _slices(ops, x, dim, sorts=False)
    runs = _runs(ops, flat(ops, x))
    inverse = ops("view", runs.inverse, list(x.dims))
    return runs._replace(inverse=inverse).as_asked(ops, has_inverse, has_counts)


def dtype_of_counts(x: TensorMeta, weights: TensorMeta | None) -> DType:
    if weights is None or 0 in x.dims:
        return INT64
    return FLOAT32 if known_dtype(weights) is FLOAT32 else FLOAT64


@decomposes("bincount")
def count_bins(ops: Ops, x: TensorMeta, weights: TensorMeta | None, least: Dim) -> Any:
    x.require_dtype(*INTEGERS)
    require_at_least([least], 0, "minlength")
    [length], bins = x.with_rank(1), converted(ops, x, INT64)
    if weights is not None:
        same_size(weights.with_rank(1, name="weights")[0], length, "each input needs one weight")
    if length == 0:
        return filled(ops, [least], 0, INT64)
    require_all(ops, ops("ge.Scalar", bins, 0), "bincount takes no negative numbers")
    count = maximum(ops("item", ops("torchloom.amax", bins, [0], False)) + 1, least)
    if weights is None:
        return _tally(ops, bins, count)
    dtype = dtype_of_counts(x, weights)
    return ops(
        "scatter_add", filled(ops, [count], 0, dtype), 0, bins, converted(ops, weights, dtype)
    )


def _range_of_data(ops: Ops, x: TensorMeta) -> list[Any]:
    """If all elements are equal, it reaches 1 further each way, or to the next number."""
    dtype = known_dtype(x)
    padded = ops("constant_pad_nd", x, [0, maximum(1 - x.dims[0], 0)], 0)
    low, high = (converted(ops, ops(name, padded), FLOAT64) for name in ("min", "max"))
    gap = ops("clamp_min", ops("mul.Scalar", ops("abs", low), 0.75 * epsilon(dtype)), 1)
    gap = ops("masked_fill.Scalar", gap, ops("ne.Tensor", low, high), 0)
    return [ops("sub.Tensor", low, gap, 1), ops("add.Tensor", high, gap, 1)]


@decomposes("histc")
def histogram(ops: Ops, x: TensorMeta, count: Dim, *limits: Dim | Float) -> Any:
    x.require_dtype(*FLOATS)
    require_at_least([count], 1, "bins")
    x, dtype = flat(ops, x), known_dtype(x)
    first, last = (float(n) if isinstance(n, bool | int) else n for n in limits)
    require(negate(less(last, first)), f"max must not be below min, but is {last} for {first}")
    is_finite = all(math.isfinite(n) for n in (first, last) if isinstance(n, float))
    require(is_finite, f"min and max must be finite, but are {first} and {last}")
    ends = [filled(ops, [], n, FLOAT64) for n in (first, last)]
    if less(first, last) is not True:
        is_given = ops("lt.Tensor", *ends)
        ends = [ops("where.self", is_given, *pair) for pair in zip(ends, _range_of_data(ops, x))]
        require_all(ops, ops("isfinite", ops("stack", ends, 0)), "the range of histc is not finite")
    low, high = (converted(ops, end, dtype) for end in ends)
    scaled = ops("mul.Tensor", ops("sub.Tensor", x, low, 1), filled(ops, [], count, dtype))
    place = ops("div.Tensor", scaled, ops("sub.Tensor", high, low, 1))
    place = ops(
        "clamp", ops("nan_to_num", converted(ops, place, FLOAT64), 0.0, None, None), 0, count - 1
    )
    is_inside = ops("logical_and", ops("ge.Tensor", x, low), ops("le.Tensor", x, high))
    # All that is outside, or NaN, goes to a spare bin.
    bins = ops("where.ScalarOther", is_inside, converted(ops, place, INT64), count)
    return converted(ops, ops("narrow", _tally(ops, bins, count + 1), 0, 0, count), dtype)
