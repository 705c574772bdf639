"""Nested arguments and results. A template is such a nest with a `Leaf` for each tensor."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from torchloom.errors import InputError


@dataclasses.dataclass(frozen=True)
class Leaf:
    position: int


def children_of(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, Leaf | type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def fill(template: Any, leaves: Sequence[Any]) -> Any:
    """The nest of `template`, with containers of the same types, around `leaves`."""
    if isinstance(template, Leaf):
        return leaves[template.position]
    if (children := children_of(template)) is None:
        return template
    filled = {key: fill(child, leaves) for key, child in children.items()}
    if isinstance(template, list | tuple):
        return getattr(template, "_make", type(template))(list(filled.values()))
    result: Any = copy.copy(template)
    for key, child in filled.items():
        if isinstance(result, MutableMapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # A dataclass may be frozen.
    return result


def collect(template: Any, given: Any, leaves: list[Any], name: str) -> None:
    """Puts what `given` has for each leaf into `leaves`. All else must equal the template."""
    if isinstance(template, Leaf):
        leaves[template.position] = given
        return
    expected, actual = children_of(template), children_of(given)
    if expected is None:
        if not _is_same_constant(template, given):
            shown = (
                repr(given) if isinstance(given, int | float | str | None) else type(given).__name__
            )
            raise InputError(
                f"expected {template!r} for {name}, as when compiling, but got {shown}"
            )
    elif actual is None or actual.keys() != expected.keys():
        raise InputError(f"expected {_describe(template)} for {name}, but got {_describe(given)}")
    else:
        for key, child in expected.items():
            collect(child, actual[key], leaves, _child_name(name, template, key))


def _child_name(name: str, node: Any, key: Any) -> str:
    return f"{name}.{node._fields[key]}" if hasattr(node, "_fields") else f"{name}[{key!r}]"


def _is_same_constant(template: Any, given: Any) -> bool:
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


@dataclasses.dataclass(frozen=True)
class Calling:
    """The templates of a program's parameters, by name, and of its result."""

    parameters: dict[str, Any]
    result: Any

    @classmethod
    def flat(cls, names: Sequence[str], results: int) -> "Calling":
        leaves = tuple(map(Leaf, range(results)))
        parameters = {name: Leaf(n) for n, name in enumerate(names)}
        return cls(parameters, leaves[0] if results == 1 else leaves or None)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any], count: int) -> list[Any]:
        given, total = dict(zip(self.parameters, args)) | dict(kwargs), len(args) + len(kwargs)
        if total != len(self.parameters) or given.keys() != self.parameters.keys():
            names, wanted = ", ".join(self.parameters), len(self.parameters)
            named = f" (by name: {', '.join(kwargs)})" if kwargs else ""
            raise InputError(
                f"expected {wanted} argument{'s' * (wanted != 1)} ({names}), but got {total}{named}"
            )
        leaves: list[Any] = [None] * count
        for name, template in self.parameters.items():
            collect(template, given[name], leaves, name)
        return leaves


def leaf_names(parameters: Mapping[str, Any]) -> list[str]:
    """How the user would spell each leaf, such as `images[0]`, in the order of their positions."""
    names, pending = {}, list(parameters.items())
    while pending:
        name, node = pending.pop()
        if isinstance(node, Leaf):
            names[node.position] = name
        pending += [(_child_name(name, node, k), x) for k, x in (children_of(node) or {}).items()]
    return [names[position] for position in sorted(names)]
