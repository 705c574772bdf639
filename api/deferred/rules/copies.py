"""Functions that convert, rearrange or join tensors into new memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torchloom.deferred.layouts import SMALL_AXIS, Eager, Twin, ask_eager, broadcast
from torchloom.deferred.nodes import MIXED_DEVICES, Node, Size, call, converted
from torchloom.deferred.placeholders import alias_of
from torchloom.deferred.record import COMPUTED_DTYPES, Record
from torchloom.deferred.rules.registry import (
    axes_of,
    axis_of,
    either,
    element,
    functions,
    if_large,
    integers,
    listed,
    methods,
    number,
    records,
)
from torchloom.deferred.steps import expanded, reshaped

Callee = Callable[..., Any]

_CONVERSIONS = ("to", "type", "type_as", "cpu", "cuda", "contiguous", "float", "double", "half")
_WIDEST_FIXED_PAD = 16


def twins(
    r: Record, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    def twin(x: Any) -> Any:
        return r.layout(x).twin if isinstance(x, torch.Tensor) else x

    return list(map(twin, args)), {name: twin(x) for name, x in kwargs.items()}


@records(
    *methods(*_CONVERSIONS, "bfloat16", "byte", "short", "int", "long", "bool"),
    *either("clone"),
    *functions("as_tensor"),
    starts=if_large,
    takes_callee=True,
)
def convert(callee: Callee, r: Record, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        raise Eager("it reads a list")
    layout, (others, named) = r.layout(x), twins(r, args, kwargs)
    outcome = ask_eager(callee, layout.twin, *others, **named)
    if outcome.is_input:
        return x
    if outcome.gpu != layout.gpu:
        raise Eager(MIXED_DEVICES)
    if outcome.dtype not in (*COMPUTED_DTYPES, torch.float16, torch.bfloat16):
        raise Eager(f"it gives {outcome.dtype}")
    return r.new(converted(r.read(x), outcome.dtype), outcome.at(layout.shape, layout))


@records(*methods("requires_grad_"), is_free=True)
def requires_grad_(r: Record, x: torch.Tensor, /, requires_grad: bool = True) -> torch.Tensor:
    if requires_grad is not False:
        raise Eager("a tensor needs a gradient")
    return x


@records(*methods("copy_"))
def copy_(r: Record, x: torch.Tensor, /, other: Any, non_blocking: bool = False) -> Any:
    if not isinstance(other, torch.Tensor):
        return fill_(r, x, other)
    layout = r.alias(x).view.layout
    if broadcast(layout.shape, r.layout(other).shape) != layout.shape:
        raise Eager("the shapes do not broadcast")
    if r.layout(other).gpu != layout.gpu:
        raise Eager(MIXED_DEVICES)
    r.check_write(x, other)
    source = converted(r.read(other), layout.dtype)
    if source.shape != layout.shape:  # As an op on `x`, it keeps the very sizes of `x`.
        source = call(layout.shape, layout.dtype, "copy", r.read(x), source, False)
    return r.write(x, source)


@records(*methods("fill_"))
def fill_(r: Record, x: torch.Tensor, /, value: Any) -> torch.Tensor:
    layout = r.alias(x).view.layout
    r.check_write(x)
    filling = element(value, layout.dtype)
    return r.write(x, call(layout.shape, layout.dtype, "fill.Scalar", r.read(x), filling))


records(*methods("zero_"))(lambda r, x: fill_(r, x, 0))


@records(*functions("flip"), starts=if_large)
def flip(r: Record, x: torch.Tensor, /, dims: Any) -> torch.Tensor:
    layout = r.layout(x)
    axes = axes_of(integers(dims), len(layout.shape))
    outcome = ask_eager(torch.flip, layout.twin, axes)
    node = call(layout.shape, layout.dtype, "flip", r.read(x), tuple(sorted(axes)))
    return r.new(node, outcome.at(layout.shape, layout))


@records(*methods("flip"), starts=if_large)
def flip_method(r: Record, x: torch.Tensor, /, *axes: Any, dims: Any = None) -> torch.Tensor:
    return flip(r, x, listed(axes if dims is None else [*axes, dims]))


@records(*either("roll"))
def roll(r: Record, x: torch.Tensor, /, shifts: Any, dims: Any) -> torch.Tensor:
    layout = r.layout(x)
    (shift,), (axis,) = listed([shifts]), axes_of(listed([dims]), len(layout.shape))
    if not (shift := number(shift) % layout.shape[axis]):
        raise Eager("it moves nothing")  # Eager then picks another memory format.
    outcome = ask_eager(torch.roll, layout.twin, 1, axis)
    moved = shift if layout.shape[axis] <= SMALL_AXIS else Size(shift)
    node = call(layout.shape, layout.dtype, "roll", r.read(x), (moved,), (axis,))
    return r.new(node, outcome.at(layout.shape))


@records(*methods("repeat"), starts=if_large)
def repeat(r: Record, x: torch.Tensor, /, *repeats: Any) -> torch.Tensor:
    layout, counts = r.layout(x), listed(repeats)
    outcome = ask_eager(torch.Tensor.repeat, layout.twin, tuple(min(n, 2) for n in counts))
    own = (1,) * (len(counts) - len(layout.shape)) + layout.shape
    if 0 in counts or any(size > 1 < count for size, count in zip(own, counts)):
        raise Eager("it tiles the tensor")
    shape = broadcast(own, counts)
    return r.new(expanded(r.read(x), shape), outcome.at(shape))


@records(*functions("cat", "concat", "concatenate", "stack"), takes_callee=True)
def join(callee: Callee, r: Record, tensors: Any, dim: int = 0) -> torch.Tensor:
    if not isinstance(tensors, tuple | list):
        raise Eager("its argument is not a list")
    layouts, stacks = list(map(r.layout, tensors)), callee is torch.stack
    axis = axis_of(dim, len(layouts[0].shape) + stacks)
    shapes = [(*x.shape[:axis], 1, *x.shape[axis:]) if stacks else x.shape for x in layouts]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise Eager("the shapes do not fit")
    kinds: tuple[Twin, ...] = tuple(dict.fromkeys(layout.twin for layout in layouts))
    outcome = ask_eager(callee, kinds * min(len(layouts), 2), axis)
    shape = (*shapes[0][:axis], sum(own[axis] for own in shapes), *shapes[0][axis + 1 :])
    pieces = [
        reshaped(converted(_held(r, x), outcome.dtype), own) for x, own in zip(tensors, shapes)
    ]
    node = call(shape, outcome.dtype, "cat", tuple(pieces), axis) if pieces[1:] else pieces[0]
    return r.new(node, outcome.at(shape))


def _held(r: Record, x: torch.Tensor) -> Node:
    """As `Record.read`, but of any dtype, for an op that only moves elements."""
    return alias.node() if (alias := alias_of(x)) else r.read(x)


@records(F.pad, starts=if_large)
def pad(
    r: Record, x: torch.Tensor, /, pad: Any, mode: str = "constant", value: Any = None
) -> torch.Tensor:
    layout, widths = r.layout(x), integers(pad)
    sides = [*zip(widths[::2], widths[1::2], strict=True)]
    if min(widths) < 0 or mode not in ("constant", "reflect", "replicate"):
        raise Eager("it crops, or wraps around")
    if mode == "reflect" and any(max(pair) >= n for pair, n in zip(sides, layout.shape[::-1])):
        raise Eager("it reflects more than there is")
    filling = element(0 if value is None else value, layout.dtype)
    tiny = tuple(min(width, 1) for width in widths)
    outcome = ask_eager(F.pad, layout.twin, tiny, mode, value and 1.0)
    extra = [*[0] * (len(layout.shape) - len(sides)), *map(sum, reversed(sides))]
    shape = tuple(map(sum, zip(layout.shape, extra)))
    if not any(widths):
        return r.new(r.read(x), outcome.at(shape, layout))
    if mode == "constant":
        # Which sides of an image are padded often varies too.
        is_fixed = [size <= SMALL_AXIS for size in reversed(layout.shape) for _ in range(2)]
        amounts = tuple(n if fixed else Size(n) for n, fixed in zip(widths, is_fixed))
        node = call(shape, layout.dtype, "constant_pad_nd", r.read(x), amounts, filling)
    else:
        amounts = widths if max(widths) <= _WIDEST_FIXED_PAD else tuple(map(Size, widths))
        node = call(shape, layout.dtype, "pad", r.read(x), amounts, mode, None)
    return r.new(node, outcome.at(shape))
