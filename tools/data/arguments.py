"""From the INPUTs of a command line to a program's arguments."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torchloom.base.errors import InputError
from torchloom.runtime.arrays import scalar_array
from torchloom.runtime.signature import TensorSpec
from torchloom.tools.data import arrays
from torchloom.tools.data.layouts import LAYOUTS
from torchloom.tools.messages import Notes, counted

if TYPE_CHECKING:
    from torchloom.tools.data.read_image import Picture

Specs = Mapping[str, TensorSpec]


def add_input_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .loom, .pt2, .onnx or .mlir file")
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="an image, a .npy, a .npz of arguments, or a number; in order, or as NAME=INPUT",
    )
    group = parser.add_argument_group("reading images")
    group.add_argument(
        "--layout", type=str.upper, choices=LAYOUTS, help="the axes, where the sizes do not tell"
    )
    group.add_argument(
        "--range",
        nargs=2,
        type=float,
        metavar=("BLACK", "WHITE"),
        help="the floats that pixels become (default: 0 1)",
    )
    group.add_argument("--background", metavar="COLOUR", help="what transparency is blended with")
    group.add_argument("--indices", action="store_true", help="read a palette image as labels")


class Input(NamedTuple):
    """`text` is a path or a number. `name` is its parameter, if it was given as NAME=INPUT."""

    name: str | None
    text: str

    @classmethod
    def parse(cls, word: str, specs: Specs) -> "Input":
        name, is_named, text = word.partition("=")
        if not is_named or os.path.lexists(word):
            return cls(None, word)
        return cls(parameter(name, specs).name, text)


def parameter(name: str, specs: Specs) -> TensorSpec:
    if name not in specs:
        raise InputError(f"there is no parameter '{name}'; the program takes {listed(specs)}")
    return specs[name]


def listed(specs: Specs) -> str:
    return "(" + ", ".join(f"{name}: {spec}" for name, spec in specs.items()) + ")"


class Arguments:
    """The arguments of one call: `values` by parameter name, and the first `picture` among them."""

    def __init__(
        self, inputs: Sequence[Input], specs: Specs, options: Namespace, notes: Notes
    ) -> None:
        self._specs, self._options = specs, options
        self.values: dict[str, Any] = {}
        self.picture: Picture | None = None
        for name, text in sorted(inputs, key=lambda input_: input_.name is None):
            with notes.about(text):
                self._read(name, text)

    def in_order(self) -> list[Any]:
        if missing := [name for name in self._specs if name not in self.values]:
            raise InputError(
                f"there is no INPUT for {', '.join(missing)}; "
                f"the program takes {listed(self._specs)}"
            )
        return [self.values[name] for name in self._specs]

    def _open(self, name: str | None) -> TensorSpec:
        """The parameter of that name, or else the first that has no value yet."""
        name = name or next((name for name in self._specs if name not in self.values), None)
        if name is None:
            raise InputError(f"there are too many inputs; the program takes {listed(self._specs)}")
        if name in self.values:
            raise InputError(f"{name} is given twice")
        return parameter(name, self._specs)

    def _read(self, name: str | None, text: str) -> None:
        spec, path = self._open(name), Path(text)
        if not spec.sizes and (number := _number(text)) is not None:
            self._add_array(spec, scalar_array(number, spec))
        elif path.exists() and not path.is_file():  # Opening a pipe could wait for ever.
            raise InputError("it is not a file")
        elif path.suffix.lower() not in arrays.SUFFIXES:
            self._add_picture(spec, path)
        elif isinstance(found := arrays.read_arrays(path), dict):
            self._add_archive(name, found)
        else:
            self._add_array(spec, found)

    def _add_array(self, spec: TensorSpec, array: Any) -> None:
        array = arrays.fitted(array, spec, self._options.range)
        self.values[spec.name] = array.item() if spec.is_scalar else array

    def _add_picture(self, spec: TensorSpec, path: Path) -> None:
        from torchloom.tools.data.read_image import Picture

        if not spec.sizes:
            raise InputError(f"expected {spec} for {spec.name}")
        picture = Picture(path, spec, self._options)
        self.values[spec.name], self.picture = picture.tensor, self.picture or picture

    def _add_archive(self, name: str | None, members: Mapping[str, Any]) -> None:
        if name and name in members:
            members = {name: members[name]}
        if not members or (name and len(members) > 1):
            wanted = name or listed(self._specs)
            raise InputError(f"it holds {counted(len(members), 'array')}, and none is for {wanted}")
        # Arrays go by name if any name is known, so that a misspelt one is not put somewhere else.
        by_name = not name and any(key in self._specs for key in members)
        for key in sorted(members, key=lambda key: key.startswith("arr_")):
            is_named = by_name and not key.startswith("arr_")
            self._add_array(self._open(key if is_named else name), members[key])


def _number(text: str) -> bool | int | float | None:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower())
