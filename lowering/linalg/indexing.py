"""Gathers and scatters. A position that comes from data is checked, and clamped before any use."""

from collections.abc import Callable, Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Number, Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.elementwise import floor_divide, pointwise, select
from torchloom.lowering.linalg.reductions import MAX, MIN, PRODUCT, SUM
from torchloom.lowering.linalg.views import shaped, with_axis
from torchloom.shape_lib.dtypes import INT32, INT64
from torchloom.shape_lib.indices import Shape, ravel, replaced, unravel
from torchloom.shape_lib.meta import Ranked, axis_of
from torchloom.shape_lib.rules.indexing import masked_axes, selection
from torchloom.shape_lib.symbolic import Dim, maximum, product, surely

Indices = Sequence[Tensor | None]
Place = Callable[[Shape], Shape]
"""From an index among the selected elements to that element's index in the whole tensor."""

_SHORTEST_ROW = 8  # A shorter one fills no vector, and is scattered element by element.


def _check_in_range(b: TensorBuilder, value: Value, size: Dim) -> None:
    b.check((value >= 0) & (value < size), f"an index is out of range for a size of {size}")


def checked_position(b: TensorBuilder, value: Value, size: Dim, wraps: bool = False) -> Dim:
    value = value.to(INT64)
    value = select(value < 0, value + size, value) if wraps else value
    _check_in_range(b, value, size)
    return b.index(value.minimum(size - 1).maximum(0), 0, size - 1)


def _along(x: Tensor, axis: int, index: Tensor) -> Place:
    return lambda i: replaced(i, axis, checked_position(x.builder, index[i], x.shape[axis]))


def _selected(x: Tensor, indices: Indices) -> Place:
    block = selection(x, indices).block

    def place(i: Shape) -> Shape:
        others = iter((*i[: block.start], *i[block.stop :]))
        return tuple(
            checked_position(x.builder, index.broadcast_at(i[block]), size, wraps=True)
            if index
            else next(others)
            for size, index in zip(x.shape, [*indices, *[None] * x.rank])
        )

    return place


@lowers("index_select")
def index_select(b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim, index: Tensor) -> Tensor:
    (x, index), axis = with_axis(x, index), axis_of(dim, x.rank)

    def element(*at: Dim) -> Value:
        i = at or (0,)
        return x[replaced(i, axis, checked_position(x.builder, index[i[axis]], x.shape[axis]))]

    return b.tabulate(result, element)


@lowers("gather")
def gather(
    b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim, index: Tensor, sparse_grad: bool
) -> Tensor:
    x, index = with_axis(x, index)
    place = _along(x, axis_of(dim, x.rank), index)
    return b.tabulate(result, lambda *i: x[place(i or (0,))])


@lowers("index.Tensor")
def index(b: TensorBuilder, result: Ranked, x: Tensor, indices: Indices) -> Tensor:
    place = _selected(x, indices)
    return b.tabulate(result, lambda *i: x[place(i)])


class _Scatter:
    """Updates of `shape`, each with a place in `x`. The first `batch` axes are those of `x`."""

    def __init__(self, x: Tensor, shape: Shape, place: Place, batch: int) -> None:
        self.b, self.shape, self.batch = x.builder, shape, batch
        self.positions = self.b.tabulate(
            Ranked(shape, INT64), lambda *i: ravel(place(i)[batch:], x.shape[batch:])
        )

    def _rows(self, x: Tensor) -> Tensor:
        return shaped(x, (product(x.shape[: self.batch]), product(x.shape[self.batch :])))

    def apply(self, combiner: str, x: Tensor, update: Callable[[Shape], Number]) -> Tensor:
        """The result is in the type that arithmetic runs in, unless elements are only replaced."""
        x = x if combiner == "replace" else x.to(x.dtype.widened)
        updates = self.b.tabulate(Ranked(self.shape, x.dtype), lambda *index: update(index))
        operands = map(self._rows, (x, updates, self.positions))
        return shaped(self.b.scatter(combiner, *operands), x.shape)


def _with_one_update_each(
    x: Tensor, dim: Dim, index: Tensor, updated: Callable[[Value, Shape], Value]
) -> Tensor | None:
    """A scatter as an elementwise op, which fuses, if each row along `dim` has just one update.

    So it is for a one-hot code, and for the gradient of `max` or of picking a class's score.
    """
    axis = axis_of(dim, x.rank)
    if index.shape != replaced(x.shape, axis, 1) or not surely(x.shape[axis] > 0):
        return None

    def element(*i: Dim) -> Value:
        row = replaced(i, axis, 0)
        _check_in_range(x.builder, place := index[row].to(INT64), x.shape[axis])
        return select(place.eq(i[axis]), updated(x[i], row), x[i])

    return x.builder.tabulate(x, element)


def scatter_along(x: Tensor, dim: Dim, index: Tensor) -> _Scatter:
    axis = axis_of(dim, x.rank)
    batch = next(n for n in range(axis + 1) if n == axis or index.shape[n] != x.shape[n])
    return _Scatter(x, index.shape, _along(x, axis, index), batch)


@lowers("scatter.src")
def scatter(
    b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim, index: Tensor, source: Tensor
) -> Tensor:
    x, index, source = with_axis(x, index, source)
    updated = _with_one_update_each(x, dim, index, lambda _, row: source[row])
    updated = updated or scatter_along(x, dim, index).apply("replace", x, source.__getitem__)
    return shaped(updated, result.shape)


_COMBINERS = {
    "sum": ("sum", SUM),
    "mean": ("sum", SUM),
    "prod": ("product", PRODUCT),
    "amax": ("max", MAX),
    "amin": ("min", MIN),
}


@lowers("scatter_reduce.two")
def scatter_reduce(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    dim: Dim,
    index: Tensor,
    source: Tensor,
    how: str,
    include_self: bool,
) -> Tensor:
    x, index, source = with_axis(x, index, source)
    adds = how == "sum" and include_self and x.dtype.is_float
    if adds and (sums := _with_one_update_each(x, dim, index, lambda old, i: old + source[i])):
        return shaped(sums, result.shape)
    updates, (name, combiner) = scatter_along(x, dim, index), _COMBINERS[how]
    if not include_self:
        x = updates.apply("replace", x, lambda _: combiner.identity(result.dtype))
    x = updates.apply(name, x, source.__getitem__)
    if how == "mean":
        counts = updates.apply("sum", b.full(Ranked(x.shape, INT32), include_self), lambda _: 1)
        divide = Value.__truediv__ if x.dtype.is_float else floor_divide
        x = pointwise(divide, b, x, x, counts.map(lambda count: count.maximum(1)))
    return shaped(x.to(result.dtype), result.shape)


def _with_rows_replaced(x: Tensor, indices: Indices, values: Tensor) -> Tensor:
    """Scatters only the number of each update. Each row then copies the last that reached it."""
    b, (axes, shape, block), place = x.builder, selection(x, indices), _selected(x, indices)
    slots, updates = [x.shape[axis] for axis in axes], shape[block]

    def slot(i: Shape) -> Shape:
        whole = place((*[0] * block.start, *i, *[0] * (len(shape) - block.stop)))
        return tuple(whole[axis] for axis in axes)

    none = b.full(Ranked(tuple(slots), INT64), -1)
    last = _Scatter(none, updates, slot, 0).apply("replace", none, lambda i: ravel(i, updates))

    def element(*i: Dim) -> Value:
        number, others = last[*(i[n] for n in axes)], [i[n] for n in range(x.rank) if n not in axes]

        def updated() -> Value:
            at = unravel(b.index(number, 0, product(updates) - 1), [maximum(n, 1) for n in updates])
            return values.broadcast_at((*others[: block.start], *at, *others[block.start :]))

        return b.when(number >= 0, updated, lambda: x[i])

    return b.tabulate(x, element)


@lowers("index_put")
def index_put(
    b: TensorBuilder, result: Ranked, x: Tensor, indices: Indices, values: Tensor, accumulate: bool
) -> Tensor:
    if axes := masked_axes(indices, values):
        mask = next(filter(None, indices))

        def element(*i: Dim) -> Value:
            value = values[(0,) * values.rank]
            return select(mask[i[axes]], x[i] + value if accumulate else value, x[i])

        return b.tabulate(result, element)
    indexed, shape, block = selection(x, indices)
    row = product(x.shape[indexed[-1] + 1 :])
    if not (accumulate or 0 in shape or surely(row < _SHORTEST_ROW)):
        return _with_rows_replaced(x, indices, values)
    updates = _Scatter(x, shape, _selected(x, indices), block.start)
    return updates.apply("sum" if accumulate else "replace", x, values.broadcast_at).to(x.dtype)
