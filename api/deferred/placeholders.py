"""Tensors that have sizes, strides and a dtype, but no elements yet.

A placeholder's class is `torch.Tensor` itself, or that of a `tv_tensor`, because transforms look
types up. When its elements are needed, the same object becomes an ordinary tensor. So it does not
matter where the user's code has put it.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torchloom.base import torch_tensors
from torchloom.deferred.layouts import Layout
from torchloom.deferred.nodes import Node
from torchloom.deferred.views import View
from torchloom.runtime.storages import new_tensor

Fill = Callable[[Sequence[tuple[Node, torch.Tensor]]], None]

ALIAS = "_torchloom_alias"
"""The attribute in which a placeholder keeps its `Alias`."""
# Methods that ask neither `__torch_function__` nor `__torch_dispatch__` on another thread.
_NEED_MEMORY = ("numpy", "tolist", "data_ptr", "untyped_storage")
_OUR_ATTRIBUTES = (ALIAS, "__torch_dispatch__", "as_subclass", *_NEED_MEMORY)


class Storage:
    """The memory that a placeholder shares with its views. `node` is what it holds by now."""

    __slots__ = ("aliases", "is_inference", "layout", "memory", "node", "owner")

    def __init__(self, owner: "Owner", node: Node, layout: Layout) -> None:
        self.owner, self.node, self.layout = owner, node, layout
        self.is_inference = torch.is_inference_mode_enabled()
        self.memory: torch.Tensor | None = None
        self.aliases: list[weakref.ref[torch.Tensor]] = []


class Alias:
    __slots__ = ("_node", "_whole", "storage", "tensor", "view")
    tensor: weakref.ref[torch.Tensor]

    def __init__(self, storage: Storage, view: View) -> None:
        self.storage, self.view = storage, view
        self._whole: Node | None = None

    def node(self) -> Node:
        if (node := self.storage.node) is not self._whole:
            self._whole = node
            for step in self.view.steps:
                node = step.read(node)
            self._node = node
        return self._node

    def move(self, view: View) -> None:
        """Changes the placeholder's sizes, as `unsqueeze_` does."""
        self.view, self._whole = view, None
        torch_tensors.swap(self.tensor(), _hollow(view, torch.Tensor))

    def real(self) -> torch.Tensor:
        """An ordinary view of the same elements."""
        self.storage.owner.compute([self.storage])
        assert self.storage.memory is not None
        layout = self.view.layout
        return self.storage.memory.as_strided(layout.shape, layout.strides, self.view.offset)

    def as_subclass(self, cls: type[torch.Tensor]) -> torch.Tensor:
        with torch_tensors.functions_unwatched():
            if self.storage.memory is None and torch_tensors.is_transparent(cls):
                return self.storage.owner.placeholder(self.storage, self.view, cls)
            return self.real().as_subclass(cls)

    def need_memory(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with torch_tensors.functions_unwatched():
            return getattr(self.real(), name)(*args, **kwargs)


def alias_of(x: object) -> Alias | None:
    return getattr(x, ALIAS, None) if isinstance(x, torch.Tensor) else None


def _hollow(view: View, cls: type[torch.Tensor]) -> torch.Tensor:
    layout = view.layout
    return torch_tensors.hollow(cls, layout.shape, layout.strides, view.offset, layout.dtype)


def _dispatch(op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs an op that the recording did not see, such as one in TorchScript or on another thread."""

    def real(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(real, x))
        return alias.real() if (alias := alias_of(x)) else x

    with torch_tensors.functions_unwatched():
        return op(*real(args), **{name: real(x) for name, x in (kwargs or {}).items()})


class Owner:
    """Makes the placeholders of one call, and turns them into tensors."""

    def __init__(self, fill: Fill, lock: Any) -> None:
        self._fill, self._lock = fill, lock
        self._placeholders: list[weakref.ref[torch.Tensor]] = []
        self._next_sweep = 1024

    def placeholder(
        self, storage: Storage, view: View, cls: type[torch.Tensor] = torch.Tensor
    ) -> torch.Tensor:
        x, alias = _hollow(view, cls), Alias(storage, view)
        attributes = x.__dict__
        attributes[ALIAS], attributes["__torch_dispatch__"] = alias, _dispatch
        attributes["as_subclass"] = alias.as_subclass
        need_memory = alias.need_memory
        for name in _NEED_MEMORY:
            attributes[name] = partial(need_memory, name)
        alias.tensor = reference = weakref.ref(x)
        storage.aliases.append(reference)
        self._placeholders.append(reference)
        if len(self._placeholders) > self._next_sweep:
            self._placeholders = [own for own in self._placeholders if own() is not None]
            self._next_sweep += len(self._placeholders)
        return x

    def live_storages(self) -> list[Storage]:
        """Those that the user's code can still reach."""
        aliases = (alias_of(reference()) for reference in self._placeholders)
        return list(dict.fromkeys(alias.storage for alias in aliases if alias))

    def compute(self, storages: Sequence[Storage]) -> None:
        """Gives them their memory."""
        with self._lock:
            for is_inference in (False, True):
                own = [x for x in storages if x.memory is None and x.is_inference == is_inference]
                if own and is_inference != torch.is_inference_mode_enabled():
                    with torch.inference_mode(is_inference):
                        self._compute(own)
                elif own:
                    self._compute(own)

    def _compute(self, storages: Sequence[Storage]) -> None:
        layouts = (storage.layout for storage in storages)
        memories = [new_tensor(torch, x.shape, x.strides, x.dtype) for x in layouts]
        self._fill([(storage.node, memory) for storage, memory in zip(storages, memories)])
        for storage, memory in zip(storages, memories):
            storage.memory = memory

    def realize(self, storages: Sequence[Storage]) -> None:
        """Turns all of their placeholders into ordinary tensors."""
        self.compute(storages)
        for storage in storages:
            # The first one owns the memory, and goes last so that the others can be views of it.
            for n, reference in reversed(list(enumerate(storage.aliases))):
                if alias := alias_of(x := reference()):
                    _become(x, alias.real() if n else _owner(storage, alias.view))


def _owner(storage: Storage, view: View) -> Any:
    memory: Any = storage.memory
    if view.layout is not storage.layout:
        memory.as_strided_(view.layout.shape, view.layout.strides)
    storage.memory = memory.detach()
    return memory


def _become(placeholder: Any, tensor: torch.Tensor) -> None:
    torch_tensors.swap(placeholder, tensor)
    # Code in C++ may still hold what the placeholder was, which `tensor` now is.
    attributes = placeholder.__dict__
    tensor.__dict__.update({name: attributes.pop(name) for name in _OUR_ATTRIBUTES})
