"""The schedule for `loom.sort`: a row drops the keys that are not wanted, and sorts the others."""

from collections.abc import Callable
from functools import partial

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import SortOp
from torchloom.dialects.plans import Sort
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import allocate, reload, store
from torchloom.lowering.loops.partition import Partitioner
from torchloom.lowering.loops.schedule import KernelBody, TiledSchedule, anchor_of
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import Span, Tiler
from torchloom.shape_lib.dtypes import BOOL, INT64
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.symbolic import Dim, ceil_div, minimum

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def sort_tiler(kernel: Kernel, op: SortOp) -> Tiler:
    return Tiler(list(map(Span.of, kernel.shape)), keys=kernel.indexing.shape(op.keys)[1])


class SortSchedule(TiledSchedule[Sort]):
    def __init__(self, kernel: Kernel, plan: Sort) -> None:
        self.op = anchor_of(kernel, plan, SortOp)
        super().__init__(kernel, plan, sort_tiler(kernel, self.op))
        self.require_whole(1, "as a key may belong anywhere in its row")

    def emit(self, body: KernelBody) -> None:
        kind = Partitioner if dtype_of(self.op.keys.type) is BOOL else _Sorter
        for rows, _ in self.tiles(body.b, (0, 1)):
            sorter = kind(body, self.op, self.plan)
            body.b.fold(rows.size, [], lambda n: sorter.sort(rows.start + n))


class _Sorter:
    """`keys` and `positions` have two halves. Each step moves them from one half to the other."""

    def __init__(self, body: KernelBody, op: SortOp, plan: Sort) -> None:
        self.b, self.plan, [self.result] = body.b, plan, body.destinations
        self.read = partial(body.elements.at, op.keys)
        self.dtype, self.length = dtype_of(op.keys.type), body.kernel.indexing.shape(op.keys)[1]
        self.wanted = minimum(body.kernel.shape[1], self.length)
        self.lanes = plan.lanes * plan.registers
        self.half = self.length + self.lanes  # A whole vector follows the last key.
        self.keys = allocate(self.b, [2 * self.half], self.dtype)
        self.positions = allocate(self.b, [2 * self.half], self.result.storage.dtype)
        self.starts = allocate(self.b, [_DIGITS], INT64)

    def sort(self, row: Dim) -> list[Value]:
        b = self.b

        def fill(index: Shape) -> None:
            store(b, self.keys, index[1], self.read(index))

        sweep(b, [Span.of(1, row), Span.of(self.length)], (0, 1), fill, self.plan.lanes, 1)
        self._pad(self.length)
        least, greatest = self._ends()
        low, high, ties = self._threshold(least, greatest)
        count = self._keep(low, high, ties)
        return b.branch(
            count <= self.plan.most_counted,
            lambda: self._place_by_counting(row, count),
            lambda: self._place_by_digits(row, count, least, high - least),
        )

    def _index(self, value: Value) -> Dim:
        return self.b.index(value, 0, self.length)

    def _pad(self, start: Dim) -> None:
        highest = self.b.constant(self.dtype.highest, self.dtype)
        store(self.b, self.keys, start + self.b.lane(self.lanes), highest)

    def _reduced(
        self,
        combine: Callable[[Value, Value], Value],
        initial: Value,
        term: Callable[[Dim, Value], Value],
    ) -> Value:
        """Combines a term for each position and key of the row, and of the padding."""
        b = self.b

        def step(n: Dim, so_far: Value) -> list[Value]:
            at = n * self.lanes + b.lane(self.lanes)
            return [combine(so_far, term(at, reload(b, self.keys, at)))]

        [vector] = b.fold(
            ceil_div(self.length, self.lanes), [b.broadcast(initial, self.lanes)], step
        )
        while (half := vector.lanes // 2) > 1:
            vector = combine(b.part(vector, range(half)), b.part(vector, range(half, 2 * half)))
        return combine(b.extract(vector, 0), b.extract(vector, 1))

    def _ends(self) -> tuple[Value, Value]:
        b, first = self.b, reload(self.b, self.keys, 0)
        return (
            self._reduced(Value.minimum, first, lambda _, key: key),
            self._reduced(Value.maximum, first, lambda at, x: b.select(at < self.length, x, first)),
        )

    def _threshold(self, least: Value, greatest: Value) -> tuple[Value, Value, Value]:
        """Bisects the range of the last wanted key, until hardly more keys than wanted are left.

        Gives the range, and how many of the keys within it to keep.
        """
        b = self.b
        wanted, length = b.value(self.wanted, INT64), b.value(self.length, INT64)

        def step(_: Dim, low: Value, high: Value, before: Value, up_to: Value) -> list[Value]:
            def halve() -> list[Value]:
                middle = (low & high) + ((low ^ high) >> 1)
                zero = b.constant(0, self.dtype)
                count = self._reduced(Value.__add__, zero, lambda _, x: (x <= middle).to(x.dtype))
                count = count.to(INT64)
                sides = [low, middle, before, count], [middle + 1, high, count, up_to]
                return [b.select(count >= wanted, *pair) for pair in zip(*sides)]

            is_open = (low < high) & (up_to > wanted + (wanted >> 2) + self.lanes)
            if self.dtype.bits < 64:  # The count must fit the keys' type.
                is_open &= length <= self.dtype.highest
            return b.branch(is_open, halve, lambda: [low, high, before, up_to])

        if self.wanted == self.length:
            return least, greatest, length
        start = [least, greatest, b.constant(0, INT64), length]
        low, high, before, _ = b.fold(self.dtype.bits, start, step)
        return low, high, b.select(low < high, length, wanted - before)

    def _keep(self, low: Value, high: Value, ties: Value) -> Dim:
        """Moves the keys that may be wanted to the second half, and gives their number."""
        b = self.b

        def move(at: Dim, count: Value, ties: Value) -> list[Value]:
            key, to = reload(b, self.keys, at), self.half + self._index(count)
            store(b, self.keys, to, key)
            store(b, self.positions, to, b.value(at, self.positions.dtype))
            is_tie = (key >= low) & (key <= high)
            is_kept = (key < low) | (is_tie & (ties > 0))
            return [count + is_kept.to(INT64), ties - is_tie.to(INT64)]

        def vector(n: Dim, *state: Value) -> list[Value]:
            first = n * self.lanes
            keys = reload(b, self.keys, first + b.lane(self.lanes))
            size = minimum(self.lanes, self.length - first)
            return b.branch(
                b.any_lane((keys < low) | ((keys <= high) & (state[1] > 0))),
                lambda: b.fold(size, state, lambda k, *state: move(first + k, *state)),
                lambda: list(state),
            )

        count, _ = b.fold(ceil_div(self.length, self.lanes), [b.constant(0, INT64), ties], vector)
        return self._index(count)

    def _write(self, row: Dim, start: Dim) -> list[Value]:
        for n in self.b.each(self.wanted):
            self.result.store(self.b, (row, n), reload(self.b, self.positions, start + n))
        return []

    def _place_by_counting(self, row: Dim, count: Dim) -> list[Value]:
        """A key's place is the number of those that precede it."""
        b, lane = self.b, self.b.lane(self.lanes)

        def vector(n: Dim) -> list[Value]:
            first = n * self.lanes
            own, at = (
                reload(b, self.keys, self.half + first + lane),
                b.value(first + lane, self.dtype),
            )

            def meet(k: Dim, places: Value) -> list[Value]:
                other = reload(b, self.keys, self.half + k)
                precedes = (other < own) | (other.eq(own) & (at > k))
                return [places + precedes.to(self.dtype)]

            [places] = b.fold(count, [b.broadcast(b.constant(0, self.dtype), self.lanes)], meet)
            store(b, self.keys, first + lane, places)
            return []

        self._pad(self.half + count)
        b.fold(ceil_div(count, self.lanes), [], vector)
        for n in b.each(count):
            place = self._index(reload(b, self.keys, n))
            store(b, self.positions, place, reload(b, self.positions, self.half + n))
        return self._write(row, 0)

    def _place_by_digits(self, row: Dim, count: Dim, least: Value, span: Value) -> list[Value]:
        """A radix sort, from the lowest digit to the highest in which the keys differ."""
        b = self.b

        def step(n: Dim, source: Value) -> list[Value]:
            shift = b.value(n * _DIGIT_BITS, self.dtype)

            def distribute() -> list[Value]:
                start = b.index(source, 0, self.half)
                self._distribute(count, start, lambda key: ((key - least) >> shift) & _DIGITS - 1)
                return [b.value(self.half - start, INT64)]

            return b.branch((span >> shift).to(BOOL), distribute, lambda: [source])

        [final] = b.fold(self.dtype.bits // _DIGIT_BITS, [b.value(self.half, INT64)], step)
        return self._write(row, b.index(final, 0, self.half))

    def _distribute(self, count: Dim, source: Dim, digit_of: Callable[[Value], Value]) -> None:
        b = self.b

        def next_place(key: Value) -> Value:
            digit = b.index(digit_of(key), 0, _DIGITS - 1)
            place = reload(b, self.starts, digit)
            store(b, self.starts, digit, place + 1)
            return place

        def tally(n: Dim) -> list[Value]:
            next_place(reload(b, self.keys, source + n))
            return []

        def accumulate(digit: Dim, start: Value) -> list[Value]:
            size = reload(b, self.starts, digit)
            store(b, self.starts, digit, start)
            return [start + size]

        def move(n: Dim) -> list[Value]:
            key = reload(b, self.keys, source + n)
            to = self.half - source + self._index(next_place(key))
            store(b, self.keys, to, key)
            store(b, self.positions, to, reload(b, self.positions, source + n))
            return []

        for n in b.each(_DIGITS // self.plan.lanes):
            at = n * self.plan.lanes + b.lane(self.plan.lanes)
            store(b, self.starts, at, b.constant(0, INT64))
        b.fold(count, [], tally)
        b.fold(_DIGITS, [b.constant(0, INT64)], accumulate)
        b.fold(count, [], move)
