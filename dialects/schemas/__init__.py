"""The aten ops that the torch dialect knows: one line each, in a text file for each family.

A line is PyTorch's own schema for the op. `operator` in front marks an op that torch-mlir lacks,
which is therefore printed as `torch.operator "torch.aten.name"`. The few ops in the namespace
`torchloom` are our own: they do what ONNX or Pillow can ask for and no aten op does.
"""

import re
from functools import partial
from importlib.resources import files
from typing import NamedTuple


class Parameter(NamedTuple):
    name: str
    type: str  # without alias marks or list lengths: "Tensor", "int[]?", "float"


class Schema(NamedTuple):
    text: str
    name: str  # "avg_pool2d", "add.Tensor", "prim.min.int"
    parameters: tuple[Parameter, ...]
    results: tuple[str, ...]
    is_operator: bool
    family: str  # the name of its file

    @property
    def is_own(self) -> bool:
        return self.name.startswith("torchloom.")


def _parse_parameters(text: str) -> tuple[Parameter, ...]:
    text = re.sub(r"\(.*?\)|(?<=\[)\d+(?=\])|=(\[.*?\]|[^,]*)|\*, ", "", text)
    text = re.sub(r"\b(SymInt|ScalarType|Layout|MemoryFormat)\b", "int", text)
    entries = (entry.partition(" ") for entry in text.split(", ") if entry)
    return tuple(Parameter(name, type_) for type_, _, name in entries)


def _parse(family: str, line: str) -> Schema:
    text = line.removeprefix("operator ")
    name, _, signature = text.partition("(")
    parameters, _, results = signature.rpartition(") -> ")
    return Schema(
        text,
        name.removeprefix("aten::").replace("::", "."),
        _parse_parameters(parameters),
        tuple(r.type for r in _parse_parameters(results[1:-1] if results[0] == "(" else results)),
        is_operator=text != line,
        family=family,
    )


SCHEMAS = {
    schema.name: schema
    for file in files(__name__).iterdir()
    if file.name.endswith(".txt")
    for schema in map(
        partial(_parse, file.name.removesuffix(".txt")), file.read_text("utf-8").splitlines()
    )
}
