"""Lets Ctrl-C end a wait for LLVM, which itself cannot be stopped."""

import atexit
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_THREAD_NAME = "torchloom LLVM"


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` on its own thread. After Ctrl-C the caller returns and the thread runs on."""

    @wraps(function)
    def waiting(*args: P.args, **kwargs: P.kwargs) -> T:
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(function(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, name=_THREAD_NAME, daemon=True).start()
        return outcome.result()

    return waiting


@atexit.register
def _wait_for_llvm() -> None:
    """Joins LLVM's threads, since a normal exit destroys the globals that they use.

    An exit by Ctrl-C destroys nothing, so it need not wait.
    """
    if getattr(sys, "last_type", None) is not KeyboardInterrupt:
        for thread in threading.enumerate():
            if thread.name == _THREAD_NAME:
                thread.join()
