"""Keeps Python's cycle collector from running while it would only find live objects."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 50


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the collector: importing and compiling make many objects, and a full scan is slow.

    Use it as a decorator on a function that holds IR. After a `with` inside the function, the
    collector would find the IR still alive and move it to an old generation. It would then stay
    until the next full scan, hundreds of compiles later.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    # If it is off, another thread paused it, and disabling it again could race with that thread's
    # `enable`.
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) - modules > _MANY_MODULES and not gc.get_freeze_count():
            # Imported objects stay alive. Move them to the oldest generation without scanning them.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
