"""Lets Ctrl-C end a wait for LLVM, which itself cannot be stopped."""

import atexit
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
_THREAD_NAME = "torchloom LLVM"


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` on its own thread. After Ctrl-C the caller returns and the thread runs on."""

    @wraps(function)
    def waiting(*args: P.args, **kwargs: P.kwargs) -> T:
        return map_on_threads(lambda _: function(*args, **kwargs), [None], 1)[0]

    return waiting


def map_on_threads(function: Callable[[S], T], items: Sequence[S], threads: int) -> list[T]:
    """After Ctrl-C or an error the caller returns, and the threads start on no further item."""
    outcomes = [Future[T]() for _ in items]
    pending = deque(zip(items, outcomes))

    def work() -> None:
        with suppress(IndexError):  # None is left.
            while True:
                item, outcome = pending.popleft()
                try:
                    outcome.set_result(function(item))
                except BaseException as error:
                    outcome.set_exception(error)

    try:
        for _ in range(min(threads, len(items))):
            threading.Thread(target=work, name=_THREAD_NAME, daemon=True).start()
        return [outcome.result() for outcome in outcomes]
    finally:
        pending.clear()


@atexit.register
def _wait_for_llvm() -> None:
    """Joins LLVM's threads, since a normal exit destroys the globals that they use.

    An exit by Ctrl-C destroys nothing, so it need not wait.
    """
    if getattr(sys, "last_type", None) is not KeyboardInterrupt:
        for thread in threading.enumerate():
            if thread.name == _THREAD_NAME:
                thread.join()
