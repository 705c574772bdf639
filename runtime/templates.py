"""Converts templates of nested arguments and results (`nesting.py`) to and from JSON.

JSON holds only the names of classes. A container is decoded to its own class if that is supplied,
and otherwise to a stand-in that is indexed in the same way.
"""

import dataclasses
from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Any

from torchloom.base.errors import TorchloomError
from torchloom.runtime.nesting import Leaf, Maybe, Named, Typed, children_of

Classes = dict[str, Any]


class Record(dict[str, Any]):
    """Stands in for a dataclass, or for a mapping that is no dict, such as a `BatchFeature`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        """The outputs of diffusers and transformers can be indexed too."""
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    def reduce(values: tuple[Any, ...]) -> Any:  # Pickle cannot find the class in any module.
        return named_values, (name, fields, tuple(values))

    # A name that is no identifier, such as 'boxes:0', is still a key of `_asdict()`.
    members = {"__reduce__": reduce, "_fields": fields, "__match_args__": fields}
    return type(name, (namedtuple(name, fields, rename=True),), members)


def named_values(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _named_tuple(name, fields)(*values)


def encode(node: Any, classes: Classes) -> Any:
    """Also adds the classes that it meets to `classes`."""
    if isinstance(node, Leaf):
        return {"tensor": node.position}
    if isinstance(node, float):
        return {"float": node.hex()}
    if isinstance(node, Named):
        classes |= {node.name: node.value} if node.value is not None else {}
        return {"named": node.name}
    if isinstance(node, Enum) and not isinstance(node, int | str):
        return {"enum": encode(Named.of(node), classes)}
    if isinstance(node, Typed):
        return {"typed": [encode(part, classes) for part in vars(node).values()]}
    if isinstance(node, Maybe):
        return {"maybe": [encode(part, classes) for part in vars(node).values()]}
    if (children := children_of(node)) is None:
        if not isinstance(node, int | str | None):
            raise TorchloomError(f"a program that takes or gives {node!r} cannot be saved")
        return node
    name = f"{type(node).__module__}.{type(node).__name__}"
    if type(node).__module__ != __name__:
        classes[name] = type(node)
    items = [encode(child, classes) for child in children.values()]
    if isinstance(node, list | tuple):
        fields = getattr(node, "__match_args__", ())
        kind = "list" if isinstance(node, list) else "tuple"
        return {kind: items, "class": name, **({"keys": list(fields)} if fields else {})}
    is_dict = isinstance(node, dict) and not isinstance(node, Record)
    kind = "dict" if is_dict and not dataclasses.is_dataclass(node) else "record"
    return {kind: items, "class": name, "keys": [encode(key, classes) for key in children]}


def decode(entry: Any, classes: Mapping[str, Any], tensors: list[int]) -> Any:
    """Also adds the positions of the tensors that it meets to `tensors`."""
    match entry:
        case None | int() | str():
            return entry
        case {"tensor": int(position)}:
            tensors.append(position)
            return Leaf(position)
        case {"float": str(number)}:
            return float.fromhex(number)
        case {"named": str(name)}:
            return Named(name, classes.get(name))
        case {"enum": member}:
            named = decode(member, classes, tensors)
            return found if isinstance(found := named.find(), Enum) else named
        case {"typed": parts}:
            return Typed(*(decode(part, classes, tensors) for part in parts))
        case {"maybe": parts}:
            return Maybe(*(decode(part, classes, tensors) for part in parts))
    [kind] = entry.keys() & {"list", "tuple", "dict", "record"}
    items = [decode(item, classes, tensors) for item in entry[kind]]
    keys = tuple(decode(key, classes, []) for key in entry.get("keys", ()))
    cls = classes.get(entry["class"]) or _stand_in(kind, entry["class"], keys)
    if kind in ("list", "tuple"):
        return getattr(cls, "_make", cls)(items)
    if issubclass(cls, Mapping) and not issubclass(cls, dict):
        children = dict(zip(keys, items, strict=True))
        with suppress(TypeError):  # Its constructor may take something else.
            return cls(children)
        return Record(children)
    node = cls.__new__(cls)
    for key, item in zip(keys, items, strict=True):
        if isinstance(node, dict):
            node[key] = item
        else:
            object.__setattr__(node, key, item)
    return node


def _stand_in(kind: str, name: str, keys: tuple[Any, ...]) -> Any:
    if kind == "tuple" and keys:
        return _named_tuple(name.rpartition(".")[2], keys)
    if name == "collections.OrderedDict":
        return OrderedDict
    return {"list": list, "tuple": tuple, "dict": dict, "record": Record}[kind]
