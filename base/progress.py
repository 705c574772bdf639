"""Shows on a terminal what a long compile is doing."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

_QUIET_SECONDS = 3.0
_REFRESH_SECONDS = 0.25

Announce = Callable[[str], None]


@contextmanager
def progress() -> Iterator[Announce]:
    """Gives a function to call with the name of each step as it begins."""
    # Loading a saved program may compile it, in an install that lacks tqdm.
    if not (sys.stderr and sys.stderr.isatty() and find_spec("tqdm")):
        yield lambda step: None
        return
    steps, done, bar = ["starting"], threading.Event(), _create_bar()

    def refresh() -> None:
        """tqdm draws only when it is updated, and one step may take most of the time."""
        while not done.wait(_REFRESH_SECONDS):
            bar.set_description_str(steps[-1], refresh=False)
            bar.update(len(steps) - 1 - bar.n)

    (thread := threading.Thread(target=refresh, daemon=True)).start()
    try:
        yield steps.append
    finally:
        done.set()
        thread.join()
        bar.close()


def meter(done: float, total: float) -> str:
    """A bar, for the name of a step whose length is known."""
    from tqdm import tqdm

    return tqdm.format_meter(done, total, 0, ascii=True, bar_format="|{bar:20}|")


def _create_bar() -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # The monitor is a thread that would outlive the compile.

    # tqdm's own lock would fix the start method of `multiprocessing` for the user's process.
    Bar.set_lock(threading.RLock())
    layout = "torchloom: step {n}, {desc} ({elapsed_s:.0f} s)"
    return Bar(desc="starting", bar_format=layout, delay=_QUIET_SECONDS, miniters=0, leave=False)
