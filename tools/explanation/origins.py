"""Finds the kernel of each of a model's ops, by a unique location that the passes keep."""

import linecache
import os
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from xdsl.dialects.builtin import NameLoc, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from torchloom.dialects.dataflow import captured
from torchloom.dialects.functions import nested_ops
from torchloom.dialects.locations import diagnostic, node_of, spelling_of
from torchloom.tools.explanation.call_graph import Call


@dataclass(frozen=True)
class Origin:
    """An op of the model. A folded one has no code, like a batch norm folded into weights."""

    name: str
    file: str | None
    line: int
    node: str  # if it is ONNX's
    is_folded: bool = False

    def __str__(self) -> str:
        return f"({self.name})" if self.is_folded else self.name

    @property
    def place(self) -> str:
        name = os.path.basename(self.file or "")
        return f"{name}:{self.line}" if self.line else name

    @property
    def code(self) -> str:
        # The file name comes from the model, so quote only Python source, not any file it names.
        is_source = self.file and self.file.endswith(".py") and os.path.isfile(self.file)
        return linecache.getline(self.file or "", self.line).strip() if is_source else ""


class Origins:
    """Marks the ops of `function`, which is yet to be lowered."""

    def __init__(self, function: FuncOp) -> None:
        self._ops: dict[Attribute, Origin] = {}
        self._feeds: dict[Attribute, list[Attribute]] = {}
        makers: dict[SSAValue, list[Attribute]] = {}
        for n, op in enumerate(nested_ops(function)):
            feeds = [mark for x in captured(op) for mark in makers.get(x, ())]
            if any("tensor" in x.type.name and x.first_use for x in op.results):
                _, file, line, _ = diagnostic(op, "")
                origin = Origin(_name(op), file, line, node_of(op))
                op.location = mark = NameLoc(StringAttr(str(n)), op.location)
                self._ops[mark], self._feeds[mark] = origin, feeds
                feeds = [mark]
            elif not any("list" in x.type.name for x in op.results):
                feeds = []
            makers |= dict.fromkeys(op.results, feeds)

    def at(self, locations: Container[Attribute]) -> list[Origin]:
        return [origin for mark, origin in self._ops.items() if mark in locations]

    def by_call(self, calls: Sequence[Call]) -> dict[Call, list[Origin]]:
        calls_of: dict[Attribute, list[Call]] = defaultdict(list)
        for call in calls:
            for mark in call.origins:
                calls_of[mark].append(call)
        found: dict[Call, list[Origin]] = {call: [] for call in calls}
        for mark, origin in self._ops.items():
            if not calls_of[mark]:  # It is shown with the kernels that make its operands.
                calls_of[mark] = list(
                    {feeding[-1]: 0 for feed in self._feeds[mark] if (feeding := calls_of[feed])}
                )
                origin = replace(origin, is_folded=True)
            for call in calls_of[mark]:
                found[call].append(origin)
        return found


def by_line(origins: Sequence[Origin]) -> Iterator[tuple[str, Origin]]:
    """The names of each run of ops from one line, with the first of them."""
    for _, group in groupby(origins, lambda origin: (origin.file, origin.line)):
        run = list(group)
        yield ", ".join(map(str, run)), run[0]


def _name(op: Operation) -> str:
    name = spelling_of(op)
    if name.startswith("torch.aten."):
        return name.split(".")[2].lstrip("_").removeprefix("native_").partition("_legit")[0]
    return name.removeprefix("torch.")
