"""A separable op within one thread of a GPU: a loop over the taps of each axis, the last innermost.

Any op allows that order, unless it goes forwards. Results that differ in no reduced axis go through
the loops together, so their taps are looked up once and their loads are under way at the same time.
Neighbours along a pool's first axis share the rows that their windows have in common.
"""

from collections.abc import Sequence

from torchloom.dialects.loom import SeparableOp
from torchloom.dialects.loom_axes import AxisKind
from torchloom.lowering.builder.taps import (
    AxisReduction,
    axis_reductions,
    goes_forwards,
    read_inputs,
)
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.grid_bytes import ByteRows
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import Dim

_MOST_UNROLLED_TAPS = 16
_LONGEST_UNROLLED_RANGE = 8


def slides(op: SeparableOp) -> bool:
    """Whether it is a pool whose neighbours along the first axis share most of their windows."""
    first = next(iter(op.axes)).data
    is_plain = first.kind is AxisKind.WINDOW and op.combiner.data in ("sum", "max")
    return (
        is_plain and first.dilation == 1 and 4 * first.stride <= first.taps <= _MOST_UNROLLED_TAPS
    )


class NestedTaps:
    def __init__(self, body: KernelBody, op: SeparableOp) -> None:
        self.body, self.op = body, op
        self.reductions = axis_reductions(body.b, op, body.kernel.indexing, body.elements.at)

    def stage_for(self, results: Sequence[Shape]) -> Stage:
        """The op's elements. Those that the kernel's `results` need are computed now."""
        crop = self.body.kernel.crop
        needed = [
            tuple(start + (0 if axis is None else index[axis]) for axis, start, _ in crop)
            for index in results
        ]
        windows = {tuple(index[reduction.dim] for reduction in self.reductions) for index in needed}
        is_shared = len(needed) > len(windows) == 1
        known = dict(zip(needed, self._in_order(needed))) if is_shared else {}
        if not is_shared and len(needed) > 1 and slides(self.op):
            known = {index: self._from_shared_rows(index) for index in needed}
        return lambda index: known.get(index) or self._in_order([index])[0]

    def _from_shared_rows(self, index: Shape) -> list[Value]:
        b, (reduction, *inner) = self.body.b, self.reductions
        output = index[reduction.dim]
        state = identity = [b.broadcast(x, b.lanes_in(*index)) for x in reduction.identity()]
        for k in range(reduction.axis.taps):
            at = replaced(index, reduction.dim, reduction.position(output, k))

            def row() -> list[Value]:
                exists = reduction.exists(output, k)
                return b.branch(exists, lambda: self._reduced(inner, [at])[0], lambda: identity)

            tap = b.shared(("row", self.op, at), row, lambda _: b.depth)
            state = reduction.combine(output, k, state, tap)
        return state

    def _in_order(self, indices: Sequence[Shape]) -> list[list[Value]]:
        def flat(reductions: Sequence[AxisReduction]) -> list[Value]:
            return [x for state in self._reduced(reductions, indices) for x in state]

        values = self.body.b.branch(
            goes_forwards(self.op, self.body.kernel.indexing),
            lambda: flat(self.reductions[::-1]),
            lambda: flat(self.reductions),
        )
        return self._states(values)

    def _states(self, flat: Sequence[Value]) -> list[list[Value]]:
        width = len(self.op.inputs)
        return [list(flat[n : n + width]) for n in range(0, len(flat), width)]

    def _reduced(
        self, reductions: Sequence[AxisReduction], indices: Sequence[Shape]
    ) -> list[list[Value]]:
        if not reductions:
            return [read_inputs(self.op, self.body.elements.at, index) for index in indices]
        b, (reduction, *inner), states = self.body.b, reductions, self._states
        output = indices[0][reduction.dim]
        for later in inner:  # Its tables are read here once, and not under each tap's condition.
            later.count(indices[0][later.dim])

        def with_tap(k: Dim, old: Sequence[Value]) -> list[Value]:
            at = reduction.position(output, k)
            taps = self._reduced(inner, [replaced(index, reduction.dim, at) for index in indices])
            return [
                x for pair in zip(states(old), taps) for x in reduction.combine(output, k, *pair)
            ]

        is_scalar_pass = not inner and b.lanes_in(*indices[0]) == 1
        rows = ByteRows.of(self.body.kernel, self.op, reduction) if is_scalar_pass else None
        # A loop of constant length is unrolled, and then has its addresses as constant offsets.
        is_short = isinstance(reduction.limit, int) and reduction.limit <= _LONGEST_UNROLLED_RANGE
        count = reduction.count(output)
        steps = reduction.limit if is_short and not (rows or reduction.axis.taps) else count

        def step(k: Dim, *old: Value) -> list[Value]:
            exists = (bool(reduction.tables) and steps == count) or reduction.exists(output, k)
            return b.branch(exists, lambda: with_tap(k, old), lambda: list(old))

        identity = [b.broadcast(x, b.lanes_in(*indices[0])) for x in reduction.identity()]

        def tap_by_tap() -> list[Value]:
            return b.fold(steps, identity * len(indices), step)

        sums = rows.sums(self.body, reduction, indices, tap_by_tap) if rows else tap_by_tap()
        return [reduction.finish(state) for state in states(sums)]
