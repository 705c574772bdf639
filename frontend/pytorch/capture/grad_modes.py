"""Refuses gradients for a model that computes something else when it needs them.

A program's values come from a trace without autograd, and its gradients from one with it.
"""

import inspect
import traceback
from collections.abc import Callable
from itertools import takewhile, zip_longest
from types import CodeType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.torch_internals import patched, pytree, statically_known_true
from torchloom.frontend.pytorch.capture.python_state import Snapshot
from torchloom.frontend.pytorch.capture.tracing import asking_frame, is_models_own
from torchloom.frontend.pytorch.terms import Place

_FLAGS = {"requires_grad", "is_grad_enabled", "grad_fn", "is_leaf"}
_VIEWS = Tensor.expand, Tensor.expand_as, Tensor.view, Tensor.view_as
_DEPENDS = (
    "what the model computes depends on requires_grad or on torch.is_grad_enabled(), but a program "
    'has one forward pass; remove that branch, or use torch.compile(model, backend="torchloom")'
)


def _names_a_flag(code: CodeType) -> bool:
    return not _FLAGS.isdisjoint(x for x in code.co_names + code.co_consts if isinstance(x, str))


def _described(x: Any) -> Any:
    """Only a plain value is spelled out, as text would fix a dynamic size or float."""
    if isinstance(x, slice):
        return [_described(end) for end in (x.start, x.stop, x.step)]
    return x if type(x) in (bool, int, float, str, NoneType, torch.dtype) else "traced"


def _is_idle_view(func: Any, args: Any, result: Any) -> bool:
    """Whether the call gives the same elements, in the same memory and shape."""
    if func not in _VIEWS or (result.dtype, result.dim()) != (args[0].dtype, args[0].dim()):
        return False
    return all(statically_known_true(a == b) for a, b in zip(result.shape, args[0].shape))


class _Calls(TorchFunctionMode):
    """Lists the model's calls that give tensors, and notices code that names a flag."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.places: list[Place] = []
        self.may_read_flags = False

    def run(self, model: Callable[[Any], Any], inputs: Any) -> Any:
        with self, patched(torch, "is_grad_enabled", self._answer):
            return model(inputs)

    def _answer(self, is_grad_enabled: Callable[[], bool]) -> bool:
        """No torch function mode sees this call."""
        self.may_read_flags |= asking_frame(__file__) is not None
        return is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        within = list(takewhile(lambda frame: frame.f_code is not _Calls.run.__code__, stack))
        own = [frame for frame in within if is_models_own(frame.f_code.co_filename)]
        self.may_read_flags |= any(_names_a_flag(frame.f_code) for frame in own)
        callers = {x.f_code.co_filename for x in takewhile(lambda x: x not in own, within)}
        # These change what is kept for the backward pass, but no value.
        is_dummy = checkpoint.__file__ in callers and func is torch.empty
        is_bookkeeping = func is Tensor.detach or is_dummy or _is_idle_view(func, args, result)
        if own and not is_bookkeeping and pytree.tree_any_only(Tensor, lambda _: True, result):
            options = list(map(_described, pytree.tree_leaves((args, kwargs or {}))))
            self.calls.append(f"{getattr(func, '__name__', func)}{options}")
            self.places.append((own[0].f_code.co_filename, own[0].f_lineno))
        return result


def run_alike_in_both_modes(model: Any, call: Callable[[Any], Any], inputs: Any) -> Any:
    """What `call` gets from the model under autograd, unless that makes other calls without."""
    before = Snapshot(model, lambda _: None)
    result = (tracked := _Calls()).run(call, inputs)
    if tracked.may_read_flags:
        before.restore()  # A model that found its cache filled would make fewer calls.
        with torch.no_grad():
            (plain := _Calls()).run(call, pytree.tree_map_only(Tensor, Tensor.detach, inputs))
        for n, (one, other) in enumerate(zip_longest(tracked.calls, plain.calls)):
            if one != other:
                raise CompileError(Diagnostic(_DEPENDS, *(tracked if one else plain).places[n]))
    return result
