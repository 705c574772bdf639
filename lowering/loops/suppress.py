"""The schedule for `loom.suppress`: a vector of boxes at a time meets the boxes kept so far."""

import math

from torchloom.dialects.builtin_types import INDEX, dtype_of
from torchloom.dialects.loom import SuppressOp
from torchloom.dialects.plans import Suppress
from torchloom.lowering.builder.overlaps import Rectangle, greater
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import allocate, allocate_dense, reload, store
from torchloom.lowering.loops.schedule import KernelBody, TiledSchedule, anchor_of
from torchloom.lowering.loops.tiling import Span, Tiler
from torchloom.shape_lib.dtypes import BOOL, FLOAT64, INT64
from torchloom.shape_lib.symbolic import Dim, ceil_div, equal, minimum

_FIELDS = len(Rectangle._fields)


def suppress_tiler(kernel: Kernel) -> Tiler:
    return Tiler([Span.of(kernel.shape[0])])


class SuppressSchedule(TiledSchedule[Suppress]):
    def __init__(self, kernel: Kernel, plan: Suppress) -> None:
        self.op = anchor_of(kernel, plan, SuppressOp)
        super().__init__(kernel, plan, suppress_tiler(kernel))
        self.require_whole(0, "as a box may overlap any before it")

    def emit(self, body: KernelBody) -> None:
        for _ in self.tiles(body.b, [0]):
            _Suppression(body, self.op, self.plan.lanes * self.plan.registers).run()


class _Suppression:
    def __init__(self, body: KernelBody, op: SuppressOp, lanes: int) -> None:
        self.b, self.read, self.op, self.lanes = body.b, body.elements.at, op, lanes
        [self.result], [self.count] = body.destinations, body.kernel.shape
        self.threshold = self.b.value(body.elements.scalars[op.threshold], FLOAT64)
        self.limit = self.b.value(body.elements.scalars[op.limit], INDEX)
        self.dtype = dtype_of(op.boxes.type)
        self.starts = allocate(self.b, [self.count + 1], INT64)
        self.kept = allocate_dense(self.b, (self.count, _FIELDS), (0, 1), self.dtype)
        self.waiting = allocate_dense(self.b, (lanes, _FIELDS), (1, 0), self.dtype)

    def run(self) -> None:
        b = self.b
        for n in b.each(self.count):
            self.result.store(b, [n], b.constant(False, BOOL))
        b.fold(self._find_groups(), [], self._group)

    def _index(self, value: Value) -> Dim:
        return self.b.index(value, 0, self.count)

    def _find_groups(self) -> Dim:
        """Stores where each group starts, and then where the last one ends. Gives their number."""
        b, groups = self.b, self.op.groups

        def note(n: Dim, found: Value, previous: Value) -> list[Value]:
            store(b, self.starts, self._index(found), b.value(n + 1, INT64))
            own = self.read(groups, (n + 1,))
            return [found + own.ne(previous).to(INT64), own]

        store(b, self.starts, 0, b.constant(0, INT64))
        found, _ = b.fold(self.count - 1, [b.constant(1, INT64), self.read(groups, (0,))], note)
        store(b, self.starts, self._index(found), b.value(self.count, INT64))
        return self._index(found)

    def _group(self, group: Dim) -> list[Value]:
        b = self.b
        start, end = (self._index(reload(b, self.starts, group + n)) for n in (0, 1))

        def step(n: Dim, taken: Value) -> list[Value]:
            first = start + n * self.lanes
            return b.branch(
                taken < self.limit, lambda: self._vector(first, end, taken), lambda: [taken]
            )

        b.fold(ceil_div(end - start, self.lanes), [b.constant(0, INDEX)], step)
        return []

    def _vector(self, first: Dim, end: Dim, taken: Value) -> list[Value]:
        """Decides on the boxes from `first`, and gives how many the group has kept after that."""
        b, lane = self.b, self.b.lane(self.lanes)
        positions = minimum(first + lane, self.count - 1)
        boxes = Rectangle.of([self.read(self.op.boxes, (positions, n)) for n in range(4)])

        def meet(k: Dim, worst: Value) -> list[Value]:
            other = Rectangle(*(self.kept.reload(b, (k, n)) for n in range(_FIELDS)))
            return [greater(boxes.overlap(other), worst)]

        def stands(worst: Value) -> Value:
            return ~(worst.to(FLOAT64) > self.threshold) & b.value(first + lane < end, BOOL)

        def consider(n: Dim, taken: Value, worst: Value) -> list[Value]:
            def keep() -> list[Value]:
                box = Rectangle(*(self.waiting.reload(b, (n, k)) for k in range(_FIELDS)))
                for k, value in enumerate(box):
                    self.kept.store(b, (self._index(taken), k), value)
                self.result.store(b, [first + n], b.constant(True, BOOL))
                return [taken + 1, greater(boxes.overlap(box), worst)]

            is_left = b.any_lane(stands(worst) & b.value(equal(lane, n), BOOL))
            return b.branch(is_left & (taken < self.limit), keep, lambda: [taken, worst])

        def one_by_one() -> list[Value]:
            for k, values in enumerate(boxes):
                self.waiting.store(b, (lane, k), values)
            return b.fold(self.lanes, [taken, worst], consider)[:1]

        none = b.broadcast(b.constant(-math.inf, self.dtype), self.lanes)
        [worst] = b.fold(self._index(taken), [none], meet)
        return b.branch(b.any_lane(stands(worst)), one_by_one, lambda: [taken])
