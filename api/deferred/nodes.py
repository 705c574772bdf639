"""The record of a call: a graph of ops of the torch dialect, none of which changes its operands."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchloom.deferred.layouts import SMALL_AXIS, Sizes
from torchloom.shape_lib.indices import Order

INPUT = "input"
"""The target of a node whose value was given."""
LITERAL = "literal"
"""The target of a node whose elements are part of the program. They are its one argument."""


class Size(int):
    """A number that a program takes as an argument, and knows not to be negative."""


class Varying(NamedTuple):
    """Any other number that a program takes as an argument."""

    number: float


def size(n: int) -> int:
    return n if n <= SMALL_AXIS else Size(n)


class Op(NamedTuple):
    """All that a program fixes about an op."""

    target: str
    arguments: tuple[Any, ...]  # A tensor or a number that varies is represented by its class.
    dtype: torch.dtype | None  # None for a size
    rank: int
    input_order: Order | None = None  # in eager's memory, where that changes the values


class Node:
    __slots__ = (
        *("depth", "dtype", "is_fixed", "limit", "numbers", "numel", "op", "operands", "origin"),
        *("readers", "shape", "step", "value"),
    )

    def __init__(
        self, op: Op, operands: tuple["Node", ...], numbers: tuple[float, ...], shape: Sizes
    ) -> None:
        self.op, self.operands, self.numbers, self.shape = op, operands, numbers, shape
        self.dtype: Any = op.dtype
        self.numel = math.prod(shape)
        self.value: torch.Tensor | None = None
        """Once it is known. The user's code never gets hold of this memory."""
        self.step: Any = None
        """For a view, and for a write through one, the step from the whole to the part."""
        self.limit: int | None = None
        """If the elements are known to be from 0 up to this, exclusive."""
        self.is_fixed = False
        """Whether a program that takes the value fixes all of its sizes."""
        self.origin: int = operands[0].origin if operands else id(self)
        """The same for nodes that come from the same image."""
        self.readers, depth = 0, 0
        for operand in operands:
            operand.readers += 1
            if operand.depth > depth:
                depth = operand.depth
        self.depth: int = depth + 1

    def settle(self, value: torch.Tensor) -> None:
        """Keeps the value, and lets go of what it was computed from."""
        self.value, self.operands, self.depth = value, (), 0


def given(value: torch.Tensor) -> Node:
    node = Node(Op(INPUT, (), value.dtype, value.ndim), (), (), tuple(value.shape))
    node.settle(value)
    return node


def literal(table: torch.Tensor) -> Node:
    return Node(Op(LITERAL, (_frozen(table.tolist()),), table.dtype, table.ndim), (), (), (*table.shape,))


def _frozen(x: Any) -> Any:
    return tuple(map(_frozen, x)) if isinstance(x, list) else x


def call(
    shape: Sizes, dtype: torch.dtype, target: str, *arguments: Any, input_order: Order | None = None
) -> Node:
    """A node for an op. Lists among its `arguments` are tuples."""
    operands: list[Node] = []
    numbers: list[float] = []
    op = Op(target, _abstract(arguments, operands, numbers), dtype, len(shape), input_order)
    return Node(op, tuple(operands), tuple(numbers), shape)


def _abstract(arguments: Any, operands: list[Node], numbers: list[float]) -> tuple[Any, ...]:
    fixed: list[Any] = []
    for x in arguments:
        kind = type(x)
        if kind is Node:
            operands.append(x)
            x = Node
        elif kind is tuple:
            x = _abstract(x, operands, numbers)
        elif kind is Size:
            numbers.append(x)
            x = Size
        elif kind is Varying:
            numbers.append(x.number)
            x = type(x.number)
        fixed.append(x)
    return tuple(fixed)


def concrete(arguments: tuple[Any, ...], operands: Iterator[Any], number: Any) -> list[Any]:
    """An `Op`'s arguments with the `operands`, and with `number(its class)` for each number."""

    def one(x: Any) -> Any:
        if isinstance(x, tuple):
            return concrete(x, operands, number)
        return next(operands) if x is Node else number(x) if isinstance(x, type) else x

    return list(map(one, arguments))


def converted(x: Node, dtype: torch.dtype) -> Node:
    if x.dtype == dtype:
        return x
    node = call(x.shape, dtype, "_to_copy", x, dtype, None, None, None, False, None)
    if dtype in (torch.int32, torch.int64):
        node.limit = 256 if x.dtype == torch.uint8 else x.limit
    return node
