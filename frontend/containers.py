"""Between the nests that a model takes and gives, and the simpler ones that export knows."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import torch

from torchloom.errors import CompileError
from torchloom.frontend.stand_ins import is_python_subclass
from torchloom.runtime.nesting import Leaf, Named, Typed, children_of, rebuilt
from torchloom.torch_internals import pytree


class _Watched:
    """A dict that notes whether the model went through its keys, and so saw their order."""

    was_iterated = False


def _watched_class(base: Any) -> Any:
    def noting(name: str) -> Any:
        def method(self: _Watched, *args: Any, **kwargs: Any) -> Any:
            self.was_iterated = True
            return getattr(base, name)(self, *args, **kwargs)

        return method

    names = ("__iter__", "__reversed__", "keys", "values", "items", "popitem", "copy")
    cls = type(base.__name__, (_Watched, base), {name: noting(name) for name in names})
    pytree.register_pytree_node(
        cls, lambda d: (list(d.values()), list(d)), lambda values, keys: base(zip(keys, values))
    )
    return cls


_WATCHED = {base: _watched_class(base) for base in (dict, OrderedDict)}


def watched(nest: Any) -> Any:
    """`nest`, with dicts that `saw_order` can be asked about."""
    if (children := children_of(nest)) is None:
        return nest
    children = {key: watched(child) for key, child in children.items()}
    return _WATCHED[type(nest)](children) if type(nest) in _WATCHED else rebuilt(nest, children)


def forget_iteration(mappings: Iterable[tuple[str, Any]]) -> None:
    for _, mapping in mappings:
        if isinstance(mapping, _Watched):
            mapping.was_iterated = False


def saw_order(mapping: Any) -> bool:
    """Taken to be so for a class that cannot be watched."""
    return mapping.was_iterated if isinstance(mapping, _Watched) else True


def split(nest: Any, bare: Callable[[torch.Tensor], Any]) -> tuple[Any, Any]:
    """A nest for export, and a template of `nest` with a `Leaf` for each of the former's leaves.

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


def without_classes(template: Any) -> Any:
    """For the arguments of a model that ignores their classes. It may still read attributes."""
    if isinstance(template, Typed):
        return template if template.attributes else template.tensor
    if not (children := children_of(template)):
        return template
    return rebuilt(template, {key: without_classes(child) for key, child in children.items()})
