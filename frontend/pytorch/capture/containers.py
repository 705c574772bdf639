"""Converts between a model's nested arguments and results, and the plain ones that export knows."""

from collections.abc import Callable, Container
from enum import Enum
from typing import Any

import torch

from torchloom.base.errors import CompileError
from torchloom.base.torch_internals import pytree
from torchloom.frontend.pytorch.capture.stand_ins import is_python_subclass
from torchloom.runtime.nesting import Leaf, Named, Typed, children_of, rebuilt


def split(nest: Any, bare: Callable[[torch.Tensor], Any]) -> tuple[Any, Any]:
    """Returns plain containers for export, and a template of `nest` that indexes their leaves.

    `bare` gives the plain tensor for an instance of a subclass.
    """
    count = 0

    def split_nest(node: Any) -> tuple[Any, Any]:
        leaves, spec = pytree.tree_flatten(node)
        pairs = list(map(split_leaf, leaves))
        plain, template = (pytree.tree_unflatten([p[n] for p in pairs], spec) for n in (0, 1))
        return plain, template

    def split_leaf(x: Any) -> tuple[Any, Any]:
        nonlocal count
        if is_python_subclass(type(x)):
            return split_typed(x)
        if (children := children_of(x)) is not None:
            x = tuple(x) if isinstance(x, torch.Size) else x
            plain, template = split_nest(dict(children))
            return list(plain.values()) if isinstance(x, list | tuple) else plain, rebuilt(
                x, template
            )
        count += 1
        if isinstance(x, Enum):  # Export would take it for a variable, so only the template has it.
            return None, x
        return x, Leaf(count - 1)

    def split_typed(x: torch.Tensor) -> tuple[Any, Any]:
        """An attribute that the program computes, such as a dynamic canvas size, is a leaf too."""
        plain, leaf = split_leaf(bare(x))
        attributes, computed = {}, []
        for key, value in vars(x).items():
            if pytree.tree_any(_is_computed, value):
                part, value = split_nest(value)
                computed.append(part)
            elif not isinstance(value, Enum) and not pytree.tree_all(_is_constant, value):
                kind = type(value).__name__
                raise CompileError(
                    f"{type(x).__name__}.{key} is a {kind}, which a program cannot keep"
                )
            attributes[key] = Named.of(value) if isinstance(value, Enum) else value
        return [plain, *computed] if computed else plain, Typed(
            (Named.of(type(x)),), leaf, attributes
        )

    return split_nest(nest)


def _is_computed(x: Any) -> bool:
    return isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_constant(x: Any) -> bool:
    return isinstance(x, int | float | str | None)


def without_classes(template: Any, names: Container[str]) -> Any:
    """Drops the tensor classes from a template, for a model that ignores them.

    A class stays if one of its attributes is among the `names` that the model's code uses.
    """
    if isinstance(template, Typed):
        return template if any(key in names for key in template.attributes) else template.tensor
    if not (children := children_of(template)):
        return template
    return rebuilt(template, {key: without_classes(x, names) for key, x in children.items()})
