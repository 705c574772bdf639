"""Lets a model see subclasses of `Tensor`, such as torchvision's masks, while it is traced.

A fake tensor cannot be given another class. So the model gets an empty instance of that class,
which stands in for the fake tensor, and is exchanged for it in each call of torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchloom.base.torch_internals import (
    outside_of_the_trace,
    patched,
    pytree,
    subclasses_override_functions,
)


def is_python_subclass(cls: Any) -> bool:
    """Whether it is a subclass of `Tensor` that only adds attributes and methods."""
    if not isinstance(cls, type) or not issubclass(cls, torch.Tensor):
        return False
    is_dense = cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_dense and cls is not torch.Tensor and not issubclass(cls, torch.nn.Parameter)


class StandIns(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the stand-in's id

    def traced(self, x: Any) -> Any:
        """The tensor that `x` stands in for, or else `x`."""
        return self._pairs[id(x)][1] if id(x) in self._pairs else x

    @contextmanager
    def for_subclasses(self) -> Iterator[None]:
        with self, patched(torch.Tensor, "as_subclass", self._as_subclass):
            yield

    def _as_subclass(self, original: Any, x: torch.Tensor, cls: type) -> Any:
        if cls is torch.Tensor:
            return self.traced(x)
        with outside_of_the_trace():
            stand_in = original(torch.empty(0, device="meta"), cls)
        self._pairs[id(stand_in)] = stand_in, self.traced(x)
        return stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = pytree.tree_leaves((args, kwargs)) if self._pairs else ()
        if not (stand_ins := [x for x in leaves if id(x) in self._pairs]):
            return func(*args, **kwargs)
        # Eager calls their `__torch_function__`, which a mode preempts.
        if subclasses_override_functions():
            classes: Any = tuple(dict.fromkeys(map(type, stand_ins)))
            with self:
                for cls in classes:
                    result = cls.__torch_function__(func, classes, args, kwargs)
                    if result is not NotImplemented:
                        return result
            raise TypeError(f"no __torch_function__ of {classes} implements {func.__name__}")
        traced_args, traced_kwargs = pytree.tree_map(self.traced, (args, kwargs))
        result = func(*traced_args, **traced_kwargs)
        return next((x for x in stand_ins if self.traced(x) is result), result)
