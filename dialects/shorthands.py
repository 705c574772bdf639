"""How one op is written in terms of others, and short forms of those with many arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.symbolic import Dim, product

Ops = Callable[..., Any]
"""`ops("permute", x, [1, 0])` applies an op to all of its arguments and gives its result."""


def converted(ops: Ops, x: TensorMeta, dtype: DType | Dim | None) -> Any:
    return ops("_to_copy", x, dtype, None, None, None, False, None)


def filled(ops: Ops, size: Sequence[Dim], value: object, dtype: DType | None) -> Any:
    return ops("full", list(size), value, dtype, None, None, None)


def flat(ops: Ops, x: TensorMeta) -> Any:
    return ops("view", x, [product(x.dims)])


def rows(ops: Ops, x: TensorMeta, positions: TensorMeta) -> Any:
    return ops("index_select", x, 0, positions)


def is_positive_and_finite(ops: Ops, x: TensorMeta) -> Any:
    """A tensor of one truth, for all elements together."""
    return ops("all", ops("logical_and", ops("gt.Scalar", x, 0), ops("lt.Scalar", x, math.inf)))


def require_all(ops: Ops, truths: TensorMeta, message: str) -> None:
    """Has the program check them."""
    ops("_assert_async.msg", ops("all", truths), message)


def same_as(target: str, *last: Any) -> Callable[..., Any]:
    """An op that is `target` on its own arguments, followed by `last`."""
    return lambda ops, *arguments: ops(target, *arguments, *last)
