"""A separable op within one thread of a GPU: a loop over the taps of each axis, the last innermost.

Any op allows that order. Results that differ in no reduced axis go through the loops together, so
their taps are looked up once and their loads are under way at the same time.
"""

from collections.abc import Sequence

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import SeparableOp
from torchloom.lowering.builder.taps import AxisReduction, axis_reductions
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import Dim


class NestedTaps:
    def __init__(self, s: Scheduling, op: SeparableOp) -> None:
        self.s, self.op, self.dtypes = s, op, [dtype_of(x.type) for x in op.inputs]
        self.reductions = list(axis_reductions(s.b, op, s.kernel.indexing, s.elements.at))

    def are_shared_along(self, axis: int) -> bool:
        """Whether the kernel's results have the same taps all along their `axis`."""
        return all(self.s.kernel.crop[r.dim].follower != axis for r in self.reductions)

    def stage_for(self, results: Sequence[Shape]) -> Stage:
        """The op's elements. Those that the kernel's `results` need are computed now."""
        crop = self.s.kernel.crop
        needed = [
            tuple(start + (0 if axis is None else index[axis]) for axis, start, _ in crop)
            for index in results
        ]
        windows = {tuple(index[r.dim] for r in self.reductions) for index in needed}
        is_shared = len(needed) > len(windows) == 1
        known = dict(zip(needed, self._reduced(self.reductions, needed))) if is_shared else {}
        return lambda index: known.get(index) or self._reduced(self.reductions, [index])[0]

    def _reduced(
        self, reductions: Sequence[AxisReduction], indices: Sequence[Shape]
    ) -> list[list[Value]]:
        if not reductions:
            return [[self.s.elements.at(x, index) for x in self.op.inputs] for index in indices]
        b, (r, *inner), width = self.s.b, reductions, len(self.dtypes)
        output = indices[0][r.dim]

        def states(flat: Sequence[Value]) -> list[Sequence[Value]]:
            return [flat[n : n + width] for n in range(0, len(flat), width)]

        def with_tap(k: Dim, old: Sequence[Value]) -> list[Value]:
            at = r.position(output, k)
            taps = self._reduced(inner, [replaced(index, r.dim, at) for index in indices])
            return [x for pair in zip(states(old), taps) for x in r.combine(output, k, *pair)]

        def step(k: Dim, *old: Value) -> list[Value]:
            exists = r.tables is not None or r.exists(output, k)
            return b.branch(exists, lambda: with_tap(k, old), lambda: list(old))

        sums = b.fold(r.count(output), r.identity(self.dtypes) * len(indices), step)
        return [r.finish(state) for state in states(sums)]
