"""Brings the user's example inputs and `dynamic_shapes` into the form that export takes."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchloom.base.errors import CompileError
from torchloom.base.torch_internals import pytree
from torchloom.frontend.pytorch.capture.containers import split
from torchloom.runtime.arrays import torch_tensors
from torchloom.runtime.nesting import fill

SHAPES_ADVICE = "give an entry for each argument, such as ({2: torch.export.Dim.DYNAMIC},)"


class Arguments(NamedTuple):
    names: list[str]
    are_keywords: bool
    examples: tuple[Any, ...]  # plain tensors, in containers that export knows
    template: tuple[Any, ...]  # the model's arguments, with a `Leaf` for each leaf of `examples`
    dynamic_shapes: Any

    def with_examples(self, change: Callable[[list[Any]], list[Any]]) -> "Arguments":
        leaves, spec = pytree.tree_flatten(self.examples)
        return self._replace(examples=pytree.tree_unflatten(change(leaves), spec))

    def for_the_model(self, traced: Any) -> tuple[Any, ...]:
        return tuple(fill(self.template, pytree.tree_leaves(traced)))


def arguments_of(model: Any, example_inputs: Any, dynamic_shapes: Any) -> Arguments:
    if keywords := _keywords(model, example_inputs):
        example_inputs = [example_inputs[name] for name in keywords]
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    args, template = split(args, lambda x: x.as_subclass(torch.Tensor))
    args = pytree.tree_map(_as_example, args)
    names = keywords or _parameter_names(model, len(args))
    if isinstance(dynamic_shapes, dict):
        dynamic_shapes = _by_position(dynamic_shapes, names)
    if isinstance(dynamic_shapes, list | tuple):
        for name, x, axes in zip(names, args, dynamic_shapes):
            _check_axes(name, x, axes)
        dynamic_shapes = (tuple(dynamic_shapes),)
    return Arguments(names, bool(keywords), args, template, dynamic_shapes)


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


def _check_axes(name: str, x: Any, axes: Any) -> None:
    if not isinstance(x, torch.Tensor) or not isinstance(axes, dict):
        return
    if set(axes) - set(range(x.dim())):  # Export would ignore them, and the program be static.
        raise CompileError(f"dynamic_shapes names axes {list(axes)} of {name}, which has {x.dim()}")
    for axis, dim in axes.items():
        if isinstance(dim, str | type) or (isinstance(dim, int) and dim != x.shape[axis]):
            message = (
                f"dynamic_shapes has {dim!r} for {name}.size({axis}), which is {x.shape[axis]}"
            )
            raise CompileError(f"{message}; use torch.export.Dim.DYNAMIC, or a Dim('name')")


def _as_example(x: Any) -> Any:
    """A distinct tensor object: export would merge two uses of one tensor into a single input."""
    if isinstance(x, np.ndarray):
        x = torch_tensors().from_numpy(x.astype(x.dtype.newbyteorder("=")))
    return x.detach() if isinstance(x, torch.Tensor) else x


def _by_position(dynamic_shapes: dict[str, Any], names: list[str]) -> list[Any]:
    if unknown := [name for name in dynamic_shapes if name not in names]:
        if len(unknown) > 1 or not isinstance(starred := dynamic_shapes[unknown[0]], tuple):
            message = f"dynamic_shapes names {unknown}, but the parameters are {names}"
            raise CompileError(f"{message}; {SHAPES_ADVICE}")
        named = names[: len(names) - len(starred)]  # The rest are `*args`.
        return [*(dynamic_shapes.get(name) for name in named), *starred]
    return [dynamic_shapes.get(name) for name in names]
