"""`accelerate`: a callable that does what another does, with its work on pixels compiled."""

import copy
import sys
from collections.abc import Callable
from functools import cache, reduce
from operator import attrgetter
from time import perf_counter
from types import MethodType
from typing import Any

import torch

from torchloom.base import torch_tensors
from torchloom.base.errors import CompileError
from torchloom.base.options import check_options
from torchloom.deferred.evaluation import Evaluator, Programs
from torchloom.deferred.ledger import Ledger
from torchloom.deferred.pillow import Pictures
from torchloom.deferred.record import Record, current
from torchloom.deferred.recorder import Recorder, stop
from torchloom.deferred.vision import works_only_in_kernels
from torchloom.deferred.wrappers import WRAPPERS

# Python looks these up on the class, so `__getattr__` cannot pass them on.
_SPECIAL_METHODS = (
    *("__len__", "__iter__", "__getitem__", "__setitem__", "__delitem__", "__contains__"),
    *("__add__", "__enter__", "__exit__"),
)
# These return their module, which must not lose its acceleration in `accelerate(m).eval()`.
_CHAINED_METHODS = {
    *("train", "eval", "to", "cpu", "cuda", "float", "double", "half", "bfloat16"),
    *("requires_grad_", "share_memory"),
}
# Passed on, these would make a copy or a pickle that is not accelerated.
_NOT_PASSED_ON = ("__deepcopy__", "__setstate__", "_torchloom")


def accelerate(fn: Callable[..., Any], *, threads: int | None = None) -> Any:
    """Gives a callable that is used as `fn` is, and gives the same results sooner.

    `fn` may be a transform, an image processor or any other callable. Its Python runs on every
    call, and only its work on pixels is compiled, for any image size. What cannot be compiled runs
    in eager. The result's `report()` tells which was which. `threads` defaults to as many as the
    process and PyTorch may use at the time of each call, which is one in a `DataLoader`'s worker.
    """
    if not callable(fn):
        raise CompileError(f"accelerate needs a callable, but got a {type(fn).__name__}")
    check_options("native", threads)
    if isinstance(fn, Accelerated):
        fn = fn.__wrapped__
    cls: type = type(fn)
    return _class_for(cls)(_Runner(fn, threads))


class _Runner:
    def __init__(self, fn: Callable[..., Any], threads: int | None) -> None:
        self.fn, self.threads, self.ledger = fn, threads, Ledger()
        self.programs = Programs(self.ledger)

    def call(self, args: Any, kwargs: Any) -> Any:
        if current.record is not None:
            return self.fn(*args, **kwargs)  # The call around this one records it.
        start, ledger = perf_counter(), self.ledger
        reason = torch_tensors.other_modes() or (ledger.pauses() and "it has too little to gain")
        try:
            return self.fn(*args, **kwargs) if reason else self._record(args, kwargs)
        finally:
            ledger.calls.add(seconds := perf_counter() - start)
            if reason:
                ledger.unwatched[reason].add(seconds)

    def _record(self, args: Any, kwargs: Any) -> Any:
        record = Record(Evaluator(self.programs, self.ledger, self.threads), self.ledger)
        pictures, recorder = Pictures(record), Recorder()
        try:
            current.record, current.pictures, current.recorder = record, pictures, recorder
            with WRAPPERS:
                if works_only_in_kernels(self.fn):
                    current.idle_recorder = recorder
                    return self.fn(*args, **kwargs)
                with recorder:
                    return self.fn(*args, **kwargs)
        finally:
            stop()
            self.ledger.watched(recorder.calls, recorder.recorded)


class Accelerated:
    """What `accelerate` gives. All attributes but `report` are those of the original."""

    __slots__ = ("__weakref__", "_torchloom")
    _torchloom: _Runner

    def __init__(self, runner: _Runner) -> None:
        object.__setattr__(self, "_torchloom", runner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch_tensors.is_tracing():
            return self._torchloom.fn(*args, **kwargs)
        return self._torchloom.call(args, kwargs)

    def report(self) -> str:
        """What was compiled, what was not and why, and where the time went, in this process."""
        return self._torchloom.ledger.report()

    @property
    def __wrapped__(self) -> Any:
        return self._torchloom.fn

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return self._torchloom.fn.__class__

    def __getattr__(self, name: str) -> Any:
        if name in _NOT_PASSED_ON:
            raise AttributeError(name)
        found = getattr(fn := self._torchloom.fn, name)
        if name in _CHAINED_METHODS and isinstance(fn, torch.nn.Module):
            return lambda *args, **kwargs: self if (x := found(*args, **kwargs)) is fn else x
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._torchloom.fn, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._torchloom.fn, name)

    def __dir__(self) -> list[str]:
        return [*dir(self._torchloom.fn), "report"]

    def __repr__(self) -> str:
        return f"accelerate({self._torchloom.fn!r})"

    def __copy__(self) -> Any:
        return accelerate(copy.copy(self._torchloom.fn), threads=self._torchloom.threads)

    def __prepare_scriptable__(self) -> Any:
        """TorchScript compiles this instead."""
        return self._torchloom.fn

    def __reduce_ex__(self, protocol: Any) -> Any:
        fn, threads = self._torchloom.fn, self._torchloom.threads
        if (name := getattr(fn, "__qualname__", None)) and _named(fn.__module__, name) is self:
            return name  # As a decorator, it has taken the function's name.
        return _restored, (fn, threads)


def _named(module: str, name: str) -> Any:
    return reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))


def _restored(fn: Callable[..., Any], threads: int | None) -> Any:
    """Pickles name this function."""
    return accelerate(fn, threads=threads)


def _passing_on(name: str) -> Any:
    return lambda self, *args: getattr(self.__wrapped__, name)(*args)


def _bound(self: Accelerated, instance: object, owner: object = None) -> Any:
    """In a class, it is a method if the original would be one."""
    bound = self.__wrapped__.__get__(instance, owner)
    is_method = isinstance(bound, MethodType) and bound.__func__ is self.__wrapped__
    return MethodType(self, bound.__self__) if is_method else self


class _ModuleName(str):
    """A class's `__module__` must be a string. Its instances show the original's."""

    def __get__(self, instance: Accelerated, owner: object = None) -> Any:
        return instance.__wrapped__.__module__


@cache
def _class_for(cls: type) -> type[Accelerated]:
    members = {name: _passing_on(name) for name in _SPECIAL_METHODS if hasattr(cls, name)}
    members["__doc__"] = property(attrgetter("__wrapped__.__doc__"))
    members["__module__"] = _ModuleName(__name__)
    if hasattr(cls, "__get__"):
        members["__get__"] = _bound
    return type(Accelerated.__name__, (Accelerated,), {"__slots__": (), **members})
