"""Ops on consecutive segments whose lengths are data: embedding bags, and uneven repeats."""

import math
from typing import Any

from torchloom.dialects.shorthands import Ops, converted, filled, require_all
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import FLOATS, INT32, INT64, promote
from torchloom.shape_lib.meta import TensorMeta, axis_of, require, same_size
from torchloom.shape_lib.operands import known_dtype, require_same_dtype
from torchloom.shape_lib.symbolic import Dim, constant, equal, maximum, minimum, within

_BAG_MODES = ("sum", "mean", "amax")


def _segments(ops: Ops, ends: TensorMeta, length: Dim) -> Any:
    """For each position below `length`, how many of the `ends` are at or before it."""
    nothing, ones = filled(ops, [length + 1], 0, INT64), filled(ops, ends.dims, 1, INT64)
    marks = ops("scatter_add", nothing, 0, ends, ones)
    return ops("cumsum", ops("narrow", marks, 0, 0, length), 0, None)


@decomposes("repeat_interleave.Tensor")
def repeated_positions(ops: Ops, repeats: TensorMeta, size: Dim | None) -> Any:
    repeats.with_rank(1, name="repeats")
    repeats.require_dtype(INT64, INT32, name="repeats")
    require_all(ops, ops("ge.Scalar", repeats, 0), "repeats must not be negative")
    length = maximum(ops("item", ops("sum", repeats, None)), 0)
    if size is not None:
        require(equal(size, length), f"output_size must be the sum of repeats, but is {size}")
    ends = ops("cumsum", repeats, 0, None)
    return converted(
        ops, _segments(ops, ends, length if size is None else size), known_dtype(repeats)
    )


@decomposes("repeat_interleave.self_Tensor")
def repeat_unevenly(
    ops: Ops, x: TensorMeta, repeats: TensorMeta, dim: Dim | None, size: Dim | None
) -> Any:
    if dim is None:
        x, dim = ops("flatten.using_ints", x, 0, -1), 0
    require(x.rank > 0, "a tensor without dimensions has none to repeat along")
    repeats = ops("expand", repeats, [x.dims[axis_of(dim, x.rank)]], False)
    return ops("index_select", x, dim, repeated_positions(ops, repeats, size))


def _bag_of_each(ops: Ops, offsets: TensorMeta, length: Dim) -> Any:
    offsets.require_dtype(INT64, INT32, name="offsets")
    [count] = offsets.with_rank(1, name="offsets")
    first = ops("slice.Tensor", offsets, 0, 0, 1, 1)
    require_all(ops, ops("eq.Scalar", first, 0), "offsets must start at 0")
    before, after = (
        ops("narrow", offsets, 0, n, maximum(count - 1, 0)) for n in (0, minimum(count, 1))
    )
    require_all(ops, ops("le.Tensor", before, after), "offsets must not fall")
    require_all(ops, ops("le.Scalar", offsets, length), "offsets must not exceed the indices")
    return _segments(ops, converted(ops, after, INT64), length)


def _reduced(ops: Ops, rows: TensorMeta, bags: TensorMeta, count: Dim, how: str) -> Any:
    """Reduces the rows of each bag. An empty bag gives zeros."""
    zeros = filled(ops, [count, rows.dims[1]], 0, known_dtype(rows))
    positions = ops("expand", ops("unsqueeze", bags, 1), list(rows.dims), False)
    return ops("scatter_reduce.two", zeros, 0, positions, rows, how, how == "sum")


def _without_later_nans(ops: Ops, rows: TensorMeta, bags: TensorMeta, count: Dim) -> Any:
    """Eager's maximum ignores a NaN, unless it is in a bag's first row."""
    numbers = ops("unsqueeze", ops("arange", rows.dims[0], INT64, None, None, None), 1)
    firsts = ops("index_select", _reduced(ops, numbers, bags, count, "amin"), 0, bags)
    is_passed = ops("logical_and", ops("isnan", rows), ops("ne.Tensor", numbers, firsts))
    return ops("masked_fill.Scalar", rows, is_passed, -math.inf)


@decomposes("_embedding_bag", "_embedding_bag_forward_only", for_backward=(1, 2, 3))
def embedding_bag(
    ops: Ops,
    weight: TensorMeta,
    indices: TensorMeta,
    offsets: TensorMeta,
    scales_gradients: bool,
    mode: Dim,
    is_sparse: bool,
    factors: TensorMeta | None,
    includes_last_offset: bool,
    padding: Dim = -1,
) -> tuple[Any, ...]:
    """The results after the first serve only the backward pass, and are empty."""
    weight.require_dtype(*FLOATS, name="weight")
    require(constant(mode) in range(len(_BAG_MODES)), f"mode must be 0, 1 or 2, but is {mode}")
    how, dtype = _BAG_MODES[constant(mode)], known_dtype(weight)
    [length] = indices.with_rank(1, name="indices")
    bags, count = _bag_of_each(ops, offsets, length), offsets.dims[0] - includes_last_offset
    require(count >= 0, "include_last_offset needs an offset")
    if includes_last_offset:  # Eager's kernels disagree on indices past the last offset.
        is_end = ops("eq.Scalar", ops("select.int", offsets, 0, -1), length)
        require_all(ops, is_end, "offsets must end at the number of indices")
    rows = converted(ops, ops("embedding", weight, indices, -1, False, False), dtype.widened)
    if factors is not None:
        require(how == "sum", "per_sample_weights need the mode 'sum'")
        require_same_dtype(weight, factors, "per_sample_weights")
        [given] = factors.with_rank(1, name="per_sample_weights")
        same_size(given, length, "per_sample_weights must be as many as indices")
        rows = ops("mul.Tensor", rows, ops("unsqueeze", factors, 1))
    # Padding goes to a spare bag.
    bags = ops("masked_fill.Scalar", bags, ops("eq.Scalar", indices, padding), count)
    if how == "amax":
        rows = _without_later_nans(ops, rows, bags, count + 1)
    result = ops("narrow", _reduced(ops, rows, bags, count + 1, how), 0, 0, count)
    unused = filled(ops, [0], 0, promote(known_dtype(indices), known_dtype(offsets)))
    return converted(ops, result, dtype), unused, unused, unused


@decomposes("embedding_bag", "embedding_bag.padding_idx", for_backward=(1, 2, 3))
def embedding_bag_with_any_padding(ops: Ops, weight: TensorMeta, *arguments: Any) -> Any:
    """Here a negative `padding_idx` counts from the end."""
    options, padding = list(arguments[:7]), (*arguments, None)[7]
    if padding is not None:
        size = weight.with_rank(2, name="weight")[0]
        require(within(padding + size, 2 * size), f"padding_idx {padding} is out of range")
        options.append(padding % size)
    return embedding_bag(ops, weight, *options)
