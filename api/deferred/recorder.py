"""Watches every call of a torch function, and records it or lets it run."""

from collections.abc import Callable, Iterable
from functools import wraps
from time import perf_counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchloom.base import torch_tensors
from torchloom.deferred.layouts import LARGE, Eager
from torchloom.deferred.placeholders import ALIAS, Storage
from torchloom.deferred.record import Record, current
from torchloom.deferred.rules import METADATA, RULES, STARTING_SMALL, Rule

_PLAIN = (torch.Tensor,)
_SCALARS = {int, float, bool, type(None), slice, torch.dtype}


def _survey(values: Iterable[Any], storages: list[Storage]) -> bool:
    """Collects the storages of placeholders, and tells whether another tensor is large."""
    is_large = False
    for x in values:
        if type(x) in _SCALARS:
            continue
        if isinstance(x, torch.Tensor):
            if (alias := getattr(x, ALIAS, None)) is not None:
                storages.append(alias.storage)
            elif type(count := x.numel()) is int and count >= LARGE:  # A tracer's is symbolic.
                is_large = True
        elif (type(x) is tuple or type(x) is list) and not _SCALARS.issuperset(map(type, x)):
            is_large |= _survey(x, storages)
    return is_large


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "?")
    return str(function.__self__.__name__ if name in ("__get__", "__set__") else name)


def stop() -> None:
    """Ends this thread's recording."""
    record, pictures, recorder = current.record, current.pictures, current.recorder
    current.record = current.recorder = current.idle_recorder = current.pictures = None
    if record:
        torch_tensors.remove_mode(recorder)
        with torch_tensors.functions_unwatched():
            pictures.realize()
            record.finish()


def stopping(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a way into Dynamo, which would trace the recorder, and cannot read a placeholder."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (record := current.record) and not (args and args[0] is None):
            record.ledger.ran_in_eager("the rest of the call", "it uses torch.compile", 0)
            stop()
        return function(*args, **kwargs)

    return wrapper


class Recorder(TorchFunctionMode):
    """PyTorch turns a mode off while it calls it, so the calls made from here are not watched."""

    calls = recorded = 0

    def __exit__(self, *error: object) -> None:
        torch_tensors.remove_mode(self)  # `stop` may have done so.

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls += 1
        if function in METADATA:
            return function(*args, **kwargs) if kwargs else function(*args)
        if (record := current.record) is None:
            return function(*args, **(kwargs or {}))
        if record.lent:
            record.take_back()
        if types and types != _PLAIN and torch_tensors.subclasses_override_functions():
            return self._on_subclasses(function, types, args, kwargs or {})
        storages: list[Storage] = []
        is_large = _survey((*args, *kwargs.values()) if kwargs else args, storages)
        if storages or is_large or function in STARTING_SMALL:
            rule, kwargs = RULES.get(function), kwargs or {}
            if storages or (rule and rule.starts(is_large, args, kwargs)):
                return self._record(record, rule, function, args, kwargs, storages)
            if is_large and not (rule and rule.is_free):
                reason = "its input is in memory already" if rule else "it has no rule"
                return self._run(reason, function, args, kwargs, storages)
        return function(*args, **kwargs) if kwargs else function(*args)

    def _record(
        self,
        record: Record,
        rule: Rule | None,
        function: Any,
        args: Any,
        kwargs: Any,
        storages: list[Storage],
    ) -> Any:
        # An op that we did not see may have computed some.
        if computed := [x for x in storages if x.memory is not None]:
            self._realize(computed)
            return self.__torch_function__(function, (), args, kwargs)
        try:
            if rule is None:
                raise Eager("it has no rule, or it needs the elements")
            if reason := record.obstacle():
                raise Eager(reason)
            self.recorded += 1
            return rule.record(record, *args, **kwargs)
        except Eager as error:
            reason = str(error)
        except (TypeError, ValueError, IndexError, OverflowError):
            # A rule changes nothing until its last step. Eager says what is wrong, if anything.
            reason = "its rule does not take these arguments"
        return self._run(reason, function, args, kwargs, storages)

    def _run(
        self, reason: str, function: Any, args: Any, kwargs: Any, storages: list[Storage]
    ) -> Any:
        self._realize(storages)
        start = perf_counter()
        result = function(*args, **kwargs)
        if record := current.record:
            record.ledger.ran_in_eager(_name_of(function), reason, perf_counter() - start)
        return result

    def _realize(self, storages: list[Storage]) -> None:
        if storages:
            with torch_tensors.functions_unwatched(), torch_tensors.ops_unwatched():
                for storage in dict.fromkeys(storages):
                    storage.owner.realize([storage])

    def _on_subclasses(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        storages: list[Storage] = []
        with torch_tensors.functions_unwatched():
            is_large = _survey((*args, *kwargs.values()), storages)
        if not (storages or is_large):
            return function(*args, **kwargs)
        if len(classes := set(types) - {torch.Tensor}) == 1 and torch_tensors.is_transparent(
            *classes
        ):
            # The class calls the function again, for plain tensors, and wraps what that gives.
            with self:
                result = classes.pop().__torch_function__(function, types, args, kwargs)
            if result is not NotImplemented:
                return result
        return self._run("a subclass of Tensor handles it", function, args, kwargs, storages)
