"""Turns any PyTorch model into an `ExportedProgram` of functional ops that we know."""

import inspect
import os
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from torchloom.dialects.schemas import SCHEMAS
from torchloom.errors import CompileError, Diagnostic, TorchloomError
from torchloom.frontend.operators import is_importable, target_of
from torchloom.runtime.arrays import torch_tensors

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")


def capture(model: Any, example_inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    is_exported = isinstance(model, Path | ExportedProgram)
    if is_exported and dynamic_shapes is not None:
        raise CompileError("dynamic_shapes must be given when the program is exported")
    if not is_exported and not callable(model):
        kinds = "a module, a function, a traced or exported program, or a path"
        raise CompileError(f"the model must be {kinds}, but is {type(model).__name__}")
    if not is_exported and example_inputs is None:
        raise CompileError("example_inputs are needed to compile a module or a function")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            if isinstance(model, Path):
                model = _load(model)
            elif not is_exported:
                model = _export(model, example_inputs, dynamic_shapes)
            return _in_known_ops(model)
    except TorchloomError:
        raise
    except Exception as error:
        raise CompileError(_explain(error)) from error


def _load(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        reason = (
            error.strerror if isinstance(error, OSError) else "not a program from torch.export.save"
        )
        raise CompileError(Diagnostic(f"cannot read it: {reason}", str(path))) from error


def _users_frame(frames: Iterable[tuple[Any, int]]) -> tuple[str, int] | None:
    """The innermost of `frames`, which are given innermost first, that is the model's own code."""
    for frame, line in frames:
        if frame.f_code is _Traced.forward.__code__:
            break
        name = frame.f_code.co_filename
        if name in ("<stdin>", "<string>") or not name.startswith(_LIBRARIES):
            return name, line
    return None


def _explain(error: Exception) -> Diagnostic:
    reason = str(error).strip().partition("\n\n")[0]
    place = _users_frame(reversed(list(traceback.walk_tb(error.__traceback__))))
    return Diagnostic(f"cannot capture the model: {type(error).__name__}: {reason}", *place or ())


class _SourceLines(TorchFunctionMode):
    """Marks each new node with the user's line. Export itself records only `forward` methods."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        mode = get_proxy_mode()
        if mode is not None and (
            place := _users_frame(traceback.walk_stack(inspect.currentframe()))
        ):
            for node in reversed(mode.tracer.graph.nodes):
                if node.op == "placeholder" or node.meta.get("is_placed"):
                    break
                node.meta |= {
                    "is_placed": True,
                    "stack_trace": 'File "{}", line {}, in'.format(*place),
                }
        return result


class _Traced(torch.nn.Module):
    """Any callable, as the module with positional parameters that export wants."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any) -> Any:
        with _SourceLines():
            return self.model(*args)


def _parameter_names(model: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    except (TypeError, ValueError):
        return [f"arg{n}" for n in range(count)]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"arg{n}" for n in range(len(names), count))][:count]


def _export(model: Any, example_inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    args = pytree.tree_map(_as_example, args)
    names = _parameter_names(model, len(args))
    if isinstance(dynamic_shapes, dict):
        dynamic_shapes = _by_position(dynamic_shapes, names)
    if isinstance(dynamic_shapes, list | tuple):
        dynamic_shapes = (tuple(dynamic_shapes),)
    with torch.no_grad():
        program = torch.export.export(
            _Traced(model), args, dynamic_shapes=dynamic_shapes, strict=False
        )
    program.module_call_graph[0].signature.forward_arg_names = names
    return program


def _as_example(x: Any) -> Any:
    """A tensor of its own: export would take two uses of one tensor for a single input."""
    if isinstance(x, np.ndarray):
        x = torch_tensors().from_numpy(x.astype(x.dtype.newbyteorder("=")))
    return x.detach() if isinstance(x, torch.Tensor) else x


def _by_position(dynamic_shapes: dict[str, Any], names: list[str]) -> list[Any]:
    if unknown := [name for name in dynamic_shapes if name not in names]:
        if len(unknown) > 1 or not isinstance(rest := dynamic_shapes[unknown[0]], tuple):
            raise CompileError(f"dynamic_shapes names {unknown}, but the parameters are {names}")
        return [
            *(dynamic_shapes.get(name) for name in names[: len(names) - len(rest)]),
            *rest,
        ]  # *args
    return [dynamic_shapes.get(name) for name in names]


def _in_known_ops(program: ExportedProgram) -> ExportedProgram:
    """Has PyTorch remove mutation, and decompose the ops that we lack; ours stay whole."""
    if all(
        is_importable(node.target) for node in program.graph.nodes if node.op == "call_function"
    ):
        return program
    table = torch.export.default_decompositions().materialize()
    decomposed: ExportedProgram = program.run_decompositions(
        {op: f for op, f in table.items() if target_of(op) not in SCHEMAS}
    )
    decomposed._guards_code = program._guards_code
    return decomposed
