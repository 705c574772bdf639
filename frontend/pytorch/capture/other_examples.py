"""Finds example inputs that take the other side of a branch on their sizes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram

from torchloom.base.errors import CompileError
from torchloom.base.torch_exports import shapes_of
from torchloom.base.torch_internals import pytree
from torchloom.base.torch_numbers import (
    dynamic_range,
    examples_of_symbols,
    expression_of,
    symbol_of,
)
from torchloom.frontend.pytorch.capture.arguments import Arguments
from torchloom.frontend.pytorch.capture.findings import Findings, user_inputs
from torchloom.frontend.pytorch.layouts import memory_order
from torchloom.frontend.pytorch.size_search import Limits, Space
from torchloom.runtime.nesting import children_of

_MOST_ELEMENTS = 1 << 27  # An example is a real tensor.


class Example(NamedTuple):
    arguments: Arguments
    is_small: bool  # Only a size of 0 or 1 takes that side.
    distance: float  # from the earlier example, of the nearest sizes on that side


class OtherExamples:
    """`program` is the trace of `arguments`."""

    def __init__(self, program: ExportedProgram, arguments: Arguments) -> None:
        self._findings, self._arguments = Findings.of(program), arguments
        self._leaves = pytree.tree_leaves(arguments.examples)
        traced = [node.meta.get("val") for node in user_inputs(program)]
        equations = (x.fact for x in self._findings.guards if x.fact.is_Equality)
        equated = {symbol for fact in equations for symbol in fact.free_symbols}
        self._sizes = [_sizes_of(x, equated) for x in traced[: len(self._leaves)]]
        symbols = {symbol for sizes in self._sizes for n in sizes for symbol in n.free_symbols}
        start = {x: int(n) for x, n in examples_of_symbols(shapes_of(program)).items()}
        limits: dict[Any, Limits] = {
            x: (0, math.inf) if x in symbols else (n, n) for x, n in start.items()
        }
        branches = [guard.fact for guard in self._findings.guards if guard.is_branch]
        self._space = space = Space(start, limits, branches)
        self._is_allowed = space.satisfying([])
        for position, axis, dim in _dims(
            self._positions(), (arguments.dynamic_shapes or [None])[0]
        ):
            low, high = getattr(dim, "min", None), getattr(dim, "max", None)
            if self._sizes[position] and (isinstance(dim, torch.export.Dim) or dynamic_range(dim)):
                size = space.values(self._sizes[position][axis])
                self._is_allowed &= (size >= float(low or 0)) & (size <= float(high or math.inf))
        self._fits_memory = space.satisfying([])
        for x, sizes in zip(self._leaves, self._sizes):
            if isinstance(x, torch.Tensor):
                count = math.prod(map(space.values, sizes))
                self._fits_memory &= count <= max(_MOST_ELEMENTS, x.numel())
        self._small_sizes = (space.points < 2).sum(1)
        self._small_sizes -= sum(n < 2 for n in start.values())

    def flipping(self, number: int) -> Example | None:
        """One that passes the guards before guard `number`, and would be refused by that."""
        space, findings = self._space, self._findings
        guards = [guard.fact | guard.unless for guard in findings.guards]
        flips = self._is_allowed & space.satisfying(guards[:number])
        flips &= ~space.satisfying([guards[number] | findings.waiver])
        if not len(rows := np.flatnonzero(flips)):
            return None
        if not len(rows := rows[self._fits_memory[rows]]):
            raise CompileError(f"only inputs of over {_MOST_ELEMENTS:,} elements lead there")
        # The model may well need what its ops asked for, such as equal sizes.
        needs = [x.fact for x in findings.guards[number:] if not x.is_branch]
        misses = np.zeros(len(rows), int)
        for facts, weight in (
            (needs, len(findings.guards_of_ops) + 1),
            (findings.guards_of_ops, 1),
        ):
            misses += weight * sum(~space.satisfying([fact])[rows] for fact in facts)
        row = rows[np.lexsort((misses, self._small_sizes[rows].clip(0)))[0]]
        point = space.point(row)
        shapes = [[int(n.xreplace(point)) for n in sizes] for sizes in self._sizes]
        changed = self._arguments.with_examples(lambda xs: list(map(_resized, xs, shapes)))
        return Example(changed, bool(self._small_sizes[row] > 0), float(space.distances[rows[0]]))

    def _positions(self) -> Any:
        spec = pytree.tree_structure(self._arguments.examples)
        return pytree.tree_unflatten(range(len(self._leaves)), spec)


def _sizes_of(x: Any, equated: set[Any]) -> list[Any]:
    """Those of a tensor, or a dynamic integer itself. What a guard has `equated` may differ."""

    def form(size: Any) -> Any:
        is_own = isinstance(size, torch.SymInt) and symbol_of(size) in equated
        return symbol_of(size) if is_own and expression_of(size).is_Atom else expression_of(size)

    sizes = x.shape if isinstance(x, torch.Tensor) else [x] if isinstance(x, torch.SymInt) else []
    return list(map(form, sizes))


def _dims(positions: Any, dims: Any) -> Iterator[tuple[int, int, Any]]:
    """Each entry of `dynamic_shapes`, with its leaf and its axis."""
    entries = children_of(dims)
    if isinstance(positions, int):
        yield from ((positions, axis, dim) for axis, dim in (entries or {0: dims}).items())
    elif entries and (children := children_of(positions)):
        for key in entries.keys() & children.keys():
            yield from _dims(children[key], entries[key])


def _resized(x: Any, sizes: list[int]) -> Any:
    """A trace never reads an example's elements."""
    if not isinstance(x, torch.Tensor):
        return sizes[0] if sizes else x
    if list(x.shape) == sizes:
        return x
    return torch.empty_permuted(sizes, memory_order(x), dtype=x.dtype, device=x.device)
