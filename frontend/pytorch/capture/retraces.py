"""Traces a model again under other conditions, to show that they do not change its program."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.torch_internals import examples_of_symbols, expression_of, pytree, shapes_of
from torchloom.frontend.pytorch.aliases import storages
from torchloom.frontend.pytorch.capture.arguments import Arguments
from torchloom.frontend.pytorch.capture.findings import Findings, user_inputs
from torchloom.frontend.pytorch.capture.generators import QUANTILES, state_of
from torchloom.frontend.pytorch.capture.guards import is_about_emptiness, may_be_zero
from torchloom.frontend.pytorch.capture.watcher import Watcher
from torchloom.frontend.pytorch.operators import IGNORED, op_name_of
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


def _listing(program: ExportedProgram) -> tuple[list[str], list[Any]]:
    """The graph as comparable text: a line for each op that is not a no-op, and its results."""
    numbers: dict[fx.Node, str] = {}
    lines: list[str] = []
    *nodes, output = program.graph.nodes
    for node in nodes:
        name, sources = op_name_of(node.target), node.all_input_nodes
        may_be_idle = name.partition(".")[0] in ("to", "alias", "detach")
        if may_be_idle and storages(node) == storages(sources[0]):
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
    ours, theirs = ({guard.fact for guard in Findings.of(x).guards} for x in (a, b))
    pairs = zip(a.constants.values(), b.constants.values())
    return theirs <= ours and all(x is y or torch.equal(x, y) for x, y in pairs)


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


def waive_for_empty_inputs(
    program: ExportedProgram, arguments: Arguments, retrace: Retrace
) -> None:
    """Waives guards against an empty batch, for which libraries often take a shortcut.

    That is safe if the shortcut and the traced path give the same empty results.
    """
    findings = Findings.of(program)
    symbols = {
        size for g in findings.guards if is_about_emptiness(g.fact) for size in g.fact.free_symbols
    }
    for symbol in sorted(symbols, key=str):
        with suppress(ZeroDivisionError):  # The model divides by this size.
            waiver = _waiver_condition(program, symbol, arguments, retrace)
            findings.guards = [
                guard._replace(unless=guard.unless | waiver) if guard.fact.has(symbol) else guard
                for guard in findings.guards
            ]


def _waiver_condition(
    program: ExportedProgram, symbol: Any, arguments: Arguments, retrace: Retrace
) -> Any:
    """A condition under which `symbol` is 0, and the model gives the program's empty results."""
    if not _has_empty_results(program, symbol):
        return sympy.false
    examples = examples_of_symbols(shapes_of(program)).items()
    sizes = {may_be_zero(size): n for size, n in examples} | {symbol: sympy.S.Zero}
    traced = (node.meta.get("val") for node in user_inputs(program))
    other, _ = retrace(
        arguments.with_examples(lambda xs: [_cut(x, next(traced), sizes) for x in xs])
    )
    if other is None or not _has_empty_results(other, symbol):
        return sympy.false
    facts = sympy.And(*_same_results(program, other), *(g.fact for g in Findings.of(other).guards))
    remaining = may_be_zero(facts).xreplace({symbol: sympy.S.Zero})
    return (
        sympy.Eq(symbol, 0) & remaining if remaining.free_symbols <= sizes.keys() else sympy.false
    )


def _results(program: ExportedProgram) -> list[Any]:
    outputs = program.graph.output_node().args[0]
    return [x.meta.get("val") if isinstance(x, fx.Node) else x for x in pytree.tree_leaves(outputs)]


def _tree(size: Any) -> Any:
    return may_be_zero(expression_of(size))


def _cut(x: Any, traced: Any, sizes: dict[Any, Any]) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return x[tuple(slice(int(_tree(size).xreplace(sizes))) for size in traced.shape)]


def _has_empty_results(program: ExportedProgram, symbol: Any) -> bool:
    return all(
        any(_tree(size).xreplace({symbol: sympy.S.Zero}) == 0 for size in x.shape)
        for x in _results(program)
        if isinstance(x, torch.Tensor)
    )


def _same_results(a: ExportedProgram, b: ExportedProgram) -> list[Any]:
    """The conditions under which two programs with empty tensors give the same results."""
    facts = [Findings.of(a).result == Findings.of(b).result]
    for x, y in zip(_results(a), _results(b)):
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            facts.append((x.dtype, x.dim()) == (y.dtype, y.dim()))
            facts += [sympy.Eq(_tree(m), _tree(n)) for m, n in zip(x.shape, y.shape)]
        elif isinstance(x, torch.SymInt) and isinstance(y, torch.SymInt):
            facts.append(sympy.Eq(_tree(x), _tree(y)))
        else:
            facts.append(type(x) is type(y) and isinstance(x, int | float | str | None) and x == y)
    return facts
