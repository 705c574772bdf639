"""Brings the user's example inputs and `dynamic_shapes` into the form that export takes."""

import inspect
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from torchloom.base.errors import CompileError
from torchloom.base.torch_internals import pytree
from torchloom.base.torch_numbers import dynamic_range
from torchloom.frontend.pytorch.capture.containers import split
from torchloom.runtime.arrays import torch_tensors
from torchloom.runtime.nesting import child_name, children_of, fill, rebuilt

SHAPES_ADVICE = "give an entry for each argument, such as ({2: torch.export.Dim.DYNAMIC},)"


class Arguments(NamedTuple):
    names: list[str]
    are_keywords: bool
    examples: tuple[Any, ...]  # plain tensors, in containers that export knows
    template: tuple[Any, ...]  # the model's arguments, with a `Leaf` for each leaf of `examples`
    dynamic_shapes: Any
    floats: dict[int, tuple[Any, Any]]  # each dynamic float's limits, by its position as a leaf
    requiring_gradients: tuple[int, ...] = ()  # the leaves that did among the user's examples
    has_autograd: bool = False  # The model takes a gradient.

    def with_integers(self, examples: Collection[int]) -> "Arguments":
        """With further dynamic integers, which the model does not get as arguments."""
        if not examples:
            return self
        return self._replace(
            names=[*self.names, *(f"_integer{n}" for n in range(len(examples)))],
            examples=(*self.examples, *examples),
            dynamic_shapes=((*self.dynamic_shapes[0], *[torch.export.Dim.AUTO] * len(examples)),),
        )

    def with_examples(self, change: Callable[[list[Any]], list[Any]]) -> "Arguments":
        leaves, spec = pytree.tree_flatten(self.examples)
        return self._replace(examples=pytree.tree_unflatten(change(leaves), spec))

    def for_autograd(self) -> "Arguments":
        """Call it outside inference mode, whose tensors autograd does not track."""
        examples = pytree.tree_map_only(
            torch.Tensor, lambda x: x.clone() if x.is_inference() else x, self.examples
        )
        return self._replace(examples=examples, has_autograd=True)

    def for_the_model(self, leaves: list[Any]) -> tuple[Any, ...]:
        return tuple(fill(self.template, leaves))


def arguments_of(model: Any, example_inputs: Any, dynamic_shapes: Any) -> Arguments:
    if keywords := _keywords(model, example_inputs):
        example_inputs = [example_inputs[name] for name in keywords]
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    with torch.enable_grad():
        args, template = split(args, lambda x: x.as_subclass(torch.Tensor))
    given = enumerate(pytree.tree_leaves(args))
    requiring = tuple(n for n, x in given if isinstance(x, torch.Tensor) and x.requires_grad)
    args = pytree.tree_map(_as_example, args)
    names = keywords or _parameter_names(model, len(args))
    if isinstance(dynamic_shapes, dict):
        dynamic_shapes = by_position(dynamic_shapes, names)
    leaves, spec = pytree.tree_flatten(args)
    floats: dict[int, tuple[Any, Any]] = {}

    def without_floats(name: str, positions: Any, dims: Any) -> Any:
        """Takes the entries for floats out of `dims`. Export refuses them."""
        if isinstance(positions, int):
            if dims is None or not isinstance(leaves[positions], float | np.floating):
                return dims
            if dims != torch.export.Dim.STATIC:
                floats[positions] = _float_limits(name, leaves[positions], dims)
            return None
        ours, theirs = children_of(positions) or {}, children_of(dims)
        if not theirs or ours.keys() != theirs.keys() or not isinstance(dims, list | tuple | dict):
            return dims
        names = {key: child_name(name, positions, key) for key in theirs}
        return rebuilt(dims, {k: without_floats(names[k], ours[k], x) for k, x in theirs.items()})

    if isinstance(dynamic_shapes, list | tuple):
        for name, x, axes in zip(names, args, dynamic_shapes):
            _check_axes(name, x, axes)
        numbered = pytree.tree_unflatten(range(len(leaves)), spec)
        entries = map(without_floats, names, numbered, dynamic_shapes)
        dynamic_shapes = ((*entries, *dynamic_shapes[len(args) :]),)
    return Arguments(names, bool(keywords), args, template, dynamic_shapes, floats, requiring)


def _float_limits(name: str, x: Any, dim: Any) -> tuple[Any, Any]:
    if (limits := dynamic_range(dim)) is None:
        message = f"dynamic_shapes has {dim!r} for {name}, which is a float"
        raise CompileError(f"{message}; use torch.export.Dim.DYNAMIC, or None")
    if type(x) is not float or not math.isfinite(x):
        raise CompileError(f"{name} is dynamic, so it must be a finite Python float, but is {x!r}")
    low, high = limits
    if (low is not None and x < low) or (high is not None and x > high):
        raise CompileError(f"{name} is {x}, but its Dim has min={low} and max={high}")
    return limits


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


def by_position(dynamic_shapes: dict[str, Any], names: list[str]) -> list[Any]:
    if unknown := [name for name in dynamic_shapes if name not in names]:
        if len(unknown) > 1 or not isinstance(starred := dynamic_shapes[unknown[0]], tuple):
            message = f"dynamic_shapes names {unknown}, but the parameters are {names}"
            raise CompileError(f"{message}; {SHAPES_ADVICE}")
        named = names[: len(names) - len(starred)]  # The rest are `*args`.
        return [*(dynamic_shapes.get(name) for name in named), *starred]
    return [dynamic_shapes.get(name) for name in names]
