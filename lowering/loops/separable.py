"""The schedule for `loom.separable`: one axis after another, through a tile in the cache.

Vectors run along the input's rows in memory. A pass along any other axis then has scalar taps and
needs nothing special. A pass along the rows themselves either slides a small window over a padded
copy, or else transposes a band of rows, so that its taps are scalar too.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.indexing import captured, producer
from torchloom.dialects.kernels import is_cheap
from torchloom.dialects.loom import SeparableOp
from torchloom.lowering.builder.taps import AxisReduction
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.lowering.loops.memory import Buffer, allocate, allocate_dense
from torchloom.lowering.loops.tiling import (
    TILE_ELEMENTS,
    Box,
    Span,
    Tiling,
    clear,
    round_up,
    split_run,
    sweep,
    tiles,
)
from torchloom.lowering.loops.transpose import transpose
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Order, Shape, ravel, replaced, strides_of, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    choose,
    maximum,
    minimum,
    product,
    surely,
    total,
)

_ROW_ELEMENTS = 2048  # of a tile: long enough for the prefetcher, short enough for the cache
_REGISTERS = 4  # that a pass fills at once, to spread the cost of looking up a tap
_BAND_REGISTERS = 2
_LONGEST_SLIDE = 4  # Beyond this stride, picking a window's taps out of a row costs too much.
_WIDEST_SLIDE = 16


class SeparableSchedule:
    def __init__(self, s: Scheduling, op: SeparableOp) -> None:
        self.s, self.b, self.op = s, s.b, op
        self.dtypes = [dtype_of(x.type) for x in op.inputs]
        self.lanes = s.target.lanes(4)
        self.band = self.lanes * _BAND_REGISTERS
        before, after = (s.kernel.indexing.shape(x) for x in (op.inputs[0], op.outputs[0]))
        self.reductions = {
            axis.dim: AxisReduction(
                s.b,
                op.combiner.data,
                axis,
                tables,
                before[axis.dim],
                after[axis.dim],
                s.elements.at,
                op.ordered is not None,
            )
            for axis, tables in op.axes_with_tables()
        }
        self.wanted = s.anchor_box()
        self.order = s.kernel.source_order(op.inputs[0], s.elements.buffers)
        self.order = self._with_resized_units(self.order, before)
        row, self.tail = split_run(
            [span.size for span in self.wanted], self.order, long=self.reductions
        )
        assert row is not None
        self.row = row

    def _with_resized_units(self, order: Order, before: Shape) -> Order:
        """Memory says nothing of where an axis of one element is; a resized one goes by number."""
        units = [dim for dim in self.reductions if before[dim] == 1]
        axes = [dim for dim in order if dim not in units]
        for dim in units:
            earlier = [axes.index(other) for other in self.reductions if other < dim]
            later = [
                axes.index(other) for other in self.reductions if other > dim and other in axes
            ]
            axes.insert(max(earlier) + 1 if earlier else min(later, default=len(axes)), dim)
        return tuple(axes)

    def run(self) -> None:
        if self.op.is_ordered:
            return self._run_passes([self.reductions[dim] for dim in sorted(self.reductions)[::-1]])
        # The innermost pass costs most, so it goes where the other axes are shortest.
        inward = [self.reductions[dim] for dim in self.order if dim in self.reductions]
        shrinks = product(r.after for r in inward[:-1]) <= product(r.before for r in inward[:-1])
        if all(r.tables is None for r in inward):
            shrinks = True
        self.b.branch(
            shrinks, lambda: self._run_passes(inward), lambda: self._run_passes(inward[::-1])
        )

    def _run_passes(self, passes: Sequence[AxisReduction]) -> None:
        tilings = self._tilings(passes)
        limits = {r.dim: self._longest_input(r, tilings[r.dim]) for r in passes}
        for outputs in tiles(self.b, tilings, self.order):
            box = list(outputs)
            for r in passes:
                box[r.dim] = self._inputs(r, outputs[r.dim], limits[r.dim])
            self._run_tile(passes, box, outputs)

    # Tiles

    def _tilings(self, passes: Sequence[AxisReduction]) -> list[Tiling]:
        tilings = [Tiling.of(span, span.size) for span in self.wanted]
        depth = product(self.wanted[axis].size for axis in self.tail)
        if along := self.reductions.get(self.row):
            depth *= ceil_div(along.before, along.after)
        whole = [dim for dim, cut in enumerate(self.s.kernel.crop) if cut.is_reduced]
        depth *= product(
            self.wanted[dim].size for dim in whole if dim not in (self.row, *self.tail)
        )
        if self.row not in whole:
            wanted = maximum(_ROW_ELEMENTS // depth, self.lanes * (_REGISTERS if whole else 1))
            tilings[self.row] = Tiling.of(self.wanted[self.row], wanted, self.lanes, overlap=True)
        rows = round_up(maximum(TILE_ELEMENTS // (tilings[self.row].size * depth), 1), self.band)
        multiple = self.band if along and not self._slides(along) else 1
        for dim in reversed(self.order[: self.order.index(self.row)]):
            span, r = self.wanted[dim], self.reductions.get(dim)
            if dim in whole:
                continue
            if r is None or r is passes[0]:
                tilings[dim] = Tiling.of(span, rows, multiple)
                rows //= tilings[dim].size
            else:
                # The tile holds this axis's inputs, and computes those at its border twice.
                taps = self.s.kernel.indexing.value(r.tables.limit) if r.tables else r.axis.taps
                room = maximum(rows, round_up(6 * taps, multiple))
                fitting = choose(r.before <= room, r.after, (room - taps) * r.after // r.before)
                tilings[dim] = Tiling.of(span, fitting)
                rows //= r.before
            multiple = multiple if span.size == 1 else 1
        return tilings

    def _reach(self, r: AxisReduction, outputs: Span) -> tuple[Dim, Dim]:
        """The first input that these outputs have a tap on, and how many follow."""
        first = maximum(r.first(outputs.start), 0)
        return first, maximum(minimum(r.last(outputs.last) + 1, r.before) - first, 0)

    def _longest_input(self, r: AxisReduction, tiling: Tiling) -> Dim | None:
        """How many inputs a tile needs at most; None if it simply takes them all."""
        if r.tables is None:
            return self._window(r, Span.of(tiling.size)).limit
        if tiling.size == r.after:
            return None

        def longer(n: Dim, longest: Value) -> list[Value]:
            return [longest.maximum(self._reach(r, tiling.tile(n))[1])]

        return self.b.index(self.b.fold(tiling.count, [self.b.constant(0, INT64)], longer)[0], 0)

    def _inputs(self, r: AxisReduction, outputs: Span, limit: Dim | None) -> Span:
        if limit is None:
            return Span.of(r.before)
        if r.tables is None and not r.overhangs:
            return self._window(r, outputs)
        return Span(*self._reach(r, outputs), limit)

    def _window(self, r: AxisReduction, outputs: Span) -> Span:
        """All positions that a sliding window covers, inside the input or not."""
        size, limit = (r.last(count - 1) - r.first(0) + 1 for count in outputs[1:])
        return Span(r.first(outputs.start), size, limit)

    # Passes

    def _slides(self, r: AxisReduction) -> bool:
        """Whether a pass along the rows takes its taps straight from them."""
        is_small = r.axis.stride <= _LONGEST_SLIDE and r.axis.taps <= _WIDEST_SLIDE
        return r.dim == self.row and r.tables is None and is_small and not surely(r.after <= 4)

    def _has_costly_input(self) -> bool:
        pending = list(self.op.inputs)
        while pending:
            if (op := producer(pending.pop())) in self.s.kernel.ops and op is not None:
                if not is_cheap(op):
                    return True
                pending += captured(op)
        return False

    def _run_tile(self, passes: Sequence[AxisReduction], box: list[Span], outputs: Box) -> None:
        def source(index: Shape) -> list[Value]:
            return [self.s.elements.at(x, index) for x in self.op.inputs]

        stage: Stage = source
        order, final_order = self.order, self.s.anchor_order()
        barred: list[
            int
        ] = []  # the axis that `stage` still reduces, if vectors cannot run along it
        is_stored = not self._has_costly_input()
        for r in passes:
            if r.dim == self.row and not self._slides(r):
                if split_run([span.size for span in outputs], final_order, long=[r.dim]) == (
                    r.dim,
                    [],
                ):
                    order = (*(dim for dim in order if dim != r.dim), r.dim)
                inputs, box[r.dim] = list(box), outputs[r.dim]
                results = self._scratch(box, order, self.band)
                self._across(r, stage, inputs, barred, results, outputs[r.dim])
                stage, barred, is_stored = self._reader(results), [], True
                continue
            if self._slides(r) and r.overhangs:
                stage = self._reader(
                    self._fill(self._padded(r, outputs, box, order), stage, box, barred)
                )
            elif not is_stored:
                stage = self._reader(self._fill(self._scratch(box, order), stage, box, barred))
            box[r.dim] = outputs[r.dim]
            stage, is_stored = partial(self._reduced, r, stage), False
            barred = [] if self._slides(r) else [r.dim]
        if split_run([span.size for span in box], final_order, long=barred)[0] in barred:
            stage, barred = (
                self._reader(self._fill(self._scratch(box, order), stage, box, barred)),
                [],
            )

        self.s.finish(box, stage, _REGISTERS, barred)

    def _reduced(self, r: AxisReduction, stage: Stage, index: Shape) -> list[Value]:
        output = index[r.dim]

        def step(k: Dim, *state: Value) -> list[Value]:
            source = replaced(index, r.dim, r.position(output, k))
            return self.b.branch(
                r.tables is not None or self._slides(r) or r.exists(output, k),
                lambda: r.combine(output, k, state, stage(source)),
                lambda: list(state),
            )

        lanes = self.b.lanes_in(*index)
        initial = [self.b.broadcast(value, lanes) for value in r.identity(self.dtypes)]
        return r.finish(self.b.fold(r.count(output), initial, step))

    # Scratch memory

    def _scratch(self, box: Box, order: Order, band: int = 1) -> list[Buffer]:
        """Room for `box`, as a matrix: rows start on a vector, and come in whole bands."""
        split = min(order.index(axis) for axis in (self.row, *self.tail))
        limits = [span.limit for span in box]
        pitch = round_up(product(limits[axis] for axis in order[split:]), self.lanes)
        rows = round_up(product(limits[axis] for axis in order[:split]), band)
        outer, inner = strides_of(limits, order[:split]), strides_of(limits, order[split:])
        strides = tuple(
            outer[a] * pitch if a in order[:split] else inner[a] for a in range(len(box))
        )
        offset = -total(span.start * stride for span, stride in zip(box, strides))
        storages = (allocate(self.b, [rows * pitch], dtype) for dtype in self.dtypes)
        return [Buffer(storage, (rows, pitch), strides, order, offset) for storage in storages]

    def _reader(self, buffers: Sequence[Buffer]) -> Stage:
        return lambda index: [x.load(self.b, index) for x in buffers]

    def _padded(self, r: AxisReduction, outputs: Box, box: Box, order: Order) -> list[Buffer]:
        """Scratch with room for the padding of `r`, which it holds already."""
        b, wider = self.b, list(box)
        wider[r.dim] = self._window(r, outputs[r.dim])
        buffers = self._scratch(wider, order)
        for x, value in zip(buffers, r.identity(self.dtypes)):
            clear(b, x, value, self.lanes)
        return buffers

    def _fill(
        self, buffers: list[Buffer], stage: Stage, box: Box, barred: Sequence[int]
    ) -> list[Buffer]:
        def write(index: Shape) -> None:
            for x, value in zip(buffers, stage(index)):
                x.store(self.b, index, value)

        sweep(self.b, box, buffers[0].order, write, self.lanes, _REGISTERS, barred)
        return buffers

    def _across(
        self,
        r: AxisReduction,
        stage: Stage,
        box: Box,
        barred: Sequence[int],
        results: Sequence[Buffer],
        outputs: Span,
    ) -> None:
        """Reduces along the rows, a band of them at a time, with one row in each lane."""
        b, band, lane = self.b, self.band, self.b.lane(self.band)
        outer = self.order[: self.order.index(self.row)]
        sizes, limits = [box[axis].size for axis in outer], [box[axis].limit for axis in outer]
        count = ravel([size - 1 for size in sizes], limits) + 1
        tail_sizes = [box[axis].size for axis in self.tail]

        def row_box(number: Dim) -> list[Span]:
            at = dict(
                zip(outer, map(minimum, unravel(number, limits), (size - 1 for size in sizes)))
            )
            return [
                Span.of(1, s.start + at[axis]) if axis in at else s for axis, s in enumerate(box)
            ]

        def matrix(x: Buffer, first_row: Dim = 0) -> Buffer:
            return Buffer(x.storage, x.shape, (x.shape[1], 1), (0, 1), first_row * x.shape[1])

        def turned(x: Buffer) -> Buffer:
            return allocate_dense(b, (x.shape[1], band), (0, 1), x.storage.dtype)

        for n in b.each(ceil_div(count, band)):
            rows = self._scratch(row_box(0), self.order, band)
            for row in b.each(minimum(count - n * band, band)):
                one = row_box(n * band + row)
                shift = total(
                    (a.start - z.start) * s for a, z, s in zip(row_box(0), one, rows[0].strides)
                )
                places = [replace(x, offset=x.offset + shift + row * x.shape[1]) for x in rows]
                self._fill(places, stage, one, barred)
            columns, reduced = list(map(turned, rows)), list(map(turned, results))
            for x, column in zip(rows, columns):
                transpose(b, matrix(x), column, band, x.shape[1], self.lanes)

            def column_at(index: Shape) -> list[Value]:
                position = rows[0].address(index[:-1])
                return [x.load(b, (position, index[-1])) for x in columns]

            for output in b.each(outputs.size):
                for element in b.each(product(tail_sizes)):
                    offsets = dict(zip(self.tail, unravel(element, tail_sizes)))
                    index = tuple(span.start + offsets.get(a, 0) for a, span in enumerate(box))
                    index = replaced(index, self.row, outputs.start + output)
                    for x, value in zip(reduced, self._reduced(r, column_at, (*index, lane))):
                        x.store(b, (results[0].address(index), lane), value)
            for x, result in zip(reduced, results):
                transpose(b, x, matrix(result, n * band), x.shape[0], band, self.lanes)
