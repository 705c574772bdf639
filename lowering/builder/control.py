"""Loops and branches, in scalar and in vector code."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from xdsl.dialects import cf, scf
from xdsl.dialects.builtin import IndexType, IntegerAttr, UnitAttr, i64
from xdsl.ir import Attribute, Block, Region

from torchloom.dialects.builtin_types import INDEX, value_type
from torchloom.dialects.loom import BLOCK, THREAD, THREADED
from torchloom.dialects.upstream import ParallelOp
from torchloom.lowering.builder.arithmetic import Arithmetic
from torchloom.lowering.builder.scopes import Scope
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import BOOL
from torchloom.shape_lib.symbolic import Cond, Dim, Symbol, surely

Condition: TypeAlias = Value | Cond | bool
Side: TypeAlias = Callable[[], list[Value] | None]


class Builder(Arithmetic):
    """`mask` is the lanes that the branches around the current op leave active, or None for all."""

    mask: Value | None = None

    def _loop_scope(self, count: Dim, *carried: Value) -> tuple[Scope, Symbol, list[Value]]:
        block = Block(arg_types=[IndexType(), *(value.ssa.type for value in carried)])
        index = Symbol("i", 0, count - 1)
        self.bind(index, self.wrap(block.args[0], depth=self.depth + 1))
        return Scope(block), index, [self.value(n, INDEX) for n in (0, count, 1)]

    def each(self, count: Dim, threaded: bool = False) -> Iterator[Dim]:
        """`for i in b.each(n):` builds a loop whose iterations do not depend on each other."""
        if surely(count <= 0):
            return
        if count == 1 and not threaded:
            yield 0
            return
        yield from self._parallel(count, {THREADED: UnitAttr()} if threaded else {})

    def each_mapped(self, count: Dim, mapping: str, threads: int = 0) -> Iterator[Dim]:
        """A loop over blocks of `threads` (`BLOCK`), or over the threads of one (`THREAD`)."""
        marks: dict[str, Attribute] = {BLOCK: IntegerAttr(threads, i64), THREADED: UnitAttr()}
        return self._parallel(count, marks if mapping == BLOCK else {mapping: UnitAttr()})

    def _parallel(self, count: Dim, marks: dict[str, Attribute]) -> Iterator[Dim]:
        scope, index, limits = self._loop_scope(count)
        scope.is_task, scope.is_remote = (
            THREADED in marks,
            not marks.keys().isdisjoint((BLOCK, THREAD)),
        )
        with self.entered(scope):
            yield 0 if count == 1 else index
            self.add(scf.ReduceOp())
        low, high, step = ([limit.ssa] for limit in limits)
        self.add(ParallelOp(low, high, step, Region(scope.block))).attributes |= marks

    def fold(
        self, count: Dim, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Runs `step(i, *carried)` for each i below `count` in turn, and gives the last results."""
        if surely(count <= 0) or count == 1:
            return list(step(0, *initial) if count == 1 else initial)
        scope, index, limits = self._loop_scope(count, *initial)
        with self.entered(scope):
            carried = [
                self.wrap(arg, like.dtype) for arg, like in zip(scope.block.args[1:], initial)
            ]
            results = zip(step(index, *carried), initial, strict=True)
            self.add(scf.YieldOp(*(self.broadcast(new, old.lanes).ssa for new, old in results)))
        low, high, stride = (limit.ssa for limit in limits)
        loop = self.add(scf.ForOp(low, high, stride, [value.ssa for value in initial], scope.block))
        return [self.wrap(result, like.dtype) for result, like in zip(loop.results, initial)]

    def when(
        self, condition: Condition, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        """A branch. Only the side that is taken runs, so it may guard a read."""
        return self.branch(condition, lambda: [then()], lambda: [otherwise()])[0]

    def branch(self, condition: Condition, then: Side, otherwise: Side = list) -> list[Value]:
        """As `when`, for any number of results; a side without any may return None."""
        if isinstance(condition, bool):
            return (then() if condition else otherwise()) or []
        test = self.value(condition, BOOL)
        if test.lanes == 1:
            return self._if(test, then, otherwise)
        sides = self._masked(test, then), self._masked(~test, otherwise)
        return [self.select(test, a, b) for a, b in zip(*sides)]

    def lazily(self, condition: Condition, then: Side, otherwise: Side) -> list[Value]:
        """As `branch`, for sides that do no harm in the other lanes, and so need no mask."""
        if isinstance(condition, bool) or (test := self.value(condition, BOOL)).lanes == 1:
            return self.branch(condition, then, otherwise)
        sides = (
            self._if(self.any_lane(test), then, None),
            self._if(self.any_lane(~test), otherwise, None),
        )
        return [self.select(test, a, b) for a, b in zip(*sides)]

    def _masked(self, lanes: Value, side: Side) -> list[Value]:
        outer = self.mask
        self.mask = lanes if outer is None else outer & lanes
        try:
            return self._if(self.any_lane(self.mask), side, None)
        finally:
            self.mask = outer

    def _if(self, test: Value, then: Side, otherwise: Side | None) -> list[Value]:
        """Without `otherwise`, the results are arbitrary if the test fails."""
        scopes = Scope(Block(), is_branch=True), Scope(Block(), is_branch=True)
        with self.entered(scopes[0]):
            taken = then() or []
        if otherwise is None and scopes[0].block.is_empty:
            return taken
        with self.entered(scopes[1]):
            other = (otherwise() or []) if otherwise else [self.constant(0, v.dtype) for v in taken]
        if all(scope.block.is_empty for scope in scopes):
            return [self.select(test, a, b) for a, b in zip(taken, other)]
        lanes = [max(a.lanes, b.lanes) for a, b in zip(taken, other, strict=True)]
        for scope, values in zip(scopes, (taken, other)):
            with self.entered(scope):
                self.add(scf.YieldOp(*(self.broadcast(v, n).ssa for v, n in zip(values, lanes))))
        types = [value_type(value.dtype, n) for value, n in zip(taken, lanes)]
        first, second = (Region(scope.block) for scope in scopes)
        branch = self.add(scf.IfOp(test.ssa, types, first, second))
        return [self.wrap(result, like.dtype) for result, like in zip(branch.results, taken)]

    def check(self, condition: Condition, message: str) -> None:
        """Ends the call with an `InputError` unless `condition` holds."""
        if condition is True:
            return
        test = self.value(condition, BOOL)
        if test.lanes > 1 and self.mask is not None:
            test = test | ~self.mask
        test = self.all_lanes(test)
        self.shared(
            ("check", test.ssa),
            lambda: self.add(cf.AssertOp(test.ssa, message)),
            lambda _: self.depth,
        )
