"""Products with a small matrix, such as one that moves points or mixes colours."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from torchloom.deferred.layouts import (
    CPU,
    REMEMBERED,
    SMALL_AXIS,
    Eager,
    Layout,
    Sizes,
    Twin,
    ask_eager,
)
from torchloom.deferred.nodes import RESHAPE, Node, call
from torchloom.deferred.record import Record
from torchloom.deferred.rules.elementwise import is_outer_product
from torchloom.deferred.rules.registry import either, records
from torchloom.deferred.steps import permuted, replaced, reshaped, sliced

Callee = Callable[..., Any]

_TRIAL_ROWS = 4099  # enough for eager to use its kernel for large matrices, and to leave a rest
_MOST_TERMS = 8
_FEWEST_BLOCKED_PRODUCTS = 400  # Eager sums a smaller matrix product from left to right.


def _starts(is_large: bool, args: Sequence[Any], kwargs: Any) -> bool:
    return len(args) == 2 and is_outer_product(*args)


def _check_on_cpu(x: Layout) -> None:
    if x.gpu != CPU:
        raise Eager("cuBLAS rounds in its own way")


@records(*either("mm", "bmm", "matmul"), starts=_starts, takes_callee=True)
def product(callee: Callee, r: Record, x: torch.Tensor, y: torch.Tensor, /) -> torch.Tensor:
    if torch.is_autocast_enabled("cpu"):  # Eager's answer for the twins would be remembered.
        raise Eager("autocast is on")
    left, right = r.layout(x), r.layout(y)
    _check_on_cpu(left)
    outcome, (inner, columns) = ask_eager(callee, left.twin, right.twin), right.shape[-2:]
    is_aligned = right.shape[:-2] in ((), left.shape[:-2]) and left.shape[1:][-1:] == (inner,)
    if not is_aligned or left.dtype != torch.float32:
        raise Eager("it is not a plain product of floats")
    if inner > 1 and max(inner, columns) > SMALL_AXIS:
        raise Eager("it is a product of large matrices")
    is_fused = inner > 1 and _fuses(callee, left.twin, right.twin)
    if is_fused is None or (inner > 1 and left.shape[-2] < _TRIAL_ROWS):
        raise Eager("we cannot round its sums as eager does")
    shape = (*left.shape[:-1], columns)

    def op(target: str, *arguments: Any) -> Node:
        return call(shape, left.dtype, target, *arguments)

    points, matrix = r.read(x), r.read(y)
    first, *others = (
        (sliced(points, len(shape) - 1, k, 1), sliced(matrix, len(right.shape) - 2, k, 1))
        for k in range(inner)
    )
    total = op("mul.Tensor", *first)
    for pair in others:
        if is_fused:
            total = op("addcmul", total, *pair, 1)
        else:
            total = op("add.Tensor", total, op("mul.Tensor", *pair), 1)
    return r.new(total, outcome.at(shape))


@records(torch.einsum)
def einsum(r: Record, equation: Any, x: Any, y: Any, /) -> torch.Tensor:
    """Only a short sum for each pixel, with which torchvision's v1 picks a hue's sector."""
    left, right = r.layout(x), r.layout(y)
    _check_on_cpu(left)
    is_plain = left.dtype is right.dtype is torch.float32 and type(equation) is str
    if not is_plain or torch.is_autocast_enabled("cpu"):
        raise Eager("it is not a plain product of floats")
    *places, terms, shape = _einsum_plan(equation, left.shape, right.shape)
    outcome = ask_eager(torch.einsum, equation, left.twin, right.twin)
    factors = [
        [reshaped(permuted(_layer(node, axis, k), axes), aligned) for k in range(terms)]
        for node, (axis, axes, aligned) in zip((r.read(x), r.read(y)), places)
    ]
    total, *others = (call(shape, left.dtype, "mul.Tensor", *pair) for pair in zip(*factors))
    for term in others:
        total = call(shape, left.dtype, "add.Tensor", total, term, 1)
    return r.new(total, outcome.at(shape))


def _layer(x: Node, axis: int, index: int) -> Node:
    """`x.select(axis, index)`. It looks into stacks, which then need not be stored."""
    shape, operands = replaced(x.shape, axis), x.operands
    if operands and x.op.target == "cat":
        if (joined := x.op.arguments[1]) != axis:
            layers = tuple(_layer(piece, axis, index) for piece in operands)
            return call(shape, x.dtype, "cat", layers, joined - (joined > axis))
        for piece in operands:
            if index < piece.shape[axis]:
                return _layer(piece, axis, index)
            index -= piece.shape[axis]
    if operands and x.op.target == RESHAPE:
        before, outer = operands[0].shape, math.prod(x.shape[:axis])
        if x.shape[axis] == 1:
            return reshaped(operands[0], shape)
        for own, size in enumerate(before):
            if size == x.shape[axis] and math.prod(before[:own]) == outer:
                return reshaped(_layer(operands[0], own, index), shape)
    return reshaped(sliced(x, axis, index, 1), shape)


@lru_cache(REMEMBERED)
def _einsum_plan(equation: str, *shapes: Sizes) -> tuple[Any, ...]:
    """For each operand, the summed axis, an order of its other axes, and a shape in which those
    broadcast. Then the number of terms, and the result's shape."""
    inputs, output = equation.replace(" ", "").split("->")
    first, second = inputs.split(",")
    unnamed = "0123456789"[: max(len(shapes[0]) - len(first.replace("...", "")), 0)]
    *names, output = (text.replace("...", unnamed) for text in (first, second, output))
    left, right = (dict(zip(own, shape, strict=True)) for own, shape in zip(names, shapes))
    sizes = left | right
    (summed,) = sizes.keys() - set(output)
    is_plain = sizes == right | left and [len(left), len(right)] == list(map(len, names))
    if not (is_plain and summed in left.keys() & right.keys() and sizes.keys() >= set(output)):
        raise Eager("it is not a plain sum of products")
    products = sizes[summed] * math.prod(sizes[name] for name in left.keys() ^ right.keys())
    if sizes[summed] > _MOST_TERMS or products >= _FEWEST_BLOCKED_PRODUCTS:
        raise Eager("it is a product of large matrices")
    places = [
        (
            own.index(summed),
            tuple(own.replace(summed, "").index(name) for name in output if name in own),
            tuple(sizes[name] if name in own else 1 for name in output),
        )
        for own in names
    ]
    return *places, sizes[summed], tuple(sizes[name] for name in output)


@cache
def _fuses(callee: Callee, left: Twin, right: Twin) -> bool | None:
    """Whether eager adds each product unrounded. None if it does not add from left to right.

    The last bit of a warp's coordinate decides a pixel. MKL rounds it by the processor's make.
    """
    generator = torch.Generator().manual_seed(0)
    shape = (*left.shape[:-2], _TRIAL_ROWS, left.shape[-1])
    x, y = (
        torch.empty_permuted(own, _order(like)).normal_(generator=generator)
        for own, like in ((shape, left), (right.shape, right))
    )
    for is_fused in (False, True):
        total, wide = x[..., :1] * y[..., :1, :], torch.float64 if is_fused else torch.float32
        for k in range(1, shape[-1]):
            total = (total + x[..., k : k + 1].to(wide) * y[..., k : k + 1, :]).float()
        if torch.equal(total, callee(x, y)):
            return is_fused
    return None


def _order(x: Twin) -> list[int]:
    return sorted(range(len(x.shape)), key=lambda axis: -x.strides[axis])
