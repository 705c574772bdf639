"""Undoes the changes that tracing a model made to Python objects.

Otherwise a cache could keep a fake tensor, and later eager calls would fail or be wrong.
"""

import functools
import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch

from torchloom.base.torch_internals import is_fake

_DEPTH = 4  # how many references are followed from a name that the model's code uses
_MAX_ITEMS = 1000  # Larger containers are not searched: one may be a whole data set.
_ABSENT: Any = object()
_MEMO = type(functools.cache(len))
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_OPAQUE = str, bytes, int, float, type(None), torch.Tensor, ModuleType
_CONTAINERS = OrderedDict, dict, list, deque, set
_WRAPPERS = tuple, MethodType, functools.partial, property, staticmethod, classmethod


def _base(holder: Any) -> Any:
    """The built-in container type, whose methods we use: a subclass's may refuse or do more."""
    return next((base for base in _CONTAINERS if isinstance(holder, base)), None)


def _contents(holder: Any) -> dict[Any, Any]:
    if base := _base(holder):
        is_keyed = issubclass(base, dict)
        return dict(list(base.items(holder) if is_keyed else enumerate(base.__iter__(holder))))
    if isinstance(holder, CellType):
        return dict(enumerate(gc.get_referents(holder)))
    if isinstance(holder, type):
        return dict(vars(holder))
    return {name: getattr(holder, name) for name in _slots(type(holder)) if hasattr(holder, name)}


def _slots(cls: type) -> list[str]:
    members = (item for c in cls.__mro__ if "__slots__" in vars(c) for item in vars(c).items())
    return [name for name, x in members if isinstance(x, MemberDescriptorType)]


def _put_back(holder: Any, old: dict[Any, Any], changed: Iterable[Any]) -> None:
    if (base := _base(holder)) is dict:  # It may be a module's globals, so never clear it.
        for key in changed:
            dict.__setitem__(holder, key, old[key]) if key in old else dict.pop(holder, key, None)
    elif base is OrderedDict:
        base.clear(holder)
        for key, value in old.items():
            base.__setitem__(holder, key, value)
    elif base:
        base.clear(holder)
        (base.update if base is set else base.extend)(holder, old.values())
    elif isinstance(holder, CellType):
        holder.cell_contents = old.get(0)
    else:
        owner: Any = type if isinstance(holder, type) else object
        for key in changed:
            owner.__setattr__(holder, key, old[key]) if key in old else owner.__delattr__(
                holder, key
            )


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
    """What objects held when they were first seen. `meet` is called on each object reached."""

    def __init__(self, model: Any, meet: Callable[[Any], None]) -> None:
        self._meet, self._modules = meet, set(sys.modules)
        self._seen: dict[int, tuple[Any, int]] = {}
        self._holders: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._owned: set[int] = set()
        self._own(model.__self__ if isinstance(model, MethodType) else model)
        self.add(model)

    def _own(self, x: Any) -> None:
        """Marks as the model's own a module's attributes, and the modules and containers there."""
        holder = vars(x) if isinstance(x, torch.nn.Module) else x
        if _base(holder) and id(holder) not in self._owned:
            self._owned.add(id(holder))
            parts = list(self._hold(holder).values())
            for part in parts if len(parts) <= _MAX_ITEMS else ():
                self._own(part)

    def _hold(self, holder: Any) -> dict[Any, Any]:
        if id(holder) not in self._holders:
            self._holders[id(holder)] = holder, _contents(holder)
        return self._holders[id(holder)][1]

    def add_globals(self, variables: dict[str, Any]) -> None:
        """Records the variables themselves, without following what they refer to."""
        if (name := variables.get("__name__")) not in sys.modules or name in self._modules:
            self._hold(variables)

    def add(self, x: Any, depth: int = _DEPTH) -> None:
        if isinstance(x, _OPAQUE + _SYMBOLIC) or self._seen.get(id(x), (x, -1))[1] >= depth:
            return
        self._seen[id(x)] = x, depth
        self._meet(x)
        parts = list(self._parts(x)) if depth else []
        for part in parts if len(parts) <= 2 * _MAX_ITEMS else ():
            self.add(part, depth - 1)

    def _parts(self, x: Any) -> Iterable[Any]:
        if isinstance(x, type):
            is_library = x.__module__.partition(".")[0] in ("builtins", "torch")
            return () if is_library else [*self._hold(x).values(), *x.__bases__]
        if _base(x) or isinstance(x, CellType):
            return [*self._hold(x), *self._hold(x).values()]
        if isinstance(x, FunctionType):
            return [*(x.__closure__ or ()), *(x.__defaults__ or ()), vars(x)]
        if isinstance(x, _WRAPPERS):
            return gc.get_referents(x)
        own = [getattr(x, "__self__", None)] if type(x).__name__.endswith("_or_method") else []
        attributes = object.__getattribute__(x, "__dict__") if type(x).__dictoffset__ else None
        return [*own, *(self._hold(x).values() if _slots(type(x)) else ()), attributes, type(x)]

    def restore(self) -> None:
        """Restores the model's own objects.

        Others, such as a log, only if they hold traced values.
        """
        # Decide first: restoring one object can hide that another holds a traced value.
        memos = [x for x, _ in self._seen.values() if isinstance(x, _MEMO) and _is_traced(x)]
        modules = [n for n in sys.modules.keys() - self._modules if _has_traced_global(n)]
        undone = []
        for holder, old in self._holders.values():
            new = _contents(holder)
            changed = [k for k in old | new if old.get(k, _ABSENT) is not new.get(k, _ABSENT)]
            is_changed = changed or list(old) != list(new)
            is_spoiled = any(_is_traced(key) or _is_traced(new.get(key)) for key in changed)
            if is_spoiled or (is_changed and id(holder) in self._owned):
                undone.append((holder, old, changed))
        for memo in memos:
            memo.cache_clear()
        for name in modules:  # The model imported it, and will have to again.
            parent, _, child = name.rpartition(".")
            del sys.modules[name]
            getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
        for entry in undone:
            _put_back(*entry)


def _has_traced_global(module: str) -> bool:
    variables = getattr(sys.modules[module], "__dict__", {})
    return not module.startswith("torch.") and any(map(_is_traced, list(variables.values())))
