"""How a program is called from Python: its nested arguments and result, and its assumptions."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torchloom.base.errors import InputError
from torchloom.runtime.nesting import Leaf, Typed, children_of, class_of, collect, named_nodes
from torchloom.runtime.signature import Layout


@dataclasses.dataclass(frozen=True)
class Calling:
    """The templates of a program's parameters, by name, and of its result; and what they omit."""

    parameters: dict[str, Any]
    result: Any
    ordered: tuple[str, ...] = ()  # the names of the mappings whose order counts
    laid_out: tuple[Layout, ...] = ()
    checks: tuple[str, ...] = ()  # what the code requires of sizes and numbers
    other_result: Any = None  # for an argument of the second class that it may have
    advice: tuple[str, ...] = ()  # for whoever compiles; it is not saved

    @property
    def assumptions(self) -> tuple[str, ...]:
        layouts = (f"{x.name} lies in memory as its example did" for x in self.laid_out)
        return (*self._of_templates(), *layouts, *self.checks)

    @cached_property
    def _either_class(self) -> Typed | None:
        nodes = named_nodes(self.parameters)
        return next((x for _, x in nodes if isinstance(x, Typed) and len(x.classes) > 1), None)

    def result_for(self, leaves: Sequence[Any]) -> Any:
        if self.other_result is None or (argument := self._either_class) is None:
            return self.result
        is_other = class_of(leaves[argument.tensor.position]) == argument.classes[1]
        return self.other_result if is_other else self.result

    def _of_templates(self) -> Iterator[str]:
        for name, node in named_nodes(self.parameters):
            if isinstance(node, Typed):
                yield f"type({name}) is {' or '.join(map(repr, node.classes))}"
                yield from (f"{name}.{key} == {x!r}" for key, x in node.attributes.items())
            elif name in self.ordered:
                yield f"list({name}) == {list(node)}"
            elif not isinstance(node, Leaf) and children_of(node) is None:
                yield f"{name} == {node!r}"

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
            collect(template, given[name], leaves, name, self.ordered)
        return leaves
