"""Runs the user's Python under export, records its lines, and decides its branches on constants."""

import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from torch.overrides import TorchFunctionMode

from torchloom.base import torch_internals
from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.torch_internals import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    current_shapes,
    current_tracer,
    is_fake,
    pytree,
    replaced,
    running_ops,
)
from torchloom.frontend.pytorch.autocast import GpuResizesInFloat32
from torchloom.frontend.pytorch.capture.arguments import Arguments
from torchloom.frontend.pytorch.capture.autograd import WithoutAutograd, running_autograd
from torchloom.frontend.pytorch.capture.broadcasts import BroadcastSlices
from torchloom.frontend.pytorch.capture.constants import Constants
from torchloom.frontend.pytorch.capture.containers import split
from torchloom.frontend.pytorch.capture.eager_layouts import EagerLayouts
from torchloom.frontend.pytorch.capture.findings import Findings
from torchloom.frontend.pytorch.capture.float_calls import following, in_the_graph
from torchloom.frontend.pytorch.capture.guards import recording_guards
from torchloom.frontend.pytorch.capture.joins import Joins
from torchloom.frontend.pytorch.capture.recorded_sizes import (
    RangesFromOps,
    keep_ops_that_only_gave_sizes,
)
from torchloom.frontend.pytorch.capture.routes import Route, steering
from torchloom.frontend.pytorch.capture.stand_ins import StandIns
from torchloom.frontend.pytorch.capture.symbolic_grids import SymbolicGrids
from torchloom.frontend.pytorch.capture.symbolic_others import SymbolicOthers
from torchloom.frontend.pytorch.capture.symbolic_pools import SymbolicPools
from torchloom.frontend.pytorch.capture.torchscript import ScriptedSizes
from torchloom.frontend.pytorch.capture.traced_floats import Floats, Plan
from torchloom.frontend.pytorch.capture.views import (
    EagerViews,
    GuardedSqueeze,
    IdleDropout,
    RecordedContiguous,
)
from torchloom.frontend.pytorch.capture.watcher import Watcher
from torchloom.frontend.pytorch.operators import function_name_of
from torchloom.frontend.pytorch.terms import Place, mark_new_nodes

_OURS = tuple(
    f"{x}{os.sep}" for x in (Path(__file__).parents[1], Path(torch_internals.__file__).parent)
)
_LIBRARIES = (*(os.path.dirname(x) + os.sep for x in (torch.__file__, sympy.__file__)), *_OURS, "<")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_DECISIONS = {"__bool__", "is_nonzero", "equal", "allclose"}
_READS = _DECISIONS | {"item", "tolist", "__int__", "__index__", "__float__"}
_COUNTING = {"unique", "unique_consecutive", "bincount"}  # Their sizes are read from the data.
_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|iadd|isub|imul|idiv|itruediv|ifloordiv)__")

_DATA_DEPENDENT = (
    "the model's control flow depends on the values in an input; use torch.cond or torch.where"
)
_NEEDS_VALUES = (
    "the model's control flow, or an int() or float(), depends on the values in an input; "
    "use torch.where, .item() or torch._check"
)
_UNTRACEABLE = (
    "PyTorch cannot trace {} with a size or a number that depends on data; "
    "it may help to state its range with torch._check"
)
_RANDOM_ADVICE = "which a program never draws; draw them outside it, and pass them in"
TRAINING_ADVICE = "which a program never does: is it in training mode? Call .eval()"
MODIFIES_OTHERS = f"the model modifies a tensor that it refers to, {TRAINING_ADVICE}"


@cache
def is_models_own(file: str) -> bool:
    """Whether the file is the user's code, or that of a library such as torchvision."""
    if file.startswith(_STANDARD_LIBRARY) and "-packages" not in file:
        return False
    return file in ("<stdin>", "<string>") or not file.startswith(_LIBRARIES)


def definition_line(model: Any) -> Place | None:
    """Where a function or a module's `forward` starts, if it is the user's."""
    while isinstance(model, partial):
        model = model.func
    if not inspect.isroutine(model):
        model = getattr(model, "forward", None) or type(model).__call__
    code = getattr(inspect.unwrap(model), "__code__", None)
    return (
        (code.co_filename, code.co_firstlineno)
        if code and is_models_own(code.co_filename)
        else None
    )


def users_frame(frames: Iterable[tuple[Any, int]]) -> Place | None:
    """The innermost of `frames`, which are given innermost first, that is the model's own code."""
    for frame, line in frames:
        if frame.f_code is TracedModel.forward.__code__:
            break
        if is_models_own(frame.f_code.co_filename):
            return frame.f_code.co_filename, line
    return None


def _current_line() -> Place | None:
    return users_frame(traceback.walk_stack(inspect.currentframe()))


def asking_frame(hook: str) -> FrameType | None:
    """The model's frame, if that has directly called a patch whose code is in the file `hook`."""
    between = (hook, torch_internals.__file__, "<frozen abc>")
    frames = islice(traceback.walk_stack(inspect.currentframe()), 1, None)
    frame = next(x for x, _ in frames if x.f_code.co_filename not in between)
    return frame if is_models_own(frame.f_code.co_filename) else None


def floats_for(plan: Plan) -> Floats:
    return Floats(plan, _current_line, is_models_own)


@dataclass
class Trace:
    """What export has found so far, kept to explain a failure. `names` are the parameters'."""

    names: Sequence[str] = ()
    graph: torch.fx.Graph | None = None
    shapes: ShapeEnv | None = None
    findings: Findings = field(default_factory=Findings)
    route: Route = field(default_factory=Route)
    plan: Plan = field(default_factory=Plan)  # to start from
    joins: Joins = field(default_factory=lambda: Joins({}))
    codes: Mapping[CodeType, dict[str, Any]] = field(default_factory=dict)  # that ran, with globals
    is_finished: bool = False  # The model has returned.


class _SourceLines(TorchFunctionMode):
    """Marks new nodes with the user's line. Export records only those of `forward` methods."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (tracer := current_tracer()) is None or not (place := _current_line()):
            return func(*args, **kwargs or {})
        with replaced(tracer, "record_stack_traces", False):  # They take a tenth of the time.
            result = func(*args, **kwargs or {})
        mark_new_nodes(tracer.graph, place)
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
            if op := self.constants.random_source(*args):
                message = f"the model's control flow or sizes depend on random numbers ({op})"
                raise CompileError(
                    Diagnostic(f"{message}, {_RANDOM_ADVICE}", *_current_line() or ())
                )
            if name in _DECISIONS:
                raise CompileError(Diagnostic(_DATA_DEPENDENT, *_current_line() or ()))
        if name in _COUNTING:
            value = self.constants.call(func, *args, **kwargs or {})
            if value is not NotImplemented:
                return pytree.tree_map(torch.clone, value)  # The model may write to a traced copy.
        return self.constants.trace_or_call(func, *args, **kwargs or {})


class _NoOutsideWrites(TorchFunctionMode):
    """Refuses a write to a global or captured tensor. Export would perform it before refusing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # Export loses track of a tensor's `.data`.
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = args and _IN_PLACE.fullmatch(name) and name != "requires_grad_"
        written = args[0] if is_in_place else kwargs.get("out")
        if isinstance(written, torch.Tensor) and not is_fake(written):
            raise CompileError(Diagnostic(MODIFIES_OTHERS, *_current_line() or ()))
        return func(*args, **kwargs)


@contextmanager
def _entered(modes: Iterable[TorchFunctionMode]) -> Iterator[None]:
    """Python allows only twenty in one `with`."""
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        yield


class TracedModel(torch.nn.Module):
    """Any callable, as the module with positional parameters and plain nests that export wants."""

    def __init__(
        self,
        model: Callable[..., Any],
        arguments: Arguments,
        trace: Trace,
        watcher: Watcher,
        floats: Floats,
    ) -> None:
        super().__init__()
        self.model = model
        given = arguments, trace, watcher, floats, self._state()
        # Export replaces every tensor that it finds on a module, but does not look in closures.
        self.given = lambda: given

    def _state(self) -> dict[str, torch.Tensor]:
        return dict([*self.named_parameters(), *self.named_buffers()])

    def forward(self, *args: Any) -> Any:
        arguments, trace, watcher, floats, real = self.given()  # type: ignore[no-untyped-call]
        tracer, findings, stand_ins = current_tracer(), trace.findings, StandIns()
        trace.graph, trace.shapes = tracer.graph, current_shapes()
        state = ((x, real[name]) for name, x in self._state().items() if name in real)
        leaves = floats.among(pytree.tree_leaves(args), arguments.floats)
        findings.floats = floats.findings
        modes = (
            _SourceLines(),
            RangesFromOps(findings.ranges_from_ops, trace.shapes),
            _ConstantReads(Constants(tracer, state)),
            _NoOutsideWrites(),
            RecordedContiguous(),
            EagerViews(),
            GuardedSqueeze(),
            IdleDropout(),
            EagerLayouts(),
            ScriptedSizes(),
            SymbolicGrids(),
            SymbolicPools(),
            SymbolicOthers(),
            BroadcastSlices(),
            GpuResizesInFloat32(),
        )
        with (
            running_autograd(_current_line)
            if arguments.has_autograd
            else WithoutAutograd() as autograd,
            recording_guards(
                findings.guards,
                findings.guards_of_ops,
                trace.shapes,
                _current_line,
                is_model=True,
                is_generic=trace.route.is_generic,
            ) as recording,
            steering(trace.route, recording, _current_line),
            _entered(modes),
            following(floats),
            stand_ins.for_subclasses(),
        ):
            for n in arguments.requiring_gradients if arguments.has_autograd else ():
                leaves[n].requires_grad_()
            named = dict(zip(arguments.names, arguments.for_the_model(leaves)))
            with trace.joins.joining(recording, watcher.functions), watcher.watching():
                result = self._call(named, arguments.are_keywords)
            result, findings.result = split(result, stand_ins.traced)
            result = autograd.detached(in_the_graph(result))
        keep_ops_that_only_gave_sizes(tracer, result)
        findings.answers, trace.is_finished = list(trace.route.answers), True
        return result

    def _call(self, named: dict[str, Any], are_keywords: bool) -> Any:
        try:
            return self.model(**named) if are_keywords else self.model(*named.values())
        except GuardOnDataDependentSymNode as error:  # Export would print its whole graph.
            frames = list(traceback.walk_tb(error.__traceback__))
            ops = [
                x
                for x in map(function_name_of, running_ops(x for x, _ in frames))
                if x not in _READS
            ]
            message = _UNTRACEABLE.format(ops[0]) if ops else _NEEDS_VALUES
            raise CompileError(Diagnostic(message, *users_frame(frames[::-1]) or ())) from None
