"""Turns any PyTorch model into an `ExportedProgram` of functional ops that we know."""

import copy
import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from torchloom.dialects.schemas import SCHEMAS
from torchloom.errors import CompileError, Diagnostic, TorchloomError
from torchloom.frontend.aliases import remove_private_mutation
from torchloom.frontend.autocast import (
    DEVICES,
    autocast_only_on,
    spell_out_inner_conversions,
    uses_autocast,
)
from torchloom.frontend.failures import SHAPES_ADVICE, explain
from torchloom.frontend.operators import is_importable, op_name_of
from torchloom.frontend.tracing import Trace, TracedModel
from torchloom.frontend.vision import size_generic_torchvision
from torchloom.runtime.arrays import torch_tensors
from torchloom.torch_internals import (
    compiled_forward,
    guards_as_text,
    leaving_nothing_behind,
    pytree,
    set_guards_as_text,
    sizes_may_be_0_or_1,
    untrack_examples,
    without_effect_tokens,
)


@leaving_nothing_behind()
def capture(model: Any, example_inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    is_exported = isinstance(model, Path | ExportedProgram)
    if is_exported and dynamic_shapes is not None:
        raise CompileError("dynamic_shapes must be given when the program is exported")
    if not is_exported and not callable(model):
        kinds = "a module, a function, a traced or exported program, or a file's path"
        raise CompileError(f"the model must be {kinds}, but is {type(model).__name__}")
    if isinstance(model, type) and issubclass(model, torch.nn.Module):
        raise CompileError(f"the model is a class; pass an instance: {model.__name__}(...)")
    if not isinstance(
        dynamic_shapes,
        dict | list | tuple | torch.export.ShapesCollection | torch.export.AdditionalInputs | None,
    ):
        raise CompileError(f"dynamic_shapes is {dynamic_shapes!r}; {SHAPES_ADVICE}")
    if not is_exported and example_inputs is None:
        raise CompileError("example_inputs are needed to compile a module or a function")
    trace = Trace()
    # An exported program is finished: the caller's autocast applies only to what is traced here.
    try:
        with (
            warnings.catch_warnings(),
            _without_logged_tracebacks(),
            autocast_only_on([] if is_exported else DEVICES),
        ):
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings(
                "ignore", r"The tensor attributes? \S*_flat_weights"
            )  # an RNN's
            if isinstance(model, Path):
                model = _load(model)
            elif not is_exported:
                model = _export(model, example_inputs, dynamic_shapes, trace)
            return _in_known_ops(model)
    except TorchloomError:
        raise
    except Exception as error:
        raise CompileError(explain(error, trace)) from error


@contextmanager
def _without_logged_tracebacks() -> Iterator[None]:
    """Torch logs these failures before it raises them, and our error says the same."""

    def is_shown(record: logging.LogRecord) -> bool:
        return not record.exc_info and "Unable to find user code" not in str(record.msg)

    names = ("_subclasses.fake_tensor", "export", "fx.experimental.symbolic_shapes")
    loggers = [logging.getLogger(f"torch.{name}") for name in names]
    for logger in loggers:
        logger.addFilter(is_shown)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_shown)


def _load(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        reason = (
            error.strerror if isinstance(error, OSError) else "not a program from torch.export.save"
        )
        raise CompileError(Diagnostic(f"cannot read it: {reason}", str(path))) from error


def _parameters(model: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    except (TypeError, ValueError):
        return []


def _parameter_names(model: Any, count: int) -> list[str]:
    names = [p.name for p in _parameters(model) if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"arg{n}" for n in range(len(names), count))][:count]


def _keywords(model: Any, example_inputs: Any) -> list[str]:
    """A dict whose keys all name parameters holds keyword arguments; any other is one argument."""
    if not isinstance(example_inputs, dict):
        return []
    parameters = [
        p for p in _parameters(model) if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    ]
    keywords = [p.name for p in parameters if p.name in example_inputs]
    if not (unknown := [key for key in example_inputs if key not in keywords]):
        return keywords
    required = [p for p in parameters if p.default is p.empty]
    if len(required) > 1:
        names = [p.name for p in parameters]
        raise CompileError(f"example_inputs names {unknown}, but the parameters are {names}")
    return []


def _export(model: Any, example_inputs: Any, dynamic_shapes: Any, trace: Trace) -> ExportedProgram:
    if keywords := _keywords(model, example_inputs):
        example_inputs = [example_inputs[name] for name in keywords]
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    args = pytree.tree_map(_as_example, args)
    names = trace.names = keywords or _parameter_names(model, len(args))
    if isinstance(dynamic_shapes, dict):
        dynamic_shapes = _by_position(dynamic_shapes, names)
    if isinstance(model, torch.jit.ScriptModule):
        model = compiled_forward(model)
    if isinstance(dynamic_shapes, list | tuple):
        for name, x, axes in zip(names, args, dynamic_shapes):
            _check_axes(name, x, axes)
        dynamic_shapes = (tuple(dynamic_shapes),)
    with torch.no_grad(), sizes_may_be_0_or_1(), size_generic_torchvision():
        program = torch.export.export(
            TracedModel(model, keywords, trace), args, dynamic_shapes=dynamic_shapes, strict=False
        )
    program.module_call_graph[0].signature.forward_arg_names = names
    untrack_examples(program)
    remove_private_mutation(program.graph)
    program.graph_module.recompile()
    return program


def _check_axes(name: str, x: Any, axes: Any) -> None:
    if not isinstance(x, torch.Tensor) or not isinstance(axes, dict):
        return
    if set(axes) - set(range(x.dim())):  # Export would ignore them, and the program be static.
        raise CompileError(f"dynamic_shapes names axes {list(axes)} of {name}, which has {x.dim()}")
    for axis, dim in axes.items():
        if isinstance(dim, str | type) or (isinstance(dim, int) and dim != x.shape[axis]):
            fault = f"dynamic_shapes has {dim!r} for {name}.size({axis}), which is {x.shape[axis]}"
            raise CompileError(f"{fault}; use torch.export.Dim.DYNAMIC, or a Dim('name')")


def _as_example(x: Any) -> Any:
    """A tensor of its own: export would take two uses of one tensor for a single input."""
    if isinstance(x, np.ndarray):
        x = torch_tensors().from_numpy(x.astype(x.dtype.newbyteorder("=")))
    return x.detach() if isinstance(x, torch.Tensor) else x


def _by_position(dynamic_shapes: dict[str, Any], names: list[str]) -> list[Any]:
    if unknown := [name for name in dynamic_shapes if name not in names]:
        if len(unknown) > 1 or not isinstance(rest := dynamic_shapes[unknown[0]], tuple):
            fault = f"dynamic_shapes names {unknown}, but the parameters are {names}"
            raise CompileError(f"{fault}; {SHAPES_ADVICE}")
        named = names[: len(names) - len(rest)]  # The rest are `*args`.
        return [*(dynamic_shapes.get(name) for name in named), *rest]
    return [dynamic_shapes.get(name) for name in names]


def _in_known_ops(program: ExportedProgram) -> ExportedProgram:
    """Has PyTorch remove mutation, and decompose the ops that we lack; ours stay whole."""
    calls = (node.target for node in program.graph.nodes if node.op == "call_function")
    if uses_autocast(program.graph_module):
        spell_out_inner_conversions(program.graph_module)
    elif all(map(is_importable, calls)):
        return program
    table = torch.export.default_decompositions().materialize()
    unguarded = copy.copy(program)
    set_guards_as_text(unguarded, [])
    decomposed: ExportedProgram = unguarded.run_decompositions(
        {op: f for op, f in table.items() if op_name_of(op) not in SCHEMAS}
    )
    set_guards_as_text(decomposed, guards_as_text(program))
    return without_effect_tokens(decomposed)
