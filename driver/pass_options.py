"""Passes as text: `loom-fold-constants{max-elements=4096}` is a pass with one option set.

A pass's options are the fields of its dataclass. `metadata={"help": ...}` describes a field, and
`__post_init__` may raise a `ValueError` for a value that is out of range.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError
from xdsl.utils.hints import type_repr

from torchloom.base.errors import CompileError


def _options_of(kind: type[ModulePass]) -> dict[str, dataclasses.Field[Any]]:
    """The fields of a pass, by the names that they have on the command line."""
    return {field.name.replace("_", "-"): field for field in dataclasses.fields(kind)}


def _parse_step(text: str) -> ArgSpec:
    """The name and the options in `name` or `name{x=1 y=2}`."""
    try:
        [spec] = parse_pipeline(re.sub(r"{\s+", "{", text))
    except (ArgSpecParseError, ValueError):
        raise CompileError(f"cannot read '{text}'; the form is 'pass{{x=1 y=2}}'") from None
    return spec


def create_pass(text: str, passes: Mapping[str, type[ModulePass]]) -> ModulePass:
    """The pass that `text` names, with its options set. The name must be among `passes`."""
    spec = _parse_step(text)
    kind = passes[spec.name]
    options = _options_of(kind)
    for name, values in spec.parameters.items():
        if (field := options.get(name.replace("_", "-"))) is None:
            known = f"its options are {', '.join(options)}" if options else "it takes none"
            raise CompileError(f"{spec.name} has no option '{name}'; {known}")
        # xDSL would take `true` as the integer 1, and its own message names no option.
        if field.type in (int, bool, str) and [type(value) for value in values] != [field.type]:
            given = ArgSpec(spec.name, {name: values})
            raise CompileError(f"'{name}' must be one {type_repr(field.type)}, in '{given}'")
    try:
        return kind.from_spec(spec)
    except ValueError as error:
        raise CompileError(f"{error}, in '{text}'") from None


def describe_options(kind: type[ModulePass]) -> Iterator[str]:
    """A line of help for each option: its name, its type, its meaning and its default."""
    for name, field in _options_of(kind).items():
        meaning = field.metadata.get("help", "")
        has_default = isinstance(field.default, int | float | str)
        default = f"(default: {json.dumps(field.default)})" if has_default else ""
        yield " ".join(filter(None, (f"{name}=<{type_repr(field.type)}>", meaning, default)))
