"""Tensors that have sizes, strides and a dtype, but no elements yet.

A placeholder's class is `torch.Tensor` itself, or that of a `tv_tensor`, because transforms look
types up. When its elements are needed, the same object becomes an ordinary tensor. So it does not
matter where the user's code has put it.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import torch

from torchloom.base import torch_tensors
from torchloom.base.errors import TorchloomError
from torchloom.base.torch_tensors import hollow
from torchloom.deferred.buffers import Buffer
from torchloom.deferred.layouts import CPU, Layout, layout_of
from torchloom.deferred.nodes import Node
from torchloom.deferred.streams import Home
from torchloom.deferred.views import View
from torchloom.runtime.storages import new_tensor

Fill = Callable[[Sequence[tuple[Node, Buffer]]], None]

ALIAS = "_torchloom_alias"
"""The attribute in which a placeholder keeps its `Alias`."""
# These methods of a tensor ask neither the recorder nor `__torch_dispatch__`, at least on another
# thread. So a placeholder has its own, which first turn it into a tensor.
_NEEDING_MEMORY = (
    *("numpy", "tolist", "data_ptr", "untyped_storage", "resize_", "set_"),
    *("__dlpack__", "__deepcopy__", "__reduce_ex__"),
)
_OUR_ATTRIBUTES = (ALIAS, "__torch_dispatch__", "as_subclass", "requires_grad_", *_NEEDING_MEMORY)
_ANYWHERE = nullcontext()
_COPIED_ATTRIBUTES = (
    "the __dict__ of a tensor that accelerate has not computed yet was copied to another; "
    "call the tensor's data_ptr() first, which computes it"
)


class Storage:
    """The memory that a placeholder shares with its views. `node` is what it holds by now."""

    __slots__ = ("is_inference", "layout", "memory", "node", "owner", "placeholders")

    def __init__(self, owner: "Owner", node: Node, layout: Layout) -> None:
        self.owner, self.node, self.layout = owner, node, layout
        self.is_inference = torch.is_inference_mode_enabled()
        self.memory: Any = None
        self.placeholders: list[weakref.ref[torch.Tensor]] = []


class Alias:
    """A placeholder's part of a storage. It may be, or be a view of, a `detached` one."""

    __slots__ = ("_cls", "_node", "_whole", "detached", "placeholder", "storage", "view")

    def __init__(self, placeholder: torch.Tensor, storage: Storage, view: View) -> None:
        self.placeholder, self._cls = weakref.ref(placeholder), type(placeholder)
        self.storage, self.view = storage, view
        self._whole: Node | None = None
        self.detached: weakref.ref[torch.Tensor] | None = None

    def viewed(self, view: View, cls: type[torch.Tensor] = torch.Tensor) -> torch.Tensor:
        """A placeholder that autograd will take for a view of this one."""
        x = self.storage.owner.placeholder(self.storage, view, cls)
        if self.detached is not None:
            getattr(x, ALIAS).detached = self.detached
        return x

    def node(self) -> Node:
        node = self.storage.node
        if not (steps := self.view.steps):
            return node
        if node is not self._whole:
            self._whole = node
            for step in steps:
                node = step.read(node)
            self._node = node
        return self._node

    def move(self, placeholder: torch.Tensor, view: View) -> None:
        """Changes the placeholder's sizes, as `unsqueeze_` does."""
        self.view, self._whole = view, None
        torch_tensors.swap(placeholder, hollow(torch.Tensor, *view.facts))

    def real(self) -> torch.Tensor:
        """An ordinary view of the same elements."""
        storage, view = self.storage, self.view
        with torch_tensors.functions_unwatched():
            storage.owner.compute([storage])
            return storage.memory.as_strided(view.shape, view.strides, view.offset)  # type: ignore[no-any-return]

    def as_subclass(self, cls: type[torch.Tensor]) -> torch.Tensor:
        """It stands in for the tensor's method, which asks nobody."""
        with torch_tensors.functions_unwatched():
            if self.storage.memory is None and torch_tensors.is_transparent(cls):
                return self.viewed(self.view, cls)
            return self.real().as_subclass(cls)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """Making a `tv_tensor` calls this to no effect, which must not compute it."""
        x = None if requires_grad is not False else self.placeholder()
        return self.call_realized("requires_grad_", requires_grad) if x is None else x

    def call_realized(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with torch_tensors.functions_unwatched(), torch_tensors.ops_unwatched():
            self.storage.owner.realize([self.storage])
            # In `f(x).numpy()`, the placeholder is gone before its method is called.
            if (x := self.placeholder()) is None:
                x = self.real().as_subclass(self._cls)
        return getattr(x, name)(*args, **kwargs)


def alias_of(x: object) -> Alias | None:
    return getattr(x, ALIAS, None) if isinstance(x, torch.Tensor) else None


def _dispatch(op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs an op that the recorder did not see, such as one in TorchScript or on another thread."""

    def real(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(real, x))
        return alias.real() if (alias := alias_of(x)) else x

    with torch_tensors.functions_unwatched():
        result = op(*real(args), **{name: real(x) for name, x in (kwargs or {}).items()})
        if torch.Tag.inplace_view in op.tags and (alias := alias_of(args[0])):
            if not torch_tensors.shares_storage(result, alias.storage.memory):
                raise RuntimeError(torch_tensors.NO_ADDRESS)
            alias.view = View(layout_of(result), result.storage_offset())
            torch_tensors.move_like(args[0], result)
        return torch_tensors.as_caller_expects(op, result, sys._getframe().f_back)


class Owner:
    """Makes the placeholders of one call, and turns them into tensors."""

    home: Home | None = None
    """Once the call has met a tensor on a GPU."""

    def __init__(self, fill: Fill) -> None:
        self._fill = fill
        self.lock = threading.RLock()  # for threads that the user's code hands a placeholder to
        self._placeholders: list[weakref.ref[torch.Tensor]] = []
        self._next_sweep = 1024

    def placeholder(
        self, storage: Storage, view: View, cls: type[torch.Tensor] = torch.Tensor
    ) -> torch.Tensor:
        x = hollow(cls, *view.facts)
        alias = Alias(x, storage, view)
        call, reference = alias.call_realized, alias.placeholder
        own: dict[str, Any] = {name: MethodType(call, name) for name in _NEEDING_MEMORY}
        own[ALIAS], own["__torch_dispatch__"] = alias, _dispatch
        own["as_subclass"], own["requires_grad_"] = alias.as_subclass, alias.requires_grad_
        x.__dict__ = own
        storage.placeholders.append(reference)
        self._placeholders.append(reference)
        if len(self._placeholders) > self._next_sweep:
            self._placeholders = [own for own in self._placeholders if own() is not None]
            self._next_sweep = 1024 + 2 * len(self._placeholders)
        return x

    def live_storages(self) -> list[Storage]:
        """Those that the user's code can still reach."""
        storages: dict[Storage, None] = {}
        for reference in self._placeholders:
            if alias := getattr(reference(), ALIAS, None):
                if alias.placeholder is not reference:
                    raise TorchloomError(_COPIED_ATTRIBUTES)
                storages[alias.storage] = None
        return list(storages)

    def compute(self, storages: Sequence[Storage]) -> None:
        """Gives them their memory."""
        with self.lock:
            wanted = [x for x in storages if x.memory is None]
            with self.at_home() if wanted else _ANYWHERE:
                jobs = [(x, _memory_for(x)) for x in wanted]
                self._fill([(x.node, Buffer.of(memory, x.layout)) for x, memory in jobs])
            for storage, memory in jobs:
                storage.memory = memory

    def at_home(self) -> AbstractContextManager[None]:
        """A context for computing."""
        return self.home.visited() if self.home else _ANYWHERE

    def realize(self, storages: Sequence[Storage]) -> None:
        """Turns all of their placeholders into ordinary tensors."""
        with self.lock:
            self.compute(storages)
            for storage in storages:
                _realize(storage)


def _realize(storage: Storage) -> None:
    is_inference = storage.is_inference
    if is_inference != torch.is_inference_mode_enabled() or not (
        is_inference or torch.is_grad_enabled()
    ):
        with torch.inference_mode(is_inference):  # Autograd notes the mode in which a view is made.
            return _realize(storage)
    live: list[Any] = [x for own in storage.placeholders if hasattr(x := own(), ALIAS)]
    # One that is no view takes the memory itself. It goes last, as the others' base.
    is_base = bool(live) and live[0] is storage.placeholders[0]()
    bases: dict[int, torch.Tensor] = {}
    for x in reversed(live[is_base:]):
        alias = getattr(x, ALIAS)
        _become(x, alias.real() if alias.detached is None else _detached(alias, bases))
    if is_base:
        _become(live[0], _base(storage, getattr(live[0], ALIAS).view))


def _detached(alias: Alias, bases: dict[int, torch.Tensor]) -> torch.Tensor:
    """A result of `detach` is the base of its own views. A gradient reaches no others."""
    assert alias.detached is not None
    if (key := id(alias.detached)) not in bases:
        first = alias_of(alias.detached())
        bases[key] = (first.real() if first else alias.storage.memory).detach()
    if alias.placeholder is alias.detached:
        return bases[key]
    return bases[key].as_strided(alias.view.shape, alias.view.strides, alias.view.offset)


def _memory_for(storage: Storage) -> torch.Tensor:
    layout = storage.layout
    if storage.is_inference == torch.is_inference_mode_enabled():
        if layout.gpu != CPU:
            return layout.empty()
        return new_tensor(torch, layout.shape, layout.strides, layout.dtype)  # type: ignore[no-any-return]
    with torch.inference_mode(storage.is_inference):
        return _memory_for(storage)


def _base(storage: Storage, view: View) -> Any:
    memory, storage.memory = storage.memory, storage.memory.detach()
    if view.layout is not storage.layout:
        memory.as_strided_(view.shape, view.strides, view.offset)
    return memory


def _become(placeholder: Any, tensor: torch.Tensor) -> None:
    torch_tensors.swap(placeholder, tensor)
    # Code in C++ may still hold what the placeholder was, which `tensor` now is.
    attributes = placeholder.__dict__
    tensor.__dict__ = {name: attributes.pop(name) for name in _OUR_ATTRIBUTES}
