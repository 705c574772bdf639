"""Keeps Python's cycle collector from running while it would only find live objects."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 50


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing and compiling make many objects, and each full scan walks all of torch too.

    Decorate a function that holds IR. After a `with` inside it the collector would find the IR
    alive and age it, and old garbage piles up until the next full scan, hundreds of compiles later.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    if was_enabled:  # Otherwise another thread may be about to enable it for good.
        gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) - modules > _MANY_MODULES and not gc.get_freeze_count():
            # What was imported lives on. This makes it old at once, without two scans on the way.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
