"""Runs the user's Python under export: notes its lines, and decides its branches on constants."""

import inspect
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from torchloom.errors import CompileError, Diagnostic
from torchloom.frontend.autocast import GpuResizesInFloat32
from torchloom.frontend.constants import Constants
from torchloom.frontend.layouts import EagerLayouts
from torchloom.frontend.symbolic_grids import SymbolicGrids
from torchloom.frontend.symbolic_pools import SymbolicPools

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")
_DECISIONS = {"__bool__", "is_nonzero", "equal", "allclose"}
_READS = _DECISIONS | {"item", "tolist", "__int__", "__index__", "__float__"}

DATA_DEPENDENT = "the model's control flow depends on the values in an input; use torch.where"
TRAINING_ADVICE = "which a program never does: is it in training mode? Call .eval()"


def users_frame(frames: Iterable[tuple[Any, int]]) -> tuple[str, int] | None:
    """The innermost of `frames`, which are given innermost first, that is the model's own code."""
    for frame, line in frames:
        if frame.f_code is TracedModel.forward.__code__:
            break
        name = frame.f_code.co_filename
        if name in ("<stdin>", "<string>") or not name.startswith(_LIBRARIES):
            return name, line
    return None


def _current_line() -> tuple[str, int] | None:
    return users_frame(traceback.walk_stack(inspect.currentframe()))


class _SourceLines(TorchFunctionMode):
    """Marks each new node with the user's line. Export itself records only `forward` methods."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        mode = get_proxy_mode()
        if mode is not None and (place := _current_line()):
            for node in reversed(mode.tracer.graph.nodes):
                if node.op == "placeholder" or node.meta.get("is_placed"):
                    break
                node.meta |= {
                    "is_placed": True,
                    "stack_trace": 'File "{}", line {}, in'.format(*place),
                }
        return result


class _ConstantReads(TorchFunctionMode):
    """Gives Python the real values of constant tensors, which export treats as unknown data."""

    def __init__(self, constants: Constants) -> None:
        super().__init__()
        self.constants = constants

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        if name in _READS:
            if (value := self.constants.call(func, *args, **kwargs or {})) is not NotImplemented:
                return value
            if name in _DECISIONS:
                raise CompileError(Diagnostic(DATA_DEPENDENT, *_current_line() or ()))
        return func(*args, **kwargs or {})


class TracedModel(torch.nn.Module):
    """Any callable, as the module with positional parameters that export wants.

    With `keywords`, the arguments are passed on under those names.
    """

    def __init__(self, model: Callable[..., Any], keywords: Sequence[str] = ()) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords
        real = self._state()
        # Export replaces every tensor that it finds on a module, but does not look in closures.
        self.real_state = lambda: real

    def _state(self) -> dict[str, torch.Tensor]:
        return dict([*self.named_parameters(), *self.named_buffers()])

    def forward(self, *args: Any) -> Any:
        mode, real = get_proxy_mode(), self.real_state()  # type: ignore[no-untyped-call]
        assert mode is not None
        state = ((x, real[name]) for name, x in self._state().items() if name in real)
        reads = _ConstantReads(Constants(mode.tracer, state))
        with (
            _SourceLines(),
            reads,
            EagerLayouts(),
            SymbolicGrids(),
            SymbolicPools(),
            GpuResizesInFloat32(),
        ):
            return (
                self.model(**dict(zip(self.keywords, args))) if self.keywords else self.model(*args)
            )
