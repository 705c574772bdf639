"""Products with a small matrix, such as one that moves points or mixes colours."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from torchloom.deferred.layouts import SMALL_AXIS, Eager, Twin, ask_eager
from torchloom.deferred.nodes import Node, call
from torchloom.deferred.record import Record
from torchloom.deferred.rules.elementwise import is_outer_product
from torchloom.deferred.rules.registry import either, records
from torchloom.deferred.steps import sliced

Callee = Callable[..., Any]

_TRIAL_ROWS = 4099  # enough for eager to use its kernel for large matrices, and to leave a rest


def _starts(is_large: bool, args: Sequence[Any], kwargs: Any) -> bool:
    return len(args) == 2 and is_outer_product(*args)


@records(*either("mm", "bmm", "matmul"), starts=_starts, takes_callee=True)
def product(callee: Callee, r: Record, x: torch.Tensor, y: torch.Tensor, /) -> torch.Tensor:
    if torch.is_autocast_enabled("cpu"):  # Eager's answer for the twins would be remembered.
        raise Eager("autocast is on")
    left, right = r.layout(x), r.layout(y)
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
