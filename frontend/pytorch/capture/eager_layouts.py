"""Gives results the layouts that eager's CPU kernels give, where fake tensors get others.

Fake tensors differ for some ops always, and for more when a stride is symbolic. An op's record
names its `Layout`. Each of those has a function here, which takes the op's arguments. It gives the
order of the results' axes, or None to leave them as they are.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import (
    OpOverload,
    OpOverloadPacket,
    outside_of_the_trace,
    pytree,
    statically_known_true,
)
from torchloom.frontend.pytorch.aliases import storages_in
from torchloom.frontend.pytorch.foreign_ops import OPS
from torchloom.frontend.pytorch.layouts import (
    channels_last,
    copy_in_order,
    hint,
    hinted,
    memory_order,
    suggested_order,
)
from torchloom.shape_lib.indices import Order, strides_of
from torchloom.shape_lib.ops import Layout

_FORMATS: dict[Order, torch.memory_format] = {
    channels_last(4): torch.channels_last,
    channels_last(5): torch.channels_last_3d,
}


def _contiguous(input: torch.Tensor, *_: Any, **__: Any) -> Order:
    return tuple(range(input.dim()))


def _as_input(input: torch.Tensor, *_: Any, **__: Any) -> Order:
    return suggested_order(*hinted(input))


def _filtered(input: torch.Tensor, *_: Any, **__: Any) -> Order:
    """Some releases keep the pixels of a decoded image interleaved, whatever its batch's stride."""
    (batch, channels, *_size), strides = hinted(input)
    if input.dtype != torch.uint8 or batch != 1 or strides[1::2] != [1, channels]:
        return _as_input(input)
    if (order := _as_input(input)) in _FORMATS:
        return order
    with outside_of_the_trace():
        image = torch.zeros(2, 2, channels, dtype=torch.uint8, device="cpu").permute(2, 0, 1)[None]
        return _as_input(F.interpolate(image, (3, 3), mode="bilinear"))


def _as_one_row(input: torch.Tensor, *_: Any, **__: Any) -> Order:
    """Eager runs these as 2-D pools."""
    sizes, strides = hinted(input)
    strides.insert(-1, sizes[-1] * strides[-1])
    sizes.insert(-1, 1)
    is_last = suggested_order(sizes, strides) == channels_last(4)
    return channels_last(3) if is_last else _contiguous(input)


def _as_volumes(input: torch.Tensor, *_: Any, **__: Any) -> Order:
    """Without a batch the channels are axis 0, and they stay last only if the input is dense."""
    if input.dim() != 4:
        return _as_input(input)
    moving = [axis for axis in memory_order(input, only_dense=True) if hint(input.shape[axis]) > 1]
    is_last = len(moving) > 1 and moving == [*sorted(moving)[1:], 0]
    return (1, 2, 3, 0) if is_last else _contiguous(input)


def _padded(input: torch.Tensor, pad: Any, mode: str = "constant", value: Any = 0) -> Order | None:
    only_crops = mode == "constant" and all(hint(width) <= 0 for width in pad)
    return None if only_crops or mode == "circular" else _as_input(input)


def _filled(input: torch.Tensor, pad: Any, value: Any = 0) -> Order | None:
    return _padded(input, pad)


def _rolled(input: torch.Tensor, shifts: Any, dims: Any = ()) -> Order | None:
    """Eager concatenates two pieces for each axis, and an empty one makes the whole contiguous."""
    moves = list(zip(pytree.tree_leaves(shifts), pytree.tree_leaves(dims)))
    if not moves or not hint(input.numel()):
        return None
    has_pieces = all(hint(shift) % hint(input.shape[axis]) for shift, axis in moves)
    return _as_input(input) if has_pieces else _contiguous(input)


def _joined(tensors: Any, *_: Any, **__: Any) -> Order | None:
    """Fake tensors lose channels_last only when sizes are dynamic."""
    is_dynamic = any(isinstance(size, torch.SymInt) for x in tensors for size in x.shape)
    first, *others = set(map(_as_input, tensors))
    return first if is_dynamic and not others and first in _FORMATS else None


_ORDERS: dict[Layout | None, Callable[..., Order | None]] = {
    Layout.LIKE_INPUT: _as_input,
    Layout.LIKE_IMAGE: _filtered,
    Layout.LIKE_ONE_ROW: _as_one_row,
    Layout.LIKE_VOLUME: _as_volumes,
    Layout.CAT: _joined,
    Layout.CONSTANT_PAD: _filled,
    Layout.IM2COL: lambda input, *_, **__: tuple(range(input.dim() - 1)),
    Layout.PAD: _padded,
    Layout.ROLL: _rolled,
}
# A call of a torch function does not name an overload.
_LAYOUTS = {name.partition(".")[0]: op.layout for name, op in OPS.items() if op.layout}


def eager_order(name: str, *args: Any, **kwargs: Any) -> Order | None:
    order_for = _ORDERS.get(_LAYOUTS.get(name))
    return order_for(*args, **kwargs) if order_for else None


def _stored(order: Order, x: torch.Tensor) -> torch.Tensor:
    sizes, strides = hinted(x)
    if 0 in sizes or tuple(strides) == strides_of(sizes, order):
        return x
    if order in _FORMATS or order == _contiguous(x):
        return x.clone(memory_format=_FORMATS.get(order, torch.contiguous_format))
    return copy_in_order(x, order)


def _viewed(view: torch.Tensor) -> torch.Tensor:
    """Any view restrides axes of size 1 as `unsqueeze` does, which decides on channels_last."""
    for axis in reversed(range(view.dim() - 1)) if channels_last(view.dim()) in _FORMATS else ():
        sizes, strides = hinted(view)
        is_other = strides[axis] != sizes[axis + 1] * strides[axis + 1]
        if is_other and statically_known_true(view.shape[axis] == 1):
            view = view.squeeze(axis).unsqueeze(axis)
    return view


def _loses_channels_last(func: Any, result: Any, args: Any, kwargs: Any) -> bool:
    """A decoded image with a batch of one in front has the order, but does not count as such.

    Some elementwise ops keep that stride of the batch, and fake ones never do. Eager is asked.
    """
    if not isinstance(result, torch.Tensor) or _as_input(result) not in _FORMATS:
        return False
    sizes, tensors = hinted(result)[0], pytree.tree_leaves((args, kwargs))
    peers = [x for x in tensors if isinstance(x, torch.Tensor) and hinted(x)[0] == sizes]
    if sizes[0] != 1 or all(_as_input(x) in _FORMATS for x in peers) or not result.is_cpu:
        return False
    if storages_in(result) & storages_in(peers):
        return False
    plans = pytree.tree_map_only(
        torch.Tensor, lambda x: partial(_ones, *hinted(x), x.dtype), (args, kwargs)
    )
    plans = pytree.tree_map_only(torch.SymInt, hint, plans)
    plans = pytree.tree_map_only(torch.SymFloat, lambda _: 1.0, plans)
    with suppress(RuntimeError, IndexError), outside_of_the_trace(), torch.random.fork_rng([]):
        args, kwargs = pytree.tree_map_only(partial, lambda make: make(), plans)
        return _as_input(func(*args, **kwargs)) not in _FORMATS
    return False


def _ones(sizes: list[int], strides: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype).fill_(1)


def _aten_name(func: Any) -> str:
    if isinstance(func, OpOverload | OpOverloadPacket) and not str(func).startswith("aten."):
        return ""
    return "im2col" if func is F.unfold else getattr(func, "__name__", "").partition(".")[0]


def in_eager_layout(func: Any, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    named = dict(kwargs)
    x = args[0] if args else named.pop("input", named.pop("self", None))
    first = x[0] if isinstance(x, list | tuple) and x else x
    if not isinstance(first, torch.Tensor):
        return result
    if _LAYOUTS.get(name := _aten_name(func)) is Layout.VIEW:
        return _viewed(result)
    order = eager_order(name, x, *args[1:], **named)
    if order is None and _loses_channels_last(func, result, args, kwargs):
        return _viewed(result)
    if order is None or not first.is_cpu:
        return result
    return pytree.tree_map(partial(_stored, order), result)


class EagerLayouts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return in_eager_layout(func, func(*args, **kwargs or {}), args, kwargs or {})
