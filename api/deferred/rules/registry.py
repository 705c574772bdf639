"""Which torch functions can be recorded, and how rules read their arguments."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchloom.deferred.layouts import Eager, Sizes
from torchloom.deferred.nodes import Varying
from torchloom.deferred.placeholders import alias_of
from torchloom.shape_lib.registry import Function

Starts = Callable[[bool, Sequence[Any], dict[str, Any]], bool]

_INT64 = 2**63


def if_large(is_large: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return is_large


def never(is_large: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return False


class Rule(NamedTuple):
    record: Callable[..., Any]
    """Takes the `Record` and the call's arguments, and gives its result. It may raise `Eager`."""
    starts: Starts
    """Whether to record a call that has no placeholder. It is told if a tensor is large."""
    is_free: bool
    """Whether eager touches no element either."""


RULES: dict[Any, Rule] = {}


def methods(*names: str) -> list[Any]:
    """A `__torch_function__` gets an operator's method, or the method that it stands for."""
    return [getattr(torch.Tensor, name) for name in names if hasattr(torch.Tensor, name)]


def functions(*names: str) -> list[Any]:
    return [found for name in names if callable(found := getattr(torch, name, None))]


def either(*names: str) -> list[Any]:
    return [*methods(*names), *functions(*names)]


def getters(*names: str) -> list[Any]:
    return [getattr(torch.Tensor, name).__get__ for name in names]


def records(
    *callees: Any, starts: Starts = never, is_free: bool = False, takes_callee: bool = False
) -> Callable[[Function], Function]:
    """Registers a rule. With `takes_callee`, its first argument is the function that was called."""

    def register(rule: Function) -> Function:
        for callee in callees:
            RULES[callee] = Rule(partial(rule, callee) if takes_callee else rule, starts, is_free)
        return rule

    return register


def integer(x: Any) -> int:
    if type(x) is int:
        return x
    if isinstance(x, torch.Tensor):
        # As a subscript, a byte is a mask. A placeholder must not be computed within a rule.
        is_plain = not (x.ndim or x.dtype in (torch.bool, torch.uint8) or alias_of(x))
    else:
        is_plain = isinstance(x, int | np.integer) and type(x) is not bool
    if not is_plain:
        raise Eager("an argument is not a plain integer")
    return operator.index(x)


def flag(x: Any) -> bool:
    """For a function in Python, whose arguments PyTorch has not checked yet."""
    if type(x) is not bool:
        raise Eager("an argument is not a bool")
    return x


def integers(values: Any) -> Sizes:
    if not isinstance(values, tuple | list):
        raise Eager("an argument is not a list of integers")
    return tuple(map(integer, values))


def listed(args: Sequence[Any]) -> Sizes:
    """The integers of `x.view(2, 3)` or of `x.view((2, 3))`."""
    if not args:
        raise Eager("an argument is missing")
    return integers(args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args)


def axis_of(dim: Any, rank: int) -> int:
    if not -rank <= (dim := integer(dim)) < rank:
        raise Eager("a dimension is out of range")
    return int(dim % rank)


def axes_of(dims: Sequence[Any], rank: int) -> Sizes:
    axes = tuple([axis_of(dim, rank) for dim in dims])
    if len(set(axes)) < len(axes):
        raise Eager("a dimension is repeated")
    return axes


def number(x: Any) -> Any:
    """A Python number, for one of Python's or NumPy's."""
    if type(x) is float or type(x) is bool:
        return x
    if type(x) is int:
        if -_INT64 <= x < _INT64:
            return x
        raise Eager("a number is out of range")
    if isinstance(x, np.float16 | np.float32 | np.float64 | np.integer):
        return number(x.item())
    raise Eager(f"an argument is a {type(x).__name__}")


def range_of(dtype: torch.dtype) -> tuple[float, float]:
    """Of the numbers that we record. Eager raises for some of the others, and wraps some."""
    return _RANGES.get(dtype, (-1e38, 1e38))


def element(x: Any, dtype: torch.dtype) -> Any:
    """The number `x` as an argument for an op that fills a tensor of `dtype` with it."""
    least, most = range_of(dtype)
    if not least <= (x := number(x)) <= most:
        raise Eager("a number is out of range")
    if dtype == torch.bool:
        return bool(x)
    return Varying(float(x) if dtype.is_floating_point else int(x))


_RANGES = {
    torch.bool: (-_INT64, _INT64 - 1),
    **{
        dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    },
}
