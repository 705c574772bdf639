"""Writes results as JSON, nested as the model gives them."""

import json
import math
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchloom.runtime.nesting import Typed, children_of
from torchloom.shape_lib.dtypes import is_bfloat16

_INDENT = "  "


def encoded_json(nest: Any) -> bytes:
    # A lone surrogate has no UTF-8, and Python's escape for it is JSON's too.
    return f"{_text(nest, '')}\n".encode(errors="backslashreplace")


def _text(nest: Any, indent: str) -> str:
    """Each member of a container has a line, and a whole tensor is on one."""
    nest = nest.tensor if isinstance(nest, Typed) else nest
    if (children := children_of(nest)) is None:
        return _dumped(_plain(nest))
    inner, keys = indent + _INDENT, getattr(nest, "_fields", children)
    members = [_text(child, inner) for child in children.values()]
    is_list = isinstance(nest, list | tuple) and keys is children
    if not is_list:
        members = [f"{_dumped(name)}: {member}" for name, member in zip(_names(keys), members)]
    lines = ",".join(f"\n{inner}{member}" for member in members) + f"\n{indent}" * bool(members)
    return f"[{lines}]" if is_list else f"{{{lines}}}"


def _dumped(x: Any) -> str:
    return json.dumps(x, ensure_ascii=False, allow_nan=False)


def _names(keys: Any) -> list[str]:
    """Keys as text. They stay distinct, as 1 and "1" would not."""
    names: list[str] = []
    for name in map(_name, keys):
        while name in names:
            name += "_"
        names.append(name)
    return names


def _name(x: Any) -> str:
    # An enum's member is a `Named` if its module is not imported.
    return f"{type(x).__name__}.{x.name}" if isinstance(x, Enum) else str(x)


def _plain(x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic):
        return _elements(np.asarray(x))
    if isinstance(x, float):
        return _number(x)
    return x if x is None or type(x) in (int, bool) else _name(x)


def _elements(x: NDArray[Any]) -> Any:
    if x.dtype.kind in "biu":
        return x.tolist()
    x = x.astype(np.float32) if is_bfloat16(x.dtype) else x
    # NumPy prints the fewest digits that give the same number in its own dtype.
    numbers = [_number(float(digits)) for digits in x.ravel().astype(str)]
    return np.array(numbers, object).reshape(x.shape).tolist()


def _number(x: float) -> float | str:
    """JSON has only finite numbers. The others become the text that most parsers of floats take."""
    return x if math.isfinite(x) else json.dumps(x)
