"""Gives the variables that both sides of an `if` have set one value each, for what follows it.

Sample sizes suggest which formula holds on both sides. The program then checks it in each call.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import SymInt, Tensor, fx

from torchloom.base.torch_internals import (
    FakeTensor,
    current_tracer,
    node_of,
    outside_of_the_trace,
    pytree,
    schema_of,
)
from torchloom.base.torch_numbers import depends_on_data, expression_of
from torchloom.frontend.pytorch.capture.symbolic_pools import TWINS, define_on_numbers
from torchloom.frontend.pytorch.layouts import has_gaps, memory_order
from torchloom.frontend.pytorch.operators import BRANCHING, CHOSEN, function_name_of
from torchloom.frontend.pytorch.size_search import Space

_WITNESSES = 4  # sizes at which each side's ops are tried
_SYMBOLIC = SymInt, torch.SymFloat, torch.SymBool
_DIFFERENT: Any = object()


class NotJoinedError(Exception):
    """The sides of an `if` need a trace each."""


def _fake_chosen(_: Any, then: Sequence[Tensor], __: Any, sizes: Any, orders: Any) -> list[Tensor]:
    results = []
    for x in then:
        rank = x.dim()
        results.append(
            torch.empty_permuted(sizes[:rank], orders[:rank], dtype=x.dtype, device=x.device)
        )
        sizes, orders = sizes[rank:], orders[rank:]
    return results


define_on_numbers(BRANCHING, "SymBool condition")
TWINS.define(
    f"{CHOSEN}(Tensor mark, Tensor[] then, Tensor[] otherwise, SymInt[] sizes, int[] orders)"
    " -> Tensor[]"
)
TWINS.impl(CHOSEN, _fake_chosen, "Meta")


class Sides:
    """`nodes` are each one's ops, after `mark`. A call may have the points that `is_possible`."""

    def __init__(
        self,
        condition: torch.SymBool,
        mark: Tensor,
        space: Space,
        is_possible: Any,
        nodes: Sequence[Sequence[fx.Node]],
        assume: Callable[[Any], None],
    ) -> None:
        self._condition, self._space, self._nodes, self._assume = condition, space, nodes, assume
        self._mark, tree = mark, expression_of(condition)
        self._trees, holds = (tree, ~tree), space.satisfying([tree])
        self._points = is_possible & holds, is_possible & ~holds
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def require(self, facts: Iterable[Any]) -> None:
        if not self._space.satisfying(facts)[self._points[0] | self._points[1]].all():
            raise NotJoinedError("a side holds only for some sizes")

    def joined(self, then: Mapping[str, Any], otherwise: Mapping[str, Any]) -> dict[str, Any]:
        """It omits a variable that has no one value."""
        for nodes, points in zip(self._nodes, self._points):
            self._try_ops(nodes, points)
        values = {
            name: self._value(x, otherwise[name]) for name, x in then.items() if name in otherwise
        }
        results = dict(zip(map(id, self._pairs), self._chosen()))

        def filled(x: Any) -> Any:
            return results[id(x.pair)] if isinstance(x, _Choice) else x

        return {
            name: x if x is then[name] else pytree.tree_map(filled, x)
            for name, x in values.items()
            if x is not _DIFFERENT
        }

    def _value(self, a: Any, b: Any) -> Any:
        if a is b or (type(a) is type(b) and type(a) in (int, str) and a == b):
            return a
        if type(a) is type(b) is tuple and len(a) == len(b):
            items = tuple(map(self._value, a, b))
            return _DIFFERENT if any(x is _DIFFERENT for x in items) else items
        if {type(a), type(b)} in ({SymInt}, {SymInt, int}):
            return self._integer(a, b)
        if type(a) is type(b) is FakeTensor and _are_alike(a, b):
            if self._is_idle(0, a, b):
                return a
            if self._is_idle(1, b, a):
                return b
            self._pairs.append((a, b))
            return _Choice(self._pairs[-1])
        return _DIFFERENT

    def _are_equal(self, side: int, a: Any, b: Any) -> bool:
        """Whether they seem to be on this side."""
        facts = [sympy.Eq(expression_of(a), expression_of(b), evaluate=False)]
        is_known = self._space.can_compute(facts[0])
        return is_known and bool(self._space.satisfying(facts)[self._points[side]].all())

    def _assume_equal(self, side: int, a: Any, b: Any) -> None:
        if (x := expression_of(a)) != (y := expression_of(b)):
            self._assume(self._trees[1 - side] | sympy.Eq(x, y, evaluate=False))

    def _integer(self, a: Any, b: Any) -> Any:
        if any(isinstance(x, SymInt) and depends_on_data(x) for x in (a, b)):
            raise NotJoinedError("a number depends on data")
        for x in self._guesses(a, b):
            if self._are_equal(0, a, x) and self._are_equal(1, b, x):
                self._assume_equal(0, a, x)
                self._assume_equal(1, b, x)
                return x
        return torch.sym_ite(self._condition, a, b)

    def _guesses(self, a: Any, b: Any) -> Iterator[Any]:
        """Formulas without a condition are far quicker to trace, and give better code."""
        yield from sorted((a, b), key=lambda x: not isinstance(x, int))
        for k in sorted(int(x) for x in self._trees[0].atoms(sympy.Integer) if x > 1):
            for x in (b, a):
                yield (x + k - 1) // k * k
                yield x // k * k
        yield torch.sym_max(a, b)
        yield torch.sym_min(a, b)

    def _is_idle(self, side: int, result: Tensor, source: Tensor) -> bool:
        """Whether this side only pads and crops `source`, by nothing where the other is taken.

        Its ops then serve both sides.
        """
        node: Any = node_of(result, current_tracer())
        equal: list[tuple[Any, Any]] = []
        while node is not node_of(source, current_tracer()):
            if node not in self._nodes[side]:
                return False
            name, before = function_name_of(node.target), node.all_input_nodes[0]
            if name in ("pad", "constant_pad_nd"):
                equal += [(_example(n), 0) for n in node.args[1]]
            elif name in ("slice", "alias", "contiguous"):
                equal += zip(_example(node).shape, _example(before).shape)
            else:
                return False
            node = before
        if not all(self._are_equal(1 - side, *pair) for pair in equal):
            return False
        for pair in equal:
            self._assume_equal(1 - side, *pair)
        return True

    def _chosen(self) -> Sequence[Tensor]:
        if not self._pairs:
            return []
        sizes = [self._integer(*x) for a, b in self._pairs for x in zip(a.shape, b.shape)]
        orders = [axis for a, _ in self._pairs for axis in memory_order(a)]
        then, otherwise = map(list, zip(*self._pairs))
        results: Sequence[Tensor] = getattr(torch.ops.torchloom, CHOSEN)(
            self._mark, then, otherwise, sizes, orders
        )
        return results

    def _try_ops(self, nodes: Sequence[fx.Node], points: Any) -> None:
        """The examples may be on the other side, and have given the ops' results wrong sizes."""
        for x in pytree.tree_leaves([_example(x) for n in nodes for x in (n, *n.all_input_nodes)]):
            numbers = x.shape if isinstance(x, Tensor) else [x]
            if any(isinstance(n, _SYMBOLIC) and depends_on_data(n) for n in numbers):
                raise NotJoinedError("a size depends on data")
        rows = np.flatnonzero(points)
        for row in rows[: len(rows) // 2 + 1 : len(rows) // (2 * _WITNESSES) + 1]:
            for node in nodes:
                if schema_of(node.target) and function_name_of(node.target) not in (
                    BRANCHING,
                    CHOSEN,
                ):
                    self._try_op(node, row)

    def _try_op(self, node: fx.Node, row: int) -> None:
        def plain(x: Any) -> Any:
            if isinstance(x, Tensor):
                sizes = list(map(plain, x.shape))
                return torch.empty_permuted(sizes, memory_order(x), dtype=x.dtype, device="meta")
            if not isinstance(x, _SYMBOLIC):
                return x
            kind = (
                int if isinstance(x, SymInt) else float if isinstance(x, torch.SymFloat) else bool
            )
            return kind(self._space.value_at(expression_of(x), row))

        def shapes(nest: Any) -> list[Any]:
            return [x.shape for x in pytree.tree_leaves(nest) if isinstance(x, Tensor)]

        with outside_of_the_trace():
            args, kwargs = pytree.tree_map(plain, fx.map_arg((node.args, node.kwargs), _example))
            result = node.target(*args, **kwargs)  # type: ignore[operator]
            if shapes(result) != shapes(pytree.tree_map(plain, _example(node))):
                raise NotJoinedError("the examples do not show the sizes on a side")


class _Choice:
    """Stands for one of two tensors, until one op chooses among all such pairs."""

    def __init__(self, pair: tuple[Tensor, Tensor]) -> None:
        self.pair = pair


def _example(x: Any) -> Any:
    return x.meta.get("val") if isinstance(x, fx.Node) else x


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """Whether the ops that follow mean the same for both. Only a static 1 broadcasts."""
    if (a.dtype, a.device, a.dim()) != (b.dtype, b.device, b.dim()) or a.is_complex():
        return False
    static = [{n for n in pair if isinstance(n, int)} for pair in zip(a.shape, b.shape)]
    ones = [[isinstance(n, int) and n == 1 for n in x.shape] for x in (a, b)]
    orders = {memory_order(x, only_dense) for x in (a, b) for only_dense in (False, True)}
    is_dense = not (has_gaps(a) or has_gaps(b))
    return all(len(x) < 2 for x in static) and ones[0] == ones[1] and len(orders) == 1 and is_dense
