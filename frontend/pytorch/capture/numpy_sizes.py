"""Gives NumPy a dynamic size as a number. It would make an array of objects of it.

That fixes the size, except in the arithmetic on single numbers that Python does alike.
"""

import inspect
import math
import operator
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from torchloom.base.torch_internals import replaced

_SYMBOLIC = torch.SymInt, torch.SymFloat
_AS_WIDE_AS_PYTHONS = (*_SYMBOLIC, int, float, np.int64)
_REDUCTIONS = {"prod", "sum", "max", "min", "amax", "amin"}


def _rounded(rounding: Callable[[Any], Any], x: Any) -> Any:
    return torch.sym_float(rounding(x)) if isinstance(x, torch.SymFloat) else x


_IN_PYTHON: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.negative: operator.neg,
    np.absolute: abs,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.maximum: torch.sym_max,
    np.minimum: torch.sym_min,
    np.ceil: partial(_rounded, math.ceil),
    np.floor: partial(_rounded, math.floor),
}


@contextmanager
def sizes_for_numpy() -> Iterator[None]:
    with ExitStack() as stack:
        for traced in _SYMBOLIC:
            stack.enter_context(replaced(traced, "__array__", _as_array))
            stack.enter_context(replaced(traced, "__array_ufunc__", _apply))
        yield


def _fixed(x: Any) -> Any:
    return int(x) if isinstance(x, torch.SymInt) else float(x) if isinstance(x, _SYMBOLIC) else x


def _as_array(number: Any, dtype: Any = None, copy: Any = None) -> Any:
    _, *callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    numpys = takewhile(lambda x: x.f_globals.get("__name__", "").startswith("numpy."), callers)
    if dtype is None and any(x.f_code.co_name in _REDUCTIONS for x in numpys):
        array = np.empty((), object)  # as in `np.prod(x.shape)`, where no array is left over
        array[()] = number
        return array
    return np.array(_fixed(number), dtype)


def _apply(_: Any, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    is_alike = function in _IN_PYTHON and all(isinstance(x, _AS_WIDE_AS_PYTHONS) for x in operands)
    if is_alike and method == "__call__" and not options:
        return _IN_PYTHON[function](
            *(x.item() if isinstance(x, np.generic) else x for x in operands)
        )
    return getattr(function, method)(*map(_fixed, operands), **options)
