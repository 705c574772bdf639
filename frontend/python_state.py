"""Undoes what running a model under a trace did to Python's objects.

A cache would otherwise keep a fake tensor, and the model fail or mislead in eager ever after.
"""

import functools
import gc
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from torchloom.torch_internals import is_fake

_DEPTH = 4  # references, from a name that the model's code uses
_MOST_ITEMS = 1000  # that are followed in one container, which may be a whole data set
_ABSENT: Any = object()
_MEMO = type(functools.cache(len))
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_OPAQUE = str, bytes, int, float, type(None), torch.Tensor, ModuleType


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, CellType):
        return dict(enumerate(gc.get_referents(holder)))
    if isinstance(holder, list | set):
        return dict(enumerate(holder))
    return dict(vars(holder) if isinstance(holder, type) else dict.items(holder))


def _put_back(holder: Any, old: dict[Any, Any], changed: Iterable[Any]) -> None:
    if isinstance(holder, list):
        holder[:] = old.values()
    elif isinstance(holder, set):
        holder.clear()
        holder.update(old.values())
    elif isinstance(holder, CellType):
        holder.cell_contents = old.get(0)
    elif isinstance(holder, type):
        for key in changed:
            setattr(holder, key, old[key]) if key in old else delattr(holder, key)
    else:
        for key in changed:
            holder.__setitem__(key, old[key]) if key in old else holder.pop(key)


def _is_traced(x: Any, depth: int = _DEPTH) -> bool:
    """Whether `x` is or holds something that has a meaning only within a trace."""
    if isinstance(x, torch.Tensor):
        return is_fake(x) or x.is_meta
    if isinstance(x, _SYMBOLIC):
        return True
    if not depth or isinstance(x, (*_OPAQUE, type, FunctionType)):
        return False
    return any(_is_traced(part, depth - 1) for part in gc.get_referents(x))


class Snapshot:
    """What objects held when they were first seen. `meet` hears of each object that is reached."""

    def __init__(self, model: Any, meet: Callable[[Any], None]) -> None:
        self._meet = meet
        self._seen: dict[int, tuple[Any, int]] = {}
        self._holders: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._owned: set[int] = set()
        self._own(getattr(model, "__self__", model))
        self.add(model)

    def _own(self, x: Any) -> None:
        """The model's attributes, and the modules and containers in them."""
        holder = x if isinstance(x, dict | list | set) else getattr(x, "__dict__", None)
        if isinstance(x, ModuleType | type) or holder is None or id(holder) in self._owned:
            return
        self._owned.add(id(holder))
        parts = list(self._hold(holder).values())
        for part in parts if len(parts) <= _MOST_ITEMS else ():
            if isinstance(part, torch.nn.Module | dict | list | set):
                self._own(part)

    def _hold(self, holder: Any) -> dict[Any, Any]:
        if id(holder) not in self._holders:
            self._holders[id(holder)] = holder, _contents(holder)
        return self._holders[id(holder)][1]

    def add_globals(self, variables: dict[str, Any]) -> None:
        """The variables themselves, without what they refer to."""
        self._hold(variables)

    def add(self, x: Any, depth: int = _DEPTH) -> None:
        if isinstance(x, _OPAQUE + _SYMBOLIC) or self._seen.get(id(x), (x, 0))[1] >= depth:
            return
        self._seen[id(x)] = x, depth
        self._meet(x)
        parts = list(self._parts(x))
        for part in parts if len(parts) <= _MOST_ITEMS else ():
            self.add(part, depth - 1)

    def _parts(self, x: Any) -> Iterable[Any]:
        if isinstance(x, type):
            is_library = x.__module__.partition(".")[0] in ("builtins", "torch")
            return () if is_library else [*self._hold(x).values(), *x.__bases__]
        if isinstance(x, dict | list | set | CellType):
            return self._hold(x).values()
        if isinstance(x, FunctionType):
            return [*(x.__closure__ or ()), *(x.__defaults__ or ()), vars(x)]
        if isinstance(
            x, tuple | MethodType | functools.partial | property | staticmethod | classmethod
        ):
            return gc.get_referents(x)
        own = [getattr(x, "__self__", None)] if type(x).__name__.endswith("_or_method") else []
        attributes = object.__getattribute__(x, "__dict__") if type(x).__dictoffset__ else None
        return [*own, attributes, type(x)]

    def restore(self) -> None:
        """What is not the model's own, such as a log, stays changed unless the trace is in it."""
        for x, _ in self._seen.values():
            if isinstance(x, _MEMO) and _is_traced(x):
                x.cache_clear()
        for holder, old in self._holders.values():
            new = _contents(holder)
            changed = [k for k in old | new if old.get(k, _ABSENT) is not new.get(k, _ABSENT)]
            is_spoiled = any(_is_traced(key) or _is_traced(new.get(key)) for key in changed)
            if is_spoiled or (changed and id(holder) in self._owned):
                _put_back(holder, old, changed)
