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

from torchloom.base.torch_exports import shapes_of
from torchloom.base.torch_internals import pytree
from torchloom.base.torch_numbers import depends_on_data, examples_of_symbols, expression_of
from torchloom.frontend.pytorch.aliases import written_by
from torchloom.frontend.pytorch.capture.arguments import Arguments
from torchloom.frontend.pytorch.capture.findings import Findings, user_inputs
from torchloom.frontend.pytorch.capture.guards import is_about_small_sizes, may_be_zero
from torchloom.frontend.pytorch.capture.recorded_sizes import computed_nodes
from torchloom.frontend.pytorch.capture.retraces import (
    Retrace,
    are_identical,
    is_idle,
)
from torchloom.frontend.pytorch.operators import ANSWER, function_name_of, op_name_of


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
        sizes = examples | small.values
        # The model divides by this size, or takes a remainder that the trace knows to be of a
        # number that is not negative. PyTorch asserts that.
        with suppress(ZeroDivisionError, AssertionError):
            if _would_refuse(program, small, sizes):
                cut = arguments.with_examples(lambda xs: [_cut(*x, sizes) for x in zip(xs, inputs)])
                if (other := retrace(cut)[0]) is not None:
                    _waive(program, other, small, symbols)


def _symbols(sizes: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(tree for tree in map(_tree, sizes) if tree.is_Symbol))


def _would_refuse(program: ExportedProgram, small: _SmallSize, sizes: dict[Any, Any]) -> bool:
    """Whether a call with these sizes fails a check that a second trace might waive."""

    def sizes_of(node: fx.Node) -> list[Any]:
        shape = map(_tree, node.meta["val"].shape)
        return [size.xreplace(sizes) for size in shape if size.has(*small.symbols)]

    computed = computed_nodes(program.graph, {program.graph.output_node()})
    for node in program.graph.nodes:
        name = function_name_of(node.target)
        # Export takes every axis to be long enough for a slice to start in it.
        if name == "slice" and not small.size and any(n.is_negative for n in sizes_of(node)):
            return True
        if name == "squeeze" and node not in computed and 1 in sizes_of(node):
            return True
    return any(
        _fails(guard.fact | guard.unless, sizes) and is_about_small_sizes(guard.fact)
        for guard in Findings.of(program).guards
    )


def _fails(fact: Any, sizes: dict[Any, Any]) -> bool:
    """`sizes` may make it undefined, and then no second trace can help."""
    with suppress(ZeroDivisionError, AssertionError):
        return bool(
            fact.xreplace({x: sizes.get(may_be_zero(x), x) for x in fact.free_symbols})
            == sympy.false
        )
    return False


def _waive(
    program: ExportedProgram, other: ExportedProgram, small: _SmallSize, symbols: tuple[Any, ...]
) -> None:
    """Adds the waivers that `other`, the trace at the small size, justifies."""
    ours, theirs = Findings.of(program), Findings.of(other)

    def condition(*facts: Any) -> Any:
        """That a call has the small size, takes the path of `other`, and satisfies the `facts`."""
        rest = sympy.And(*map(small.applied_to, [*facts, *(x.fact for x in theirs.guards)]))
        if not rest.free_symbols <= set(symbols):
            return sympy.false
        return sympy.And(*(sympy.Eq(symbol, small.size) for symbol in small.symbols), rest)

    if ours.result != theirs.result or any(map(_asserts_on_data, other.graph.nodes)):
        return
    if not ours.floats.covers(theirs.floats):
        return
    if _have_the_same_ops(program, other, small):
        # The other trace is not compiled, so no check confirms the sizes of its results. They are
        # right only where its ops' guards hold too, and where no further size is small.
        others_are_large = (symbol > 1 for symbol in symbols if symbol not in small.symbols)
        ours.waiver |= condition(*others_are_large, *theirs.guards_of_ops)
    if _has_empty_results(program, small) and _has_empty_results(other, small):
        unless = condition(*_same_empty_results(program, other))
        ours.guards = [
            x._replace(unless=x.unless | unless) if may_be_zero(x.fact).has(*small.symbols) else x
            for x in ours.guards
        ]


def _asserts_on_data(node: fx.Node) -> bool:
    if (name := function_name_of(node.target)) == "_assert_scalar":
        return any(depends_on_data(x.meta["val"]) for x in node.all_input_nodes)
    return name in ("_assert_async", ANSWER)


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
    # What a write does depends on layouts, which the ops do not show. A subgraph may hide one.
    nodes = (*program.graph.nodes, *other.graph.nodes)
    if any(written_by(node) or node.op == "get_attr" for node in nodes):
        return False
    numbering = _ValueNumbering(small)
    theirs = numbering.of_results(other, has_true_sizes=True)
    ours = numbering.of_results(program, has_true_sizes=False)
    return ours == theirs


class _ValueNumbering:
    """Gives equal names to the values that graphs compute in the same way."""

    def __init__(self, small: _SmallSize) -> None:
        self._small = small
        self._names: dict[Hashable, str] = {}
        self._shapes: dict[str, list[str]] = {}
        self._constants: list[Any] = []

    def of_results(self, program: ExportedProgram, has_true_sizes: bool) -> list[str]:
        """The names of the graph's results.

        Only a trace at the small size `has_true_sizes`: the other recorded them for larger inputs.
        """
        names: dict[fx.Node, Any] = {}
        from_sizes, state = set(user_inputs(program)), self._state(program)
        for node in program.graph.nodes:
            value, sources = node.meta.get("val"), node.all_input_nodes
            is_size = isinstance(value, torch.SymInt) and not depends_on_data(value)
            if is_size and from_sizes.issuperset(sources):
                from_sizes.add(node)
                size = self._small.value_of(value)
                names[node] = int(size) if size.is_Integer else size
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), names.__getitem__)
            if is_idle(node) or self._is_idle_expand(node, args):
                names[node] = names[sources[0]]
                continue
            key = state.get(node) or str(node.target), repr((args, kwargs))
            names[node] = self._names.setdefault(key, f"%{len(self._names)}")
            if has_true_sizes and isinstance(value, torch.Tensor):
                self._shapes[names[node]] = [str(self._small.value_of(n)) for n in value.shape]
        return [repr(names[x] if isinstance(x, fx.Node) else x) for x in _outputs(program)]

    def _state(self, program: ExportedProgram) -> dict[fx.Node, Hashable]:
        """Tells weights apart by their path, and constants by value. Node names may clash."""
        keys: dict[fx.Node, Hashable] = {}
        nodes = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(nodes, program.graph_signature.input_specs):
            if spec.target in program.constants:
                self._constants.append(x := program.constants[spec.target])
                equals = (n for n, y in enumerate(self._constants) if are_identical(x, y))
                keys[node] = "constant", next(equals)
            elif spec.target:
                keys[node] = "weight", spec.target
        return keys

    def _is_idle_expand(self, node: fx.Node, args: Any) -> bool:
        if op_name_of(node.target) != "expand" or (shape := self._shapes.get(args[0])) is None:
            return False
        sizes = list(map(str, args[1]))
        return len(sizes) == len(shape) and all(m in (n, "-1") for m, n in zip(sizes, shape))
