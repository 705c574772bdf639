"""Wraps functions of other libraries while a call is recorded. A name that is absent is skipped."""

import sys
import threading
from functools import lru_cache
from typing import Any

from torchloom.base.torch_tensors import DYNAMO_ENTRIES
from torchloom.deferred import vision
from torchloom.deferred.record import flushing
from torchloom.deferred.recorder import stopping

_WRAPPED: list[Any] = [
    *vision.WRAPPED,
    *((*entry, stopping) for entry in DYNAMO_ENTRIES),
    *((module, "synchronize", flushing) for module in ("torch.cuda", "torch.accelerator")),
]
# The others are imported with one of these.
_MODULES = ("torch._dynamo", "torchvision", "torchvision.transforms.v2")


@lru_cache(1)
def _replacements(*are_imported: bool) -> list[tuple[dict[str, Any], str, Any, Any]]:
    """Each namespace and name, with what it holds and with the wrapper for that."""
    found = ((getattr(sys.modules.get(x), "__dict__", {}), y, wrap) for x, y, wrap in _WRAPPED)
    return [(own, name, own[name], wrap(own[name])) for own, name, wrap in found if name in own]


class _Wrappers:
    """A context in which the functions are wrapped. Several threads may be in it."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._replaced: list[tuple[dict[str, Any], str, Any, Any]] = []

    def __enter__(self) -> None:
        self._threads.add(threading.get_ident())
        if len(self._threads) == 1:
            self._replaced = _replacements(*map(sys.modules.__contains__, _MODULES))
        for namespace, name, original, wrapper in self._replaced:
            if namespace[name] is original:  # Anything else is someone else's replacement.
                namespace[name] = wrapper

    def __exit__(self, *error: object) -> None:
        self._threads.discard(threading.get_ident())
        for namespace, name, original, wrapper in () if self._threads else self._replaced:
            if namespace[name] is wrapper:
                namespace[name] = original


WRAPPERS = _Wrappers()
