"""Shows that a call with a size of 0 or 1 needs none of the checks that would refuse it.

Libraries often take a shortcut for such a size. So the model is traced again at that size. The call
is safe if both traces give the same empty results, or compute their results by the same ops.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from torchloom.base.torch_internals import (
    depends_on_data,
    examples_of_symbols,
    expression_of,
    pytree,
    shapes_of,
)
from torchloom.frontend.pytorch.aliases import written_by
from torchloom.frontend.pytorch.capture.arguments import Arguments
from torchloom.frontend.pytorch.capture.findings import Findings, user_inputs
from torchloom.frontend.pytorch.capture.guards import is_about_small_sizes, may_be_zero
from torchloom.frontend.pytorch.capture.recorded_sizes import computed_nodes
from torchloom.frontend.pytorch.capture.retraces import Retrace, have_equal_constants, is_idle
from torchloom.frontend.pytorch.operators import function_name_of, op_name_of

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


class _SmallSize(NamedTuple):
    """Some of the inputs' dynamic sizes, all at 0 or all at 1."""

    symbols: tuple[Any, ...]
    size: int

    @property
    def values(self) -> dict[Any, Any]:
        return dict.fromkeys(self.symbols, sympy.Integer(self.size))

    def applied_to(self, tree: Any) -> Any:
        return may_be_zero(tree).xreplace(self.values)

    def value_of(self, number: Any) -> Any:
        return self.applied_to(expression_of(number))


def waive_for_small_sizes(program: ExportedProgram, arguments: Arguments, retrace: Retrace) -> None:
    """Tries each dynamic size alone, and the first sizes of all inputs, their batch, together."""
    if (shapes := shapes_of(program)) is None:
        return
    examples = {may_be_zero(symbol): n for symbol, n in examples_of_symbols(shapes).items()}
    inputs = [node.meta.get("val") for node in user_inputs(program)]
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    symbols = _symbols(size for x in tensors for size in x.shape)
    batch = _symbols(size for x in tensors for size in x.shape[:1])
    groups = [*zip(symbols), *([batch] if len(batch) > 1 else [])]
    for small in (_SmallSize(group, size) for group in groups for size in (0, 1)):
        if any(examples[symbol] <= small.size for symbol in small.symbols):
            continue
        call = examples | small.values
        with suppress(ZeroDivisionError):  # The model divides by this size.
            if _would_refuse(program, small, call):
                cut = arguments.with_examples(lambda xs: [_cut(*x, call) for x in zip(xs, inputs)])
                if (other := retrace(cut)[0]) is not None:
                    _waive(program, other, small, symbols)


def _symbols(sizes: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(tree for tree in map(_tree, sizes) if tree.is_Symbol))


def _would_refuse(program: ExportedProgram, small: _SmallSize, call: dict[Any, Any]) -> bool:
    """Whether a call with these sizes fails a check that a second trace might waive."""

    def sizes_of(node: fx.Node) -> list[Any]:
        sizes = map(_tree, node.meta["val"].shape)
        return [size.xreplace(call) for size in sizes if size.has(*small.symbols)]

    computed = computed_nodes(program.graph, {program.graph.output_node()})
    for node in program.graph.nodes:
        name = function_name_of(node.target)
        # Export takes every axis to be long enough for a slice to start in it.
        if name == "slice" and not small.size and any(n.is_negative for n in sizes_of(node)):
            return True
        if name == "squeeze" and node not in computed and 1 in sizes_of(node):
            return True
    return any(
        is_about_small_sizes(guard.fact)
        and may_be_zero(guard.fact | guard.unless).xreplace(call) == sympy.false
        for guard in Findings.of(program).guards
    )


def _waive(
    program: ExportedProgram, other: ExportedProgram, small: _SmallSize, symbols: tuple[Any, ...]
) -> None:
    ours, theirs = Findings.of(program), Findings.of(other)

    def condition(*facts: Any) -> Any:
        rest = sympy.And(*map(small.applied_to, [*facts, *(x.fact for x in theirs.guards)]))
        if not rest.free_symbols <= set(symbols):
            return sympy.false
        return sympy.And(*(sympy.Eq(symbol, small.size) for symbol in small.symbols), rest)

    if ours.result != theirs.result:
        return
    if _have_the_same_ops(program, other, small):
        # Nothing confirms the sizes that the other trace saw, so all that it assumed must hold.
        ordinary = (symbol > 1 for symbol in symbols if symbol not in small.symbols)
        ours.waiver |= condition(*ordinary, *theirs.guards_of_ops)
    if _has_empty_results(program, small) and _has_empty_results(other, small):
        unless = condition(*_same_empty_results(program, other))
        ours.guards = [
            x._replace(unless=x.unless | unless) if may_be_zero(x.fact).has(*small.symbols) else x
            for x in ours.guards
        ]


def _tree(size: Any) -> Any:
    return may_be_zero(expression_of(size))


def _cut(x: Any, traced: Any, sizes: dict[Any, Any]) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return x[tuple(slice(int(_tree(size).xreplace(sizes))) for size in traced.shape)].clone()


def _outputs(program: ExportedProgram) -> list[Any]:
    return list(pytree.tree_leaves(program.graph.output_node().args[0]))


def _results(program: ExportedProgram) -> list[Any]:
    return [x.meta.get("val") if isinstance(x, fx.Node) else x for x in _outputs(program)]


def _has_empty_results(program: ExportedProgram, small: _SmallSize) -> bool:
    tensors = (x for x in _results(program) if isinstance(x, torch.Tensor))
    return all(0 in map(small.value_of, x.shape) for x in tensors)


def _same_empty_results(a: ExportedProgram, b: ExportedProgram) -> Iterator[Any]:
    """The conditions under which two programs with empty tensors give the same results."""
    for x, y in zip(_results(a), _results(b)):
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            yield sympy.S((x.dtype, x.dim()) == (y.dtype, y.dim()))
            yield from (sympy.Eq(_tree(m), _tree(n)) for m, n in zip(x.shape, y.shape))
        elif isinstance(x, torch.SymInt) and isinstance(y, torch.SymInt):
            yield sympy.Eq(_tree(x), _tree(y))
        else:
            is_plain = type(x) is type(y) and isinstance(x, int | float | str | None)
            yield sympy.S(is_plain and x == y)


def _have_the_same_ops(program: ExportedProgram, other: ExportedProgram, small: _SmallSize) -> bool:
    # What a write does depends on layouts, which the ops do not show.
    if any(written_by(node) for x in (program, other) for node in x.graph.nodes):
        return False
    numbering = _ValueNumbering(small)
    theirs = numbering.of_results(other, has_true_sizes=True)
    ours = numbering.of_results(program, has_true_sizes=False)
    return ours == theirs and have_equal_constants(program, other)


class _ValueNumbering:
    """Gives equal names to the values that graphs compute in the same way."""

    def __init__(self, small: _SmallSize) -> None:
        self._small = small
        self._names: dict[Hashable, str] = {}
        self._shapes: dict[str, list[str]] = {}

    def of_results(self, program: ExportedProgram, has_true_sizes: bool) -> list[str]:
        """A trace's recorded sizes are true only near its own example."""
        names: dict[fx.Node, Any] = {}
        from_sizes = set(user_inputs(program))
        for node in program.graph.nodes:
            value, sources = node.meta.get("val"), node.all_input_nodes
            is_number = isinstance(value, _SYMBOLIC) and not depends_on_data(value)
            if is_number and from_sizes.issuperset(sources):
                from_sizes.add(node)
                number = self._small.value_of(value)
                names[node] = int(number) if number.is_Integer else number
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), names.__getitem__)
            if is_idle(node) or self._is_idle_expand(node, args):
                names[node] = names[sources[0]]
                continue
            key = str(node.target), repr((args, kwargs))
            names[node] = self._names.setdefault(key, f"%{len(self._names)}")
            if has_true_sizes and isinstance(value, torch.Tensor):
                self._shapes[names[node]] = [str(self._small.value_of(n)) for n in value.shape]
        return [repr(names[x] if isinstance(x, fx.Node) else x) for x in _outputs(program)]

    def _is_idle_expand(self, node: fx.Node, args: Any) -> bool:
        if op_name_of(node.target) != "expand" or (shape := self._shapes.get(args[0])) is None:
            return False
        sizes = list(map(str, args[1]))
        return len(sizes) == len(shape) and all(m in (n, "-1") for m, n in zip(sizes, shape))
