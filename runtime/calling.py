"""How a program is called from Python: its nested arguments and result, and its assumptions."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torchloom.base.errors import InputError
from torchloom.runtime.nesting import (
    Leaf,
    Typed,
    children_of,
    class_of,
    collect,
    leaf_names,
    named_nodes,
)
from torchloom.runtime.signature import Layout


@dataclasses.dataclass(frozen=True)
class Calling:
    """The templates of a program's parameters and result, and what else a call must satisfy."""

    parameters: dict[str, Any]
    result: Any
    ordered: tuple[str, ...] = ()  # the names of the mappings whose key order matters
    laid_out: tuple[Layout, ...] = ()
    checks: tuple[str, ...] = ()  # what the code requires of sizes and numbers
    # the result's template when an argument has the second of its two allowed classes
    other_result: Any = None
    floats: tuple[int, ...] = ()  # the leaves that were traced as floats
    advice: tuple[str, ...] = ()  # warnings to show when compiling; not saved

    @property
    def assumptions(self) -> tuple[str, ...]:
        layouts = (f"{x.name} lies in memory as its example did" for x in self.laid_out)
        return (*self._template_assumptions(), *layouts, *self.checks)

    @cached_property
    def is_flat(self) -> bool:
        """Whether the arguments are the leaves, and at most their classes must be checked."""
        return all(
            (x.tensor if isinstance(x, Typed) and not x.attributes else x) == Leaf(n)
            for n, x in enumerate(self.parameters.values())
        )

    @cached_property
    def is_plain(self) -> bool:
        """Whether the arguments are the leaves, and their classes need no check here."""
        return not self.floats and all(x == Leaf(n) for n, x in enumerate(self.parameters.values()))

    @cached_property
    def _argument_with_two_classes(self) -> Typed | None:
        nodes = named_nodes(self.parameters)
        return next((x for _, x in nodes if isinstance(x, Typed) and len(x.classes) > 1), None)

    def result_for(self, leaves: Sequence[Any]) -> Any:
        if self.other_result is None or (argument := self._argument_with_two_classes) is None:
            return self.result
        is_other = class_of(leaves[argument.tensor.position]) == argument.classes[1]
        return self.other_result if is_other else self.result

    def _template_assumptions(self) -> Iterator[str]:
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
        for position in self.floats:
            # In eager, an int or a NumPy number can give another dtype or other bits.
            if type(x := leaves[position]) is not float:
                name, kind = leaf_names(self.parameters)[position], type(x).__name__
                raise InputError(f"expected a Python float for {name}, but got {kind}; use float()")
        return leaves
