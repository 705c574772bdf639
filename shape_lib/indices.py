"""Arithmetic on multi-dimensional indices and dense layouts."""

from collections.abc import Sequence
from typing import TypeVar

from torchloom.shape_lib.symbolic import Dim, product, total

T = TypeVar("T")
Shape = tuple[Dim, ...]
Order = tuple[int, ...]
"""The axes of a dense tensor from outermost to innermost: channels_last is (0, 2, 3, 1)."""


def inverse(order: Sequence[int]) -> Order:
    """Where each axis is in `order`."""
    return tuple(map(order.index, range(len(order))))


def strides_of(shape: Sequence[Dim], order: Sequence[int] | None = None) -> Shape:
    strides: list[Dim] = [1] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of `index`."""
    return total(i * stride for i, stride in zip(index, strides_of(shape)))


def unravel(position: Dim, shape: Sequence[Dim]) -> Shape:
    """The index at row-major `position`."""
    if product(shape) == 0:
        return (0,) * len(shape)
    index: list[Dim] = []
    for axis in reversed(range(len(shape))):
        outermost = product(shape[:axis]) == 1
        index.append(position if outermost else position % shape[axis])
        position = 0 if outermost else position // shape[axis]
    return tuple(reversed(index))


def replaced(index: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    return (*index[:axis], value, *index[axis + 1 :])
