"""Traces a model again under other conditions, to show that they do not change its program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import fx
from torch.export import ExportedProgram

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.torch_internals import pytree
from torchloom.frontend.pytorch.aliases import storages
from torchloom.frontend.pytorch.capture.arguments import Arguments
from torchloom.frontend.pytorch.capture.findings import Findings
from torchloom.frontend.pytorch.capture.generators import QUANTILES, state_of
from torchloom.frontend.pytorch.capture.watcher import Watcher
from torchloom.frontend.pytorch.operators import IGNORED, function_name_of, op_name_of
from torchloom.runtime.nesting import (
    PLAIN,
    Leaf,
    Named,
    Typed,
    children_of,
    leaf_names,
    named_nodes,
    rebuilt,
)


class Retrace(Protocol):
    def __call__(
        self, arguments: Arguments, quantile: float | None = None
    ) -> tuple[ExportedProgram | None, Watcher]:
        """Returns None if the model fails.

        With a `quantile`, its random numbers are at that one.
        """


_IMAGE = Named("torchvision.tv_tensors._image:Image")


def is_idle(node: fx.Node) -> bool:
    """Whether it gives its first argument unchanged."""
    may_be_idle = function_name_of(node.target) in ("to", "alias", "detach")
    return may_be_idle and storages(node) == storages(node.all_input_nodes[0])


def are_identical(x: Any, y: Any) -> bool:
    """Whether two constants are equal bit for bit, so that 0.0 is not -0.0."""
    if x is y or not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return x is y
    bits = (z.resolve_conj().resolve_neg().contiguous().flatten().view(torch.uint8) for z in (x, y))
    return (x.dtype, x.shape) == (y.dtype, y.shape) and torch.equal(*bits)


def _operation_of(node: fx.Node) -> str:
    """What a node does, as text. For a subgraph, as under `autocast`, that is its code."""
    if node.op != "get_attr":
        return op_name_of(node.target)
    modules = attrgetter(str(node.target))(node.graph.owning_module).modules()
    return "".join(module.code for module in modules)


def _listing(program: ExportedProgram) -> tuple[list[str], list[Any]]:
    """The graph as comparable text: a line for each op that is not a no-op, and its results."""
    numbers: dict[fx.Node, str] = {}
    lines: list[str] = []
    *nodes, output = program.graph.nodes
    for node in nodes:
        name, sources = _operation_of(node), node.all_input_nodes
        if is_idle(node):
            numbers[node] = numbers[sources[0]]
        elif name not in IGNORED:
            numbers[node] = f"%{len(lines)}"
            lines.append(f"{name}{fx.map_arg((node.args, node.kwargs), numbers.__getitem__)}")
    return lines, list(fx.map_arg(output.args[0], numbers.__getitem__))


def _named_results(program: ExportedProgram, leaves: Sequence[Any]) -> dict[str, Any]:
    names = leaf_names({"result": Findings.of(program).result})
    return dict(zip(names, map(repr, leaves)))


def _computes_the_same(a: ExportedProgram, b: ExportedProgram | None) -> bool:
    if b is None:
        return False
    (lines, results), (other_lines, other_results) = _listing(a), _listing(b)
    if (lines, _named_results(a, results)) != (other_lines, _named_results(b, other_results)):
        return False
    if not Findings.of(a).floats.covers(Findings.of(b).floats):
        return False
    ours, theirs = ({guard.fact for guard in Findings.of(x).guards} for x in (a, b))
    return theirs <= ours and all(map(are_identical, a.constants.values(), b.constants.values()))


def refuse_random_programs(
    program: ExportedProgram, watcher: Watcher, arguments: Arguments, retrace: Retrace
) -> None:
    """Raises if other random numbers give another graph.

    A number may have no effect, as in `if random.random() < p and self.training`.
    """
    ends = [(generator, state_of(generator)) for generator in watcher.drawn_generators()]
    trials = QUANTILES if watcher.private.were_used else [None] * bool(ends or watcher.uses_entropy)
    for quantile in trials:
        other, again = retrace(arguments, quantile)
        # We cannot control other generators, so the model must seed them itself.
        is_seeded = not again.is_unseeded and all(state_of(x) == end for x, end in ends)
        if not (is_seeded and _computes_the_same(program, other)):
            message = (
                "the model draws random numbers from Python or NumPy, and one draw would be "
                "compiled in; draw them outside it, and pass them as tensors"
            )
            raise CompileError(Diagnostic(message, *watcher.line_of_draw() or ()))


def ordered_mappings(program: ExportedProgram, arguments: Arguments, retrace: Retrace) -> list[str]:
    """The names of the arguments' mappings whose order changes the program."""

    def reordered(node: Any, mapping: Any, keys: list[Any]) -> Any:
        if not (children := children_of(node)):
            return node
        order = keys if node is mapping else children
        return rebuilt(node, {key: reordered(children[key], mapping, keys) for key in order})

    def order_matters(mapping: Any) -> bool:
        """Tries two other orders, which together move every key and swap every pair."""
        first, *others = mapping
        orders = dict.fromkeys([(*others, first), (*others[::-1], first)])
        templates = (reordered(arguments.template, mapping, list(keys)) for keys in orders)
        programs = (retrace(arguments._replace(template=template))[0] for template in templates)
        return not all(_computes_the_same(program, other) for other in programs)

    nodes = named_nodes(dict(zip(arguments.names, arguments.template)))
    return [name for name, x in nodes if isinstance(x, Mapping) and len(x) > 1 and order_matters(x)]


def with_classes(program: ExportedProgram, arguments: Arguments, retrace: Retrace) -> Any:
    """The template of the arguments for a model that tells classes of tensors apart.

    Each must keep its class. But torchvision usually treats a first plain tensor as an `Image`.
    """
    leaves = pytree.tree_leaves(arguments.examples)
    tensors = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def typed(node: Any, first: Callable[[Typed], Typed]) -> Any:
        if isinstance(node, Leaf) and node.position in tensors:
            node = Typed((PLAIN,), node, {})
        if isinstance(node, Typed):
            is_first_image = node.tensor.position == tensors[0] and node.classes[0] in others
            return first(node) if is_first_image else node
        children = children_of(node)
        return (
            rebuilt(node, {k: typed(x, first) for k, x in children.items()}) if children else node
        )

    others = {PLAIN: _IMAGE, _IMAGE: PLAIN} if _IMAGE.find() else {}
    strict = typed(arguments.template, lambda x: x)
    swapped = typed(strict, lambda x: replace(x, classes=(others[x.classes[0]],)))
    other = retrace(arguments._replace(template=swapped))[0] if swapped != strict else None
    if other is None or not _computes_the_same(program, other):
        return strict
    Findings.of(program).other_result = Findings.of(other).result
    return typed(strict, lambda x: replace(x, classes=(*x.classes, others[x.classes[0]])))
