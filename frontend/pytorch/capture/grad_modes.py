"""Refuses gradients for a model that computes something else when it needs them.

A program's values come from a trace without autograd, and its gradients from one with it.
"""

import inspect
import traceback
from collections.abc import Callable
from itertools import takewhile, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.torch_internals import pytree
from torchloom.frontend.pytorch.capture.tracing import is_models_own
from torchloom.frontend.pytorch.terms import Place

_FLAGS = {"requires_grad", "is_grad_enabled", "grad_fn", "is_leaf"}
_DEPENDS = (
    "what the model computes depends on requires_grad or on torch.is_grad_enabled(), but a program "
    'has one forward pass; remove that branch, or use torch.compile(model, backend="torchloom")'
)


class _Calls(TorchFunctionMode):
    """Lists the model's calls that give tensors, and notices code that names a flag."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.places: list[Place] = []
        self.may_read_flags = False

    def run(self, model: Callable[[Any], Any], inputs: Any) -> Any:
        with self:
            return model(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        within = takewhile(lambda frame: frame.f_code is not _Calls.run.__code__, stack)
        own = [frame for frame in within if is_models_own(frame.f_code.co_filename)]
        self.may_read_flags |= any(_FLAGS.intersection(frame.f_code.co_names) for frame in own)
        if own and pytree.tree_any_only(Tensor, lambda _: True, result):
            options = pytree.tree_map_only(Tensor, lambda _: "tensor", (args, kwargs))
            self.calls.append(f"{getattr(func, '__name__', func)}{options}")
            self.places.append((own[0].f_code.co_filename, own[0].f_lineno))
        return result


def run_alike_in_both_modes(model: Callable[[Any], Any], inputs: Any) -> Any:
    """The model's result under autograd, unless it would make other calls without."""
    result = (tracked := _Calls()).run(model, inputs)
    if tracked.may_read_flags:
        with torch.no_grad():
            (plain := _Calls()).run(model, pytree.tree_map_only(Tensor, Tensor.detach, inputs))
        for n, (one, other) in enumerate(zip_longest(tracked.calls, plain.calls)):
            if one != other:
                raise CompileError(Diagnostic(_DEPENDS, *(tracked if one else plain).places[n]))
    return result
