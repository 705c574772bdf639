"""Views of a placeholder. A view of an ordinary tensor is an ordinary tensor."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

from torchloom.deferred.layouts import Eager, Sizes, broadcast, dense, viewed_strides
from torchloom.deferred.placeholders import alias_of
from torchloom.deferred.record import Record
from torchloom.deferred.rules.registry import (
    axes_of,
    axis_of,
    either,
    functions,
    getters,
    integer,
    integers,
    listed,
    methods,
    records,
)
from torchloom.deferred.steps import replaced, reshaped
from torchloom.deferred.views import View

Viewer = Callable[..., Any]  # from a `View` and the other arguments to a `View`, or to several
_MOST_PIECES = 1024


def _record_view(viewer: Viewer, r: Record, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    alias = r.alias(x)
    if isinstance(found := viewer(alias.view, *args, **kwargs), View):
        return r.view(alias, found)
    return tuple([r.view(alias, view) for view in found])


def _record_move(viewer: Viewer, r: Record, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    alias = r.alias(x)
    alias.move(x, viewer(alias.view, *args, **kwargs))
    return x


def views(*callees: Any, in_place: str = "") -> Callable[[Viewer], Viewer]:
    def register(viewer: Viewer) -> Viewer:
        records(*callees, is_free=True)(partial(_record_view, viewer))
        records(*methods(in_place), is_free=True)(partial(_record_move, viewer))
        return viewer

    return register


def _rank(view: View) -> int:
    return len(view.shape)


@records(*either("detach"), *getters("data"), is_free=True)
def detach(r: Record, x: torch.Tensor, /) -> torch.Tensor:
    alias = r.alias(result := r.view(r.alias(x), r.alias(x).view))
    alias.detached = alias.placeholder
    return result


@views(*functions("permute"))
def permute(view: View, dims: Any) -> View:
    if len(axes := axes_of(integers(dims), _rank(view))) != _rank(view):
        raise Eager("a dimension is missing")
    return view.permute(axes)


views(*methods("permute"))(lambda view, *dims: permute(view, listed(dims)))


@views(*either("transpose"), in_place="transpose_")
def transpose(view: View, dim0: int, dim1: int) -> View:
    axes = [*range(rank := _rank(view))]
    first, second = axis_of(dim0, rank), axis_of(dim1, rank)
    axes[first], axes[second] = second, first
    return view.permute(tuple(axes))


@views(*either("movedim", "moveaxis"))
def movedim(view: View, source: int, destination: int) -> View:
    moved = axis_of(source, _rank(view))
    axes = [axis for axis in range(_rank(view)) if axis != moved]
    axes.insert(axis_of(destination, _rank(view)), moved)
    return view.permute(tuple(axes))


@views(*either("unsqueeze"), in_place="unsqueeze_")
def unsqueeze(view: View, dim: int) -> View:
    return view.unsqueeze(axis_of(dim, _rank(view) + 1))


@views(*either("squeeze"), in_place="squeeze_")
def squeeze(view: View, dim: Any = ...) -> View:
    shape, strides = view.shape, view.strides
    named = range(len(shape)) if dim is ... else axes_of(listed([dim]), len(shape))
    kept = [axis for axis, size in enumerate(shape) if size != 1 or axis not in named]
    return view.reshape(tuple([shape[n] for n in kept]), tuple([strides[n] for n in kept]))


def _completed(shape: Sizes, count: int) -> Sizes:
    """With the size that a -1 stands for."""
    if -1 in shape:
        axis = shape.index(-1)
        shape = (*shape[:axis], count // (-math.prod(shape) or 1), *shape[axis + 1 :])
    if math.prod(shape) != count or min(shape, default=1) < 1:
        raise Eager("the shape does not fit")
    return shape


@views(*methods("view"))
def view_(view: View, *shape: Any) -> View:
    return view.reshape(_completed(listed(shape), view.layout.numel))


@views(*either("unflatten"))
def unflatten(view: View, dim: int, sizes: Any) -> View:
    shape, axis = view.shape, axis_of(dim, _rank(view))
    parts = _completed(listed(integers(sizes)), shape[axis])
    return view.reshape((*shape[:axis], *parts, *shape[axis + 1 :]))


@records(*functions("reshape"), is_free=True)
def reshape(r: Record, x: torch.Tensor, /, shape: Any) -> torch.Tensor:
    alias = r.alias(x)
    layout = alias.view.layout
    shape = _completed(integers(shape), layout.numel)
    if viewed_strides(layout, shape) is None:
        return r.new(reshaped(alias.node(), shape), dense(shape, layout.dtype, None, layout.gpu))
    return r.view(alias, alias.view.reshape(shape))


records(*methods("reshape"), is_free=True)(lambda r, x, *shape: reshape(r, x, listed(shape)))


@records(*either("flatten"), is_free=True)
def flatten(r: Record, x: torch.Tensor, /, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
    shape = r.alias(x).view.shape
    if (first := axis_of(start_dim, len(shape))) > (last := axis_of(end_dim, len(shape))):
        raise Eager("the dimensions are in the wrong order")
    return x if first == last else reshape(r, x, (*shape[:first], -1, *shape[last + 1 :]))


@views(*methods("expand"))
def expand(view: View, *sizes: Any) -> View:
    shape, own = listed(sizes), view.shape
    kept = (*[0] * (len(shape) - len(own)), *own)
    shape = tuple([old if new == -1 else new for old, new in zip(kept, shape, strict=True)])
    if min(shape, default=1) < 1 or broadcast(own, shape) != shape:
        raise Eager("the shape does not fit")
    return view.expand(shape)


def _like(name: str, r: Record, x: torch.Tensor, /, other: torch.Tensor) -> Any:
    """`view_as` and its kin need only the shape of `other`."""
    shape = r.layout(other).shape
    if alias_of(x) is None:
        return getattr(x, name)(shape)
    return reshape(r, x, shape) if name == "reshape" else _record_view(_VIEWERS[name], r, x, shape)


_VIEWERS = {"view": view_, "expand": expand}
for _name in ("view", "expand", "reshape"):
    records(*methods(f"{_name}_as"), is_free=True)(partial(_like, _name))


@views(*either("as_strided"))
def as_strided(view: View, size: Any, stride: Any) -> View:
    """Only as torchvision uses it, for new strides of axes of size 1."""
    shape, strides, old = integers(size), integers(stride), view.layout
    axes = zip(shape, strides, old.strides, strict=True)
    if shape != old.shape or any(new < 0 or (n > 1 and new != own) for n, new, own in axes):
        raise Eager("it moves elements")
    return view.reshape(shape, strides)


@views(*either("select"))
def select(view: View, dim: int, index: int) -> View:
    axis = axis_of(dim, _rank(view))
    return view.select(axis, axis_of(index, view.shape[axis]))


@views(*either("narrow"))
def narrow(view: View, dim: int, start: int, length: int) -> View:
    size = view.shape[axis := axis_of(dim, _rank(view))]
    if not 0 < integer(length) <= size - (start := axis_of(start, size)):
        raise Eager("the length does not fit")
    return view.slice(axis, start, integer(length))


@views(*methods("unfold"))
def unfold(view: View, dimension: int, size: int, step: int) -> View:
    """Only into patches that lie side by side."""
    axis, size = axis_of(dimension, rank := _rank(view)), integer(size)
    if not 0 < size == integer(step) <= view.shape[axis]:
        raise Eager("its windows overlap, or have gaps")
    count, stride = view.shape[axis] // size, view.strides[axis]
    patches = view.slice(axis, 0, count * size).reshape(
        replaced(view.shape, axis, count, size), replaced(view.strides, axis, size * stride, stride)
    )
    return patches.permute((*range(axis + 1), *range(axis + 2, rank + 1), axis + 1))


@views(*either("unbind"))
def unbind(view: View, dim: int = 0) -> list[View]:
    if (size := view.shape[axis := axis_of(dim, _rank(view))]) > _MOST_PIECES:
        raise Eager("it gives too many pieces")
    return [view.select(axis, index) for index in range(size)]


def _pieces(view: View, axis: int, starts: list[int]) -> list[View]:
    edges = [*starts, view.shape[axis]]
    if len(starts) > _MOST_PIECES or any(a >= b for a, b in pairwise(edges)):
        raise Eager("it gives too many pieces, or an empty one")
    return [view.slice(axis, start, end - start) for start, end in pairwise(edges)]


@views(*either("split"))
def split(view: View, sizes: Any, /, dim: int = 0) -> list[View]:
    size = view.shape[axis := axis_of(dim, _rank(view))]
    if type(sizes) is int:
        starts, end = [*range(0, size, sizes)], size
    else:
        *starts, end = accumulate(integers(sizes), initial=0)
    if end != size or not starts:
        raise Eager("the sizes do not fit")
    return _pieces(view, axis, starts)


@views(*either("chunk"))
def chunk(view: View, chunks: int, dim: int = 0) -> Any:
    if integer(chunks) < 1:
        raise Eager("the sizes do not fit")
    return split(view, -(-view.shape[axis_of(dim, _rank(view))] // integer(chunks)), dim)


@views(*either("tensor_split"))
def tensor_split(view: View, indices: Any, dim: int = 0) -> list[View]:
    size = view.shape[axis := axis_of(dim, _rank(view))]
    return _pieces(view, axis, [0, *(axis_of(index, size) for index in integers(indices))])
