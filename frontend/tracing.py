"""Runs the user's Python under export: notes its lines, and decides its branches on constants."""

import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchloom.errors import CompileError, Diagnostic
from torchloom.frontend.autocast import GpuResizesInFloat32
from torchloom.frontend.constants import Constants
from torchloom.frontend.eager_layouts import EagerLayouts
from torchloom.frontend.symbolic_grids import SymbolicGrids
from torchloom.frontend.symbolic_pools import SymbolicPools
from torchloom.frontend.terms import Place, as_stack_trace, line_in
from torchloom.frontend.torchscript import ScriptedSizes
from torchloom.torch_internals import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    current_shapes,
    current_tracer,
    is_fake,
)

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")
_DECISIONS = {"__bool__", "is_nonzero", "equal", "allclose"}
_READS = _DECISIONS | {"item", "tolist", "__int__", "__index__", "__float__"}
_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|iadd|isub|imul|idiv|itruediv|ifloordiv)__")

_DATA_DEPENDENT = "the model's control flow depends on the values in an input; use torch.where"
TRAINING_ADVICE = "which a program never does: is it in training mode? Call .eval()"
MODIFIES_OTHERS = f"the model modifies a tensor that it refers to, {TRAINING_ADVICE}"


def _is_users(file: str) -> bool:
    return file in ("<stdin>", "<string>") or not file.startswith(_LIBRARIES)


def definition_line(model: Any) -> Place | None:
    """Where a function or a module's `forward` starts, if it is the user's."""
    while isinstance(model, partial):
        model = model.func
    if not inspect.isroutine(model):
        model = getattr(model, "forward", None) or type(model).__call__
    code = getattr(inspect.unwrap(model), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and _is_users(code.co_filename) else None


def guard_line(guard: Any) -> Place | None:
    """Where the model, or an op that it called, asked about a size."""
    asker = guard.sloc.framework_loc
    if isinstance(asker, traceback.FrameSummary) and _is_users(asker.filename):
        return asker.filename, asker.lineno or 0
    return line_in(guard.sloc.maybe_user_loc)


def users_frame(frames: Iterable[tuple[Any, int]]) -> Place | None:
    """The innermost of `frames`, which are given innermost first, that is the model's own code."""
    for frame, line in frames:
        if frame.f_code is TracedModel.forward.__code__:
            break
        if _is_users(frame.f_code.co_filename):
            return frame.f_code.co_filename, line
    return None


def _current_line() -> Place | None:
    return users_frame(traceback.walk_stack(inspect.currentframe()))


@dataclass
class Trace:
    """What export has found so far, which explains a failure. `names` are the parameters'."""

    names: Sequence[str] = ()
    graph: torch.fx.Graph | None = None
    shapes: ShapeEnv | None = None


class _SourceLines(TorchFunctionMode):
    """Marks new nodes and guards with the user's line. Export records only `forward` methods."""

    def __init__(self, shapes: ShapeEnv | None) -> None:
        super().__init__()
        self.guards = shapes.guards if shapes else []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = len(self.guards)
        result = func(*args, **kwargs or {})
        tracer = current_tracer()
        if tracer is not None and (place := _current_line()):
            stack_trace = as_stack_trace(place)
            self.guards[before:] = [
                guard._replace(sloc=replace(guard.sloc, maybe_user_loc=stack_trace))
                for guard in self.guards[before:]
            ]
            for node in reversed(tracer.graph.nodes):
                if node.op == "placeholder" or node.meta.get("is_placed"):
                    break
                node.meta |= {"is_placed": True, "stack_trace": stack_trace}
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
                raise CompileError(Diagnostic(_DATA_DEPENDENT, *_current_line() or ()))
        return func(*args, **kwargs or {})


class _NoOutsideWrites(TorchFunctionMode):
    """Export would really run `count += 1` on a global or enclosed tensor, before refusing it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__ and not is_fake(args[0]):  # type: ignore[attr-defined]
            return args[0].detach()  # Export loses track of such a tensor's `.data`.
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = args and _IN_PLACE.fullmatch(name) and name != "requires_grad_"
        written = args[0] if is_in_place else kwargs.get("out")
        if isinstance(written, torch.Tensor) and not is_fake(written):
            raise CompileError(Diagnostic(MODIFIES_OTHERS, *_current_line() or ()))
        return func(*args, **kwargs)


class TracedModel(torch.nn.Module):
    """Any callable, as the module with positional parameters that export wants.

    With `keywords`, the arguments are passed on under those names.
    """

    def __init__(self, model: Callable[..., Any], keywords: Sequence[str], trace: Trace) -> None:
        super().__init__()
        self.model, self.keywords, self.trace = model, keywords, trace
        real = self._state()
        # Export replaces every tensor that it finds on a module, but does not look in closures.
        self.real_state = lambda: real

    def _state(self) -> dict[str, torch.Tensor]:
        return dict([*self.named_parameters(), *self.named_buffers()])

    def forward(self, *args: Any) -> Any:
        trace, tracer, real = self.trace, current_tracer(), self.real_state()  # type: ignore[no-untyped-call]
        trace.graph, trace.shapes = tracer.graph, current_shapes()
        state = ((x, real[name]) for name, x in self._state().items() if name in real)
        reads = _ConstantReads(Constants(tracer, state))
        with (
            _SourceLines(trace.shapes),
            reads,
            _NoOutsideWrites(),
            EagerLayouts(),
            ScriptedSizes(),
            SymbolicGrids(),
            SymbolicPools(),
            GpuResizesInFloat32(),
        ):
            try:
                if self.keywords:
                    return self.model(**dict(zip(self.keywords, args)))
                return self.model(*args)
            except GuardOnDataDependentSymNode as error:  # Export would print its whole graph.
                place = users_frame(list(traceback.walk_tb(error.__traceback__))[::-1])
                fault = (
                    "the model's control flow, or an int() or float(), depends on the values in an "
                    "input; use torch.where, .item() or torch._check"
                )
                raise CompileError(Diagnostic(fault, *place or ())) from None
