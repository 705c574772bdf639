"""Subscripts, and lookups by tensors of indices.

Eager raises for an index that is out of range, and must do so at once. So a lookup is put off only
if its indices are known to be in range. On a GPU eager fails later too, by an assertion.
"""

from typing import Any

import torch

from torchloom.deferred.layouts import CPU, LARGE, Eager, Sizes, ask_eager, device_of
from torchloom.deferred.nodes import Node, call, literal
from torchloom.deferred.placeholders import alias_of
from torchloom.deferred.record import Record
from torchloom.deferred.rules.copies import copy_
from torchloom.deferred.rules.registry import axis_of, either, element, integer, methods, records
from torchloom.deferred.steps import replaced
from torchloom.deferred.views import View, whole

_MOST_LITERAL_ELEMENTS = 32
_LONGEST_STEP = 2**20  # A product of steps could overflow a stride.
_EVERYTHING = slice(None)


def _is_lookup(x: Any) -> bool:
    return type(x) is list or (isinstance(x, torch.Tensor) and x.ndim > 0)


def _subscripted(view: View, index: Any) -> tuple[View, list[tuple[int, Any]]]:
    """The view that the numbers and slices give, and the lookups that remain, with their axes."""
    items = index if type(index) is tuple else (index,)
    spare = len(view.shape) - sum(x is not None and x is not ... for x in items)
    if spare < 0 or sum(x is ... for x in items) > 1:
        raise Eager("it has too many indices")
    axis, lookups = 0, []
    for item in items:
        if item is ...:
            axis += spare
            continue
        if item is None:
            view = view.unsqueeze(axis)
        elif type(item) is slice:
            start, stop, step = item.indices(view.shape[axis])
            if not 0 < step < _LONGEST_STEP:
                raise Eager("a step is not positive, or is very long")
            view = view.slice(axis, start, len(range(start, stop, step)), step)
        elif _is_lookup(item):
            lookups.append((axis, item))
        else:
            view = view.select(axis, axis_of(integer(item), view.shape[axis]))
            continue
        axis += 1
    return view, lookups


def _indices(r: Record, index: torch.Tensor, limit: int) -> Node:
    if r.layout(index).dtype not in (torch.int32, torch.int64):
        raise Eager("it selects by a mask")
    node = r.read(index)
    if node.gpu != CPU:
        return node
    if node.limit is None and alias_of(index) is None and node.numel < LARGE:
        low, high = map(int, torch.aminmax(index))
        node.limit = high + 1 if low >= 0 else None
    if node.limit is None or node.limit > limit:
        raise Eager("an index may be out of range")
    return node


def _table(r: Record, x: torch.Tensor) -> Node:
    """A few integers that are looked up are usually constants, which simplify the program."""
    layout = r.layout(x)
    is_few = layout.dtype == torch.int64 and layout.numel <= _MOST_LITERAL_ELEMENTS
    if alias_of(x) or not is_few or layout.gpu != CPU:
        return r.read(x)
    node, (low, high) = literal(x), map(int, torch.aminmax(x))
    node.limit = high + 1 if low >= 0 else None
    return node


def _look_up(x: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    subscript: Any = (*[_EVERYTHING] * axis, index.zero_())
    return x[subscript]


@records(*methods("__getitem__"), is_free=True)
def getitem(r: Record, x: torch.Tensor, index: Any, /) -> torch.Tensor:
    alias = alias_of(x)
    view, lookups = _subscripted(alias.view if alias else whole(r.layout(x)), index)
    if not lookups:
        return r.view(r.alias(x), view)
    if len(lookups) > 1 or (alias is None and view.steps):
        raise Eager("it combines several lookups")
    (axis, positions), own = lookups[0], view.layout
    if type(positions) is list:
        if not all(type(n) is int and 0 <= n < own.shape[axis] for n in positions):
            raise Eager("a list has more than integers that are in range")
        positions = torch.tensor(positions, device=device_of(own.gpu))
    indices = _indices(r, positions, own.shape[axis])
    outcome = ask_eager(_look_up, own.twin, axis, r.layout(positions).twin)
    table = r.read(r.view(alias, view)) if alias else _table(r, x)
    shape = (*own.shape[:axis], *indices.shape, *own.shape[axis + 1 :])
    node = call(shape, own.dtype, "index.Tensor", table, (*[None] * axis, indices))
    node.limit = table.limit
    return r.new(node, outcome.at(shape))


@records(*methods("__setitem__"))
def setitem(r: Record, x: torch.Tensor, index: Any, value: Any, /) -> None:
    alias = r.alias(x)
    if not isinstance(value, torch.Tensor | int | float):
        raise Eager("it assigns neither a tensor nor a Python number")
    if isinstance(index, torch.Tensor) and index.dtype == torch.bool:
        layout = alias.view.layout
        if r.layout(index).shape != layout.shape:
            raise Eager("it selects by a mask")
        r.check_write(x, index)
        arguments = r.read(x), r.read(index), element(value, layout.dtype)
        r.write(x, call(layout.shape, layout.dtype, "masked_fill.Scalar", *arguments))
        return
    view, lookups = _subscripted(alias.view, index)
    if lookups:
        raise Eager("it writes to looked-up places")
    if alias.storage.memory is not None:
        raise Eager("the bounds of its slice are among its own elements")
    source = alias_of(value)
    is_there = source and source.storage is alias.storage and source.view.steps == view.steps
    if not is_there:  # It is there already in `x[0] += 1`.
        copy_(r, r.view(alias, view), value)


def _check_within(index: Sizes, shape: Sizes, axis: int) -> None:
    if len(index) != len(shape) or replaced(index, axis) != replaced(shape, axis):
        raise Eager("the index covers only a part")


def _gather(x: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    return x.gather(axis, index.zero_())


@records(*either("gather"))
def gather(r: Record, x: torch.Tensor, /, dim: int, index: torch.Tensor) -> torch.Tensor:
    own, positions = r.layout(x), r.layout(index)
    _check_within(positions.shape, own.shape, axis := axis_of(dim, len(own.shape)))
    indices = _indices(r, index, own.shape[axis])
    outcome = ask_eager(_gather, own.twin, axis, positions.twin)
    node = call(positions.shape, own.dtype, "gather", r.read(x), axis, indices, False)
    return r.new(node, outcome.at(positions.shape))


@records(*methods("scatter_add_"))
def scatter_add_(
    r: Record, x: torch.Tensor, /, dim: int, index: torch.Tensor, src: torch.Tensor
) -> torch.Tensor:
    """As for a histogram."""
    own, positions, added = r.layout(x), r.layout(index), r.layout(src)
    _check_within(positions.shape, own.shape, axis := axis_of(dim, len(own.shape)))
    is_alike = (added.shape, added.dtype) == (positions.shape, own.dtype)
    if not is_alike or own.dtype.is_floating_point or positions.dtype != torch.int64:
        raise Eager("it does not count in integers")
    if x is index or x is src:
        raise Eager("it reads memory that it writes")
    r.check_write(x, index, src)
    arguments = r.read(x), axis, _indices(r, index, own.shape[axis]), r.read(src)
    return r.write(x, call(own.shape, own.dtype, "scatter_add", *arguments))
