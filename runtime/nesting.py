"""Nested arguments and results. A template is such a structure with a `Leaf` for each tensor."""

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from enum import Enum
from functools import partial, reduce
from operator import itemgetter
from typing import Any

from torchloom.base.errors import InputError


@dataclasses.dataclass(frozen=True)
class Leaf:
    position: int


@dataclasses.dataclass(frozen=True)
class Maybe:
    """A result that is None on some of the model's paths. The code then gives an empty tensor."""

    tensor: Leaf
    is_present: Leaf


@dataclasses.dataclass(frozen=True)
class Named:
    """A class or an enum member. A saved file holds only its name, as `module:Class.MEMBER`."""

    name: str
    value: Any = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, value: Any) -> "Named":
        if isinstance(value, Enum):
            return cls(f"{cls.of(type(value)).name}.{value.name}", value)
        return cls(f"{value.__module__}:{value.__qualname__}", value)

    def find(self) -> Any:
        """The object, or None if its module is not imported: loading a file must import nothing."""
        if self.value is not None:
            return self.value
        module, _, path = self.name.partition(":")
        return reduce(lambda x, n: getattr(x, n, None), path.split("."), sys.modules.get(module))

    def __repr__(self) -> str:
        return self.name.partition(":")[2].rpartition("<locals>.")[2]


@dataclasses.dataclass(frozen=True)
class Typed:
    """A tensor whose class matters, such as a mask. An argument may have any of `classes`."""

    classes: tuple[Named, ...]
    tensor: Any
    attributes: dict[str, Any]

    def filled(self, leaves: Sequence[Any]) -> Any:
        tensor, attributes = fill(self.tensor, leaves), fill(self.attributes, leaves)
        if isinstance(tensor, Leaf):
            return Typed(self.classes, tensor, attributes)
        cls = self.classes[0].find() if hasattr(tensor, "as_subclass") else None
        if not isinstance(cls, type) or cls is type(tensor):
            return tensor
        tensor = tensor.as_subclass(cls)
        vars(tensor).update(
            {k: x.find() if isinstance(x, Named) else x for k, x in attributes.items()}
        )
        return tensor

    def check(self, given: Any, name: str) -> None:
        """Checks the class and attributes of a tensor. A NumPy array has neither, and passes."""
        if not hasattr(given, "as_subclass"):
            return
        if (cls := class_of(given)) not in self.classes:
            raise InputError(
                f"expected {self.classes[0]} for {name}, as when compiling, but got {cls}; "
                "the model tells them apart"
            )
        for key, expected in self.attributes.items():
            actual = getattr(given, key, None)
            if (Named.of(actual) if isinstance(actual, Enum) else _as_tuple(actual)) != _as_tuple(
                expected
            ):
                raise InputError(
                    f"expected {expected!r} for {name}.{key}, as when compiling, but got {actual!r}"
                )


PLAIN = Named("torch:Tensor")


def class_of(x: Any) -> Named:
    cls = Named.of(type(x))
    return PLAIN if cls.name == "torch.nn.parameter:Parameter" else cls


def _as_tuple(x: Any) -> Any:
    return tuple(x) if isinstance(x, list) else x


def children_of(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, Leaf | Named | Typed | type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def fill(template: Any, leaves: Sequence[Any]) -> Any:
    """A copy of `template`, with the same container types, and `leaves` in place of each `Leaf`."""
    if isinstance(template, Leaf):
        return leaves[template.position]
    if isinstance(template, Typed):
        return template.filled(leaves)
    if isinstance(template, Maybe):
        tensor, is_present = fill(template.tensor, leaves), fill(template.is_present, leaves)
        if not isinstance(is_present, Leaf):
            return tensor if is_present else None
    if (children := children_of(template)) is None:
        return template
    return rebuilt(template, {key: fill(child, leaves) for key, child in children.items()})


def filler(template: Any) -> Callable[[Sequence[Any]], Any]:
    """`fill` for one template. It is quick for the most common ones."""
    if isinstance(template, Leaf):
        return itemgetter(template.position)
    if type(template) is tuple and template[1:] and all(isinstance(x, Leaf) for x in template):
        return itemgetter(*(x.position for x in template))
    return partial(fill, template)


def rebuilt(container: Any, children: dict[Any, Any]) -> Any:
    """A container like the given one, with other children."""
    if isinstance(container, list | tuple):
        return getattr(container, "_make", type(container))(list(children.values()))
    if not isinstance(container, Mapping) or isinstance(container, dict | UserDict):
        result: Any = _shallow_copy(container)
    elif isinstance(container, MutableMapping):  # A shallow copy would share the dict within it.
        result = copy.deepcopy(container, {id(x): x for x in container.values()})
    else:
        return type(container)(children)  # type: ignore[call-arg]
    if isinstance(container, Mapping) and list(container) != list(children):
        result.clear()
    for key, child in children.items():
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # A dataclass may be frozen.
    return result


def _shallow_copy(container: Any) -> Any:
    try:
        return copy.copy(container)
    except KeyError:  # Its `__getattr__` treats `__setstate__`, which `copy` looks up, as a key.
        vars(empty := container.__new__(type(container))).update(vars(container))
        return empty


def collect(
    template: Any, given: Any, leaves: list[Any], name: str, ordered: Container[str]
) -> None:
    """Puts what `given` has for each leaf into `leaves`. All else must equal the template."""
    if isinstance(template, Typed):
        template.check(given, name)
        template = template.tensor
    if isinstance(template, Leaf):
        leaves[template.position] = given
        return
    expected, actual = children_of(template), children_of(given)
    if expected is None:
        if not _is_same_constant(template, given):
            is_brief = isinstance(given, int | float | str | Enum | None)
            shown = repr(given) if is_brief else type(given).__name__
            raise InputError(
                f"expected {template!r} for {name}, as when compiling, but got {shown}"
            )
    elif actual is None or actual.keys() != expected.keys():
        raise InputError(f"expected {_describe(template)} for {name}, but got {_describe(given)}")
    elif name in ordered and list(actual) != list(expected):
        raise InputError(
            f"expected the keys of {name} in the order {list(expected)}, because the model "
            f"iterates over them, but got {list(actual)}"
        )
    else:
        for key, child in expected.items():
            collect(child, actual[key], leaves, child_name(name, template, key), ordered)


def child_name(name: str, node: Any, key: Any) -> str:
    return f"{name}.{node._fields[key]}" if hasattr(type(node), "_fields") else f"{name}[{key!r}]"


def _is_same_constant(template: Any, given: Any) -> bool:
    if isinstance(template, Named):  # a member of an enum that was not imported before loading
        return isinstance(given, Enum) and Named.of(given) == template
    # 1, 1.0 and True are equal, but promote a tensor to different dtypes.
    if not isinstance(given, type(template)) or isinstance(given, bool) != isinstance(
        template, bool
    ):
        return False
    return float.hex(given) == template.hex() if isinstance(template, float) else given == template


def _describe(node: Any) -> str:
    kind, children = type(node).__name__, children_of(node)
    if children is None:
        return kind
    return (
        f"a {kind} of {len(children)}"
        if isinstance(node, list | tuple)
        else f"a {kind} with {list(children)}"
    )


def named_nodes(parameters: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each node of the parameters, with its name as a user writes it, such as `images[0]`."""
    pending = list(parameters.items())[::-1]
    while pending:
        name, node = pending.pop()
        yield name, node
        children = (children_of(node) or {}).items()
        pending += [(child_name(name, node, key), child) for key, child in children][::-1]


def leaf_names(parameters: Mapping[str, Any]) -> list[str]:
    """In the order of the leaves' positions."""
    names: dict[int, str] = {}
    for name, node in named_nodes(parameters):
        if isinstance(node, Typed):
            attributes = {f"{name}.{key}": x for key, x in node.attributes.items()}
            names |= {x.position: n for n, x in named_nodes(attributes) if isinstance(x, Leaf)}
            node = node.tensor
        if isinstance(node, Leaf):
            names[node.position] = name
    return [names[position] for position in sorted(names)]
