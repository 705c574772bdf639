"""Shows on a terminal what a long compile is doing."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 3.0
_ERASE_LINE = "\r\x1b[K"

Announce = Callable[[str], None]


@contextmanager
def progress() -> Iterator[Announce]:
    """Gives a function to call with the name of each step as it begins."""
    steps, start, done = ["starting"], time.monotonic(), threading.Event()

    def show() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        while not done.is_set():
            line = (
                f"torchloom: step {len(steps) - 1}, {steps[-1]} ({time.monotonic() - start:.0f} s)"
            )
            print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)
            done.wait(0.25)
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=show, daemon=True)
    if sys.stderr and sys.stderr.isatty():
        ticker.start()
    try:
        yield steps.append
    finally:
        done.set()
        if ticker.is_alive():
            ticker.join()
