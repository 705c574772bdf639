"""The record of a call: a graph of ops of the torch dialect, none of which changes its operands."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from torchloom.deferred.buffers import Buffer
from torchloom.deferred.gpu import casts_as_corrected
from torchloom.deferred.layouts import CPU, REMEMBERED, SMALL_AXIS, Eager, Sizes
from torchloom.shape_lib.indices import Order
from torchloom.shape_lib.rules.resize import OVERLOADS

INPUT = "input"
"""The target of a node whose value was given."""
LITERAL = "literal"
"""The target of a node whose elements are part of the program. They are its one argument."""
FUNCTION = "function"
"""The target of a node for a whole function. Its arguments are the function's instructions."""
FULL = "full"
RESHAPE = "reshape"
PICK = "pick"
"""The target of a `select` that keeps its axis."""
PILLOW_RESIZE = "torchloom.pillow_resize"
MIXED_DEVICES = "it involves two devices"
RESIZES = {*OVERLOADS, PILLOW_RESIZE}
VIEWS = {
    *(RESHAPE, PICK, "permute", "narrow", "slice.Tensor", "expand"),
    *("select.int", "unsqueeze", "flatten.using_ints", "unflatten.int", "size.int"),
}
_PASSES = {
    **dict.fromkeys((*RESIZES, "avg_pool2d", "max_pool2d", "adaptive_avg_pool2d"), 8),
    **{PILLOW_RESIZE: 20, "grid_sampler": 20, "conv2d": 40},
}


class Size(int):
    """A number that a program takes as an argument, and knows not to be negative."""


class Varying(NamedTuple):
    """Any other number that a program takes as an argument."""

    number: float


def size(n: int) -> int:
    return n if n <= SMALL_AXIS else Size(n)


class Op:
    """All that a program fixes about an op. `op` makes each only once, so comparing is quick."""

    def __init__(
        self,
        target: str,
        arguments: tuple[Any, ...],
        dtype: Any,
        rank: int,
        input_order: Order | None = None,
        has_one_thread: bool = False,
    ) -> None:
        self.target, self.dtype, self.rank = target, dtype, rank
        self.arguments = arguments
        """A tensor, or a number that varies, is represented by its class."""
        self.input_order = input_order
        """In eager's memory, where that changes the values."""
        self.has_one_thread = has_one_thread
        """In eager, where that changes the values."""
        self.is_view = target in VIEWS
        self.passes = _PASSES.get(target, int(not self.is_view))
        """Roughly, eager's time as a number of passes over an image."""
        self.last = target
        """The target that gives the result, which differs for a function."""
        if target == FUNCTION:
            self.passes = sum(own.passes for own, _ in arguments if own.target != INPUT)
            self.last = arguments[-1][0].last


op = lru_cache(REMEMBERED)(Op)
Instruction = tuple[Op, tuple[int, ...]]  # with the positions of its operands' instructions


class Node:
    value: Buffer | None = None
    """Once it is known. The user's code never writes to this memory."""
    step: Any = None
    """For a view, and for a write through one, the step from the whole to the part."""
    limit: int | None = None
    """If the elements are known to be from 0 up to this, exclusive."""
    is_fixed = False
    """Whether a program that takes the value fixes all of its sizes."""

    def __init__(self, op: Op, operands: Any, numbers: Any, shape: Sizes) -> None:
        self.op, self.operands, self.numbers, self.shape = op, operands, numbers, shape
        self.readers = depth = 0
        self.gpu: int = operands[0].gpu if operands else CPU
        for operand in operands:
            if operand.gpu != self.gpu:
                raise Eager(MIXED_DEVICES)
            operand.readers += 1
            if operand.depth > depth:
                depth = operand.depth
        self.depth: int = depth + 1

    @property
    def dtype(self) -> torch.dtype:
        return self.op.dtype  # type: ignore[no-any-return]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def settle(self, value: Buffer) -> None:
        """Keeps the value, and lets go of what it was computed from."""
        self.value, self.operands, self.depth = value, (), 0


def given(value: Buffer) -> Node:
    layout = value.layout
    node = Node(op(INPUT, (), layout.dtype, len(layout.shape)), (), (), layout.shape)
    node.value, node.gpu = value, layout.gpu
    return node


def literal(table: torch.Tensor) -> Node:
    elements = frozen(table.tolist())
    return Node(op(LITERAL, (elements,), table.dtype, table.ndim), (), (), tuple(table.shape))


def frozen(x: Any) -> Any:
    return tuple(map(frozen, x)) if isinstance(x, list) else x


def call(shape: Sizes, dtype: torch.dtype, target: str, *arguments: Any, **facts: Any) -> Node:
    """A node for an op. Lists among its `arguments` are tuples. The `facts` go to its `Op`."""
    operands: list[Node] = []
    numbers: list[float] = []
    fixed = abstract(arguments, operands, numbers)
    return Node(op(target, fixed, dtype, len(shape), **facts), operands, numbers, shape)


def abstract(arguments: Any, operands: list[Node], numbers: list[float]) -> tuple[Any, ...]:
    """The arguments as an `Op` has them. What they leave out is added to the two lists."""
    fixed: list[Any] = []
    for x in arguments:
        kind = type(x)
        if kind is Node:
            operands.append(x)
            x = Node
        elif kind is tuple:
            x = abstract(x, operands, numbers)
        elif kind is Size:
            numbers.append(x)
            x = Size
        elif kind is Varying:
            numbers.append(x.number)
            x = type(x.number)
        fixed.append(x)
    return tuple(fixed)


def concrete(
    arguments: tuple[Any, ...], operands: Iterator[Any], number: Callable[[type], Any]
) -> list[Any]:
    """An `Op`'s arguments with the `operands`, and with `number(its class)` for each number."""

    def one(x: Any) -> Any:
        if isinstance(x, tuple):
            return concrete(x, operands, number)
        return next(operands) if x is Node else number(x) if isinstance(x, type) else x

    return list(map(one, arguments))


def execute(
    instructions: tuple[Instruction, ...],
    take_input: Callable[[Op], Any],
    run: Callable[[Op, list[Any]], Any],
) -> Any:
    """The last instruction's value. Those within functions are run too."""
    last_readers = {x: n for n, (_, operands) in enumerate(instructions) for x in operands}
    values: list[Any] = []
    for n, (own, positions) in enumerate(instructions):
        operands = [values[x] for x in positions]
        if own.target == FUNCTION:
            values.append(execute(own.arguments, lambda _: operands.pop(0), run))
        else:
            values.append(take_input(own) if own.target == INPUT else run(own, operands))
        for x in positions:
            if last_readers[x] == n:
                values[x] = None  # Eager would free it too.
    return values[-1]


def full(shape: Sizes, dtype: torch.dtype, gpu: int, value: Any) -> Node:
    node = call(shape, dtype, FULL, tuple(map(size, shape)), value, dtype, None, None, None)
    node.gpu = gpu
    return node


def is_cast_to_integer(source: torch.dtype, dtype: torch.dtype) -> bool:
    return source.is_floating_point and not dtype.is_floating_point and dtype is not torch.bool


@lru_cache(REMEMBERED)
def _conversion(dtype: torch.dtype, rank: int) -> Op:
    return op("_to_copy", (Node, dtype, None, None, None, False, None), dtype, rank)


def converted(x: Node, dtype: torch.dtype) -> Node:
    if x.op.dtype is dtype:
        return x
    is_doubtful = x.gpu != CPU and is_cast_to_integer(x.dtype, dtype)
    if is_doubtful and not casts_as_corrected(x.dtype, dtype, x.gpu):
        raise Eager("the GPU converts some floats in a way of its own")
    node = Node(_conversion(dtype, len(x.shape)), (x,), (), x.shape)
    if dtype is torch.int64 or dtype is torch.int32:
        node.limit = 256 if x.op.dtype is torch.uint8 else x.limit
    return node
