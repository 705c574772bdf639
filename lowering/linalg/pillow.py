"""Pillow's resize of bytes. Each pass rounds to bytes, so which ones run, and when, matters."""

from collections.abc import Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg import pillow_tables as tables
from torchloom.shape_lib.dtypes import INT32, UINT8
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.pillow import BoxedAxis, boxed_axes
from torchloom.shape_lib.symbolic import (
    Dim,
    Float,
    Truth,
    all_of,
    any_of,
    equal,
    less,
    negate,
    real,
)


@lowers("torchloom.pillow_resize")
def pillow_resize(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    size: Sequence[Dim],
    filter_: str,
    box: Sequence[Float],
) -> Tensor:
    axes = boxed_axes(x.shape, size, box)
    if filter_ == "nearest":
        return _nearest(b, result, x, axes)
    # Some filters blur even at a step of 1, so it matters when Pillow only copies.
    is_crop, taps = all_of(*map(_is_cropped, axes)), []
    for axis in axes:
        is_skipped = all_of(_is_cropped(axis), equal(axis.before, axis.after))
        if is_skipped is not True:
            copies = any_of(is_crop, is_skipped)
            taps.append(tables.filtered(b, tables.FILTERS[filter_], axis, copies))
    if not taps:
        return x
    lost_rows, lost_columns = (axis.before - axis.after for axis in axes)
    height_first = all_of(lost_rows > 0, lost_rows > 2 * lost_columns)
    [mixed] = b.separable("sum", [x], taps, INT32, forwards=height_first)
    return mixed.to(UINT8)


def _same(a: Dim | Float, b: Dim | Float) -> Truth:
    return negate(any_of(less(a, b), less(b, a)))


def _is_cropped(axis: BoxedAxis) -> Truth:
    """Whether the box has one whole pixel for each output."""
    return all_of(_same(axis.start, real("floor", axis.start)), _same(axis.length, axis.after))


def _nearest(b: TensorBuilder, result: Ranked, x: Tensor, axes: Sequence[BoxedAxis]) -> Tensor:
    sources = [tables.nearest(b, axis) for axis in axes]

    def is_inside(*point: Dim) -> Value:
        row, column = (table[at] < axis.before for table, at, axis in zip(sources, point, axes))
        return row & column

    def pixel(batch: Dim, channel: Dim, *point: Dim) -> Value:
        """An empty box on the far edge lies outside, where Pillow writes zeros."""
        found = ((table[at], axis.before - 1) for table, at, axis in zip(sources, point, axes))
        value = x[batch, channel, *(b.index(at.minimum(last), 0, last) for at, last in found)]
        # Coordinates never decrease, so the last pixel tells whether any needs the test.
        are_all_inside = is_inside(*(axis.after - 1 for axis in axes))
        return b.when(are_all_inside, lambda: value, lambda: b.select(is_inside(*point), value, 0))

    return b.tabulate(result, pixel)
