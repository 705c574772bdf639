"""The sizes, strides and dtype that eager gives a tensor, found without computing it.

Eager's choice of a result's dtype and strides has many cases. So it is asked, once for each kind of
operands, with tiny twins of them on their device. A twin also shows most of the errors that eager
would raise.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from torchloom.shape_lib.indices import Order

Sizes = tuple[int, ...]

SMALL_AXIS = 4
"""An axis up to this size, such as the channels, is fixed in a program. Others are arguments."""
LARGE = 2**15
"""With fewer elements than this, an op takes eager no longer than recording it takes us."""
CPU = -1
"""In place of a GPU's index, as `Tensor.get_device` has it."""
REMEMBERED = 4096  # entries in each cache, which changing image sizes would fill without end


class Eager(Exception):
    """A call cannot be deferred, and must run now. The message says why."""


@lru_cache
def device_of(gpu: int) -> torch.device:
    return torch.device("cpu") if gpu == CPU else torch.device("cuda", gpu)


class Twin(NamedTuple):
    """A tiny tensor that eager treats as it does the large one."""

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    gpu: int


class Layout:
    def __init__(self, shape: Sizes, strides: Sizes, dtype: torch.dtype, gpu: int) -> None:
        self.shape, self.strides, self.dtype, self.gpu = shape, strides, dtype, gpu
        self.numel = math.prod(shape)
        self.nbytes = self.numel * dtype.itemsize

    @cached_property
    def twin(self) -> Twin:
        """Its strides compare with each other, and with the extents of axes, as these do."""
        shape, tiny = tuple(min(size, SMALL_AXIS + 1) for size in self.shape), {0: 0, 1: 1}
        for stride, size, own in sorted(zip(self.strides, self.shape, shape)):
            if stride not in tiny:
                tiny[stride] = max(small for real, small in tiny.items() if real < stride) + 1
            tiny[stride * size] = tiny[stride] * own
        return Twin(shape, tuple(tiny[stride] for stride in self.strides), self.dtype, self.gpu)

    @cached_property
    def order(self) -> Order:
        """The axes in memory, from the outermost. Axes of size 1 disturb no row-major order."""
        axes = range(len(self.shape))
        moving = sorted((n for n in axes if self.shape[n] > 1), key=lambda n: -self.strides[n])
        if moving == sorted(moving):
            return tuple(axes)
        return (*(axis for axis in axes if axis not in moving), *moving)

    @cached_property
    def is_dense(self) -> bool:
        """Whether it has neither gaps nor overlaps."""
        step = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return True

    def empty(self) -> torch.Tensor:
        device = device_of(self.gpu)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


layout = lru_cache(REMEMBERED)(Layout)


def layout_of(x: torch.Tensor) -> Layout:
    return layout(tuple(x.shape), x.stride(), x.dtype, x.get_device())


@lru_cache(REMEMBERED)
def dense(shape: Sizes, dtype: torch.dtype, order: Order | None = None, gpu: int = CPU) -> Layout:
    strides, step = [1] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return layout(shape, tuple(strides), dtype, gpu)


@lru_cache(REMEMBERED)
def viewed_strides(old: Layout, shape: Sizes) -> Sizes | None:
    """The strides of `x.view(shape)`, or None if eager would have to copy."""
    if not old.shape:
        return (1,) * len(shape)
    strides, axis = [0] * len(shape), len(shape) - 1
    step, have, taken = old.strides[-1], 1, 1
    for n in reversed(range(len(old.shape))):
        have *= old.shape[n]
        if n and (old.shape[n - 1] == 1 or old.strides[n - 1] == have * step):
            continue  # The next axis carries on in steps of the same size.
        while axis >= 0 and (taken < have or shape[axis] == 1):
            strides[axis] = taken * step
            taken *= shape[axis]
            axis -= 1
        if taken != have:
            return None
        step, have, taken = old.strides[n - 1], 1, 1
    return tuple(strides) if axis < 0 else None


@lru_cache(REMEMBERED)
def broadcast(*shapes: Sizes) -> Sizes:
    axes = [set(sizes) - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise Eager("the shapes do not broadcast")
    return tuple(max(sizes, default=1) for sizes in reversed(axes))


class Outcome(NamedTuple):
    """What eager gave for twins."""

    dtype: torch.dtype
    order: Order  # with axes of size 1 where their strides put them
    is_input: bool
    is_like_input: bool  # whether it has the first operand's sizes and strides
    gpu: int

    def at(self, shape: Sizes, first: Layout | None = None) -> Layout:
        """The layout for the real operands, of which `first` is the first."""
        if first and self.is_like_input and first.shape == shape:
            return layout(shape, first.strides, self.dtype, self.gpu)
        return dense(shape, self.dtype, self.order, self.gpu)


def ask_eager(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Outcome:
    """Calls `function`, with a tensor for each `Twin`. Raises `Eager` if that fails."""
    if isinstance(outcome := _outcome(function, *args, **kwargs), str):
        raise Eager(outcome)
    return outcome


@lru_cache(REMEMBERED, typed=True)
def _outcome(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Outcome | str:
    tensors = list(map(_made, args))
    try:
        result = function(*tensors, **{name: _made(x) for name, x in kwargs.items()})
    except Exception:  # The real call raises it again, with the real sizes in its message.
        return "eager rejects the arguments"
    is_dense = isinstance(result, torch.Tensor) and result.layout == torch.strided
    if not (is_dense and (result.is_cpu or result.is_cuda)):
        return "the result is not a dense tensor on the CPU or a GPU"
    if result.requires_grad or (result.is_cpu and result.is_pinned()):
        return "the result needs a gradient or pinned memory"
    shape, strides, first = result.shape, result.stride(), args[0]
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    is_alike = isinstance(first, Twin) and (first.shape, first.strides) == (shape, strides)
    return Outcome(result.dtype, tuple(order), result is tensors[0], is_alike, result.get_device())


def _made(x: Any) -> Any:
    if isinstance(x, Twin):
        return _ones(*x)
    return tuple(map(_made, x)) if isinstance(x, tuple) else x


def _ones(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, gpu: int
) -> torch.Tensor:
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    return torch.ones(length, dtype=dtype, device=device_of(gpu)).as_strided(shape, strides)
