"""Replaces a function of a library for the thread that is capturing a model, and for no other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original function, and then the arguments of each call."""
    original, is_own, thread = getattr(owner, name), name in vars(owner), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)
