"""Large constant tensors are put off too, since a sampling grid or a mask begins as one."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchloom.deferred import nodes
from torchloom.deferred.layouts import CPU, LARGE, Eager, Layout, Sizes, ask_eager, device_of
from torchloom.deferred.placeholders import alias_of
from torchloom.deferred.record import COMPUTED_DTYPES, Record
from torchloom.deferred.rules.registry import element, functions, listed, methods, records

Callee = Callable[..., Any]

_FILLINGS = {"zeros": 0, "ones": 1, "empty": 0}
_MOST_ELEMENTS = 2**24  # A larger one is a buffer, whose pages eager may never touch.


def _is_image_sized(args: Sequence[Any]) -> bool:
    sizes = args[0] if args and isinstance(args[0], tuple | list) else args
    is_plain = all(type(n) is int and n > 0 for n in sizes)
    return is_plain and LARGE <= math.prod(sizes) <= _MOST_ELEMENTS


def _starts(is_large: bool, args: Sequence[Any], kwargs: Any) -> bool:
    return _is_image_sized(args)


def _full(r: Record, layout: Layout, value: Any) -> torch.Tensor:
    shape, dtype = layout.shape, layout.dtype
    if dtype not in COMPUTED_DTYPES:
        raise Eager(f"it gives {dtype}")
    if layout.gpu != CPU:
        r.claim(layout.gpu)
    return r.new(nodes.full(shape, dtype, layout.gpu, element(value, dtype)), layout)


def _tiny(shape: Sizes) -> Sizes:
    return tuple(min(n, 2) for n in shape)


@records(*functions(*_FILLINGS), starts=_starts, takes_callee=True)
def constant(callee: Callee, r: Record, *sizes: Any, **options: Any) -> torch.Tensor:
    if "out" in options or not _is_image_sized(sizes):
        raise Eager("it is not the size of an image")
    outcome = ask_eager(callee, _tiny(shape := listed(sizes)), **options)
    return _full(r, outcome.at(shape), _FILLINGS[callee.__name__])


@records(*functions("full"), starts=lambda is_large, args, kwargs: _is_image_sized(args[:1]))
def full(r: Record, shape: Any, fill_value: Any, **options: Any) -> torch.Tensor:
    if "out" in options or not isinstance(shape, tuple | list) or not _is_image_sized([shape]):
        raise Eager("it is not the size of an image")
    outcome = ask_eager(torch.full, _tiny(shape := tuple(shape)), type(fill_value)(1), **options)
    return _full(r, outcome.at(shape), fill_value)


@records(*functions(*(f"{name}_like" for name in _FILLINGS)), takes_callee=True)
def constant_like(callee: Callee, r: Record, x: torch.Tensor, /, **options: Any) -> torch.Tensor:
    layout = r.layout(x)
    outcome = ask_eager(callee, layout.twin, **options)
    filling = _FILLINGS[callee.__name__.removesuffix("_like")]
    return _full(r, outcome.at(layout.shape, layout), filling)


def _check_no_placeholder(values: Iterable[Any]) -> None:
    for x in values:
        if isinstance(x, tuple | list):
            _check_no_placeholder(x)
        elif alias_of(x):
            raise Eager("it needs the elements")


@records(*functions("full_like", "rand_like", "randn_like", "randint_like"), takes_callee=True)
def like(callee: Callee, r: Record, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """It runs now, as its draws must. But it reads no element, so `x` stays put off."""
    layout = r.alias(x).view.layout
    _check_no_placeholder((*args, *kwargs.values()))
    return callee(layout.empty(), *args, **kwargs)


@records(*methods(*(f"new_{name}" for name in (*_FILLINGS, "full", "tensor"))), takes_callee=True)
def new(callee: Callee, r: Record, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    _check_no_placeholder((*args, *kwargs.values()))
    layout = r.alias(x).view.layout
    return callee(torch.empty(0, dtype=layout.dtype, device=device_of(layout.gpu)), *args, **kwargs)
