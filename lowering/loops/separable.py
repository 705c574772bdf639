"""The schedule for `loom.separable`: one axis after another, through a tile in the cache.

Vectors run along the input's rows in memory. A pass along any other axis then has scalar taps and
needs nothing special. A pass along the rows themselves slides a small window over a padded copy,
or follows the diagonals of its weights, or else transposes a band of rows to have scalar taps too.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import captured, producer
from torchloom.dialects.kernels import is_cheap
from torchloom.dialects.loom import SeparableOp
from torchloom.lowering.builder.taps import AxisReduction, axis_reductions
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops import diagonals
from torchloom.lowering.loops.bands import REGISTERS, Bands, ByteBands, Rows
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.tiling import (
    TILE_ELEMENTS,
    Box,
    Span,
    Tiling,
    round_up,
    split_run,
    tiles,
)
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Order, Shape, replaced
from torchloom.shape_lib.symbolic import (
    Dim,
    Truth,
    all_of,
    ceil_div,
    choose,
    maximum,
    minimum,
    product,
    surely,
)

_ROW_ELEMENTS = 4096  # of a tile: long enough for the prefetcher, short enough for the cache
_TILES_TOGETHER = 4  # Each is then small enough for the first-level cache, if its rows are short.
_LONGEST_SLIDE = 4  # Beyond this stride, picking a window's taps out of a row costs too much.
_WIDEST_SLIDE = 16


class SeparableSchedule:
    def __init__(self, s: Scheduling, op: SeparableOp) -> None:
        self.s, self.b, self.op = s, s.b, op
        self.lanes, indexing = s.target.lanes(4), s.kernel.indexing
        self.reductions = {r.dim: r for r in axis_reductions(s.b, op, indexing, s.elements.at)}
        self.wanted = s.anchor_box()
        source_order = s.kernel.source_order(op.inputs[0], s.elements.buffers)
        self.order = self._with_resized_units(source_order, indexing.shape(op.inputs[0]))
        sizes = [span.size for span in self.wanted]
        row, self.tail = split_run(sizes, self.order, long=self.reductions)
        assert row is not None
        self.row = row
        self.is_banded = row in self.reductions and not self._slides(self.reductions[row])
        self.rows = Rows(s.b, row, self.tail, [dtype_of(x.type) for x in op.inputs], self.lanes)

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
        inward = [self.reductions[dim] for dim in self.order if dim in self.reductions]
        self.b.branch(
            self._suits_diagonals(),
            lambda: self._run_diagonals(inward),
            lambda: self._run_in_cheaper_order(inward),
        )

    def _run_in_cheaper_order(self, inward: Sequence[AxisReduction]) -> None:
        """The innermost pass costs most, so it goes where the other axes are shortest."""
        shrinks = product(r.after for r in inward[:-1]) <= product(r.before for r in inward[:-1])
        if all(r.tables is None for r in inward):
            shrinks = True
        self.b.branch(
            shrinks, lambda: self._run_passes(inward), lambda: self._run_passes(inward[::-1])
        )

    def _run_passes(self, passes: Sequence[AxisReduction]) -> None:
        together = 1 if self.is_banded else _TILES_TOGETHER
        for box, outputs in self._tiles(self._tilings(passes), together):
            self._run_tile(passes, box, outputs)

    def _run_diagonals(self, inward: Sequence[AxisReduction]) -> None:
        b, row, across, [*others, along] = self.b, self.row, self._outer_axes()[-1], inward
        table = diagonals.Diagonals(b, along, self.wanted[row], self.rows.dtypes[0], self.lanes)
        tilings = [Tiling.of(span, 1) for span in self.wanted]
        tilings[row] = Tiling.of(self.wanted[row], self.wanted[row].size)
        rows = self.wanted[across]
        tilings[across] = Tiling(rows, diagonals.ROWS, ceil_div(rows.size, diagonals.ROWS), True)
        together = ceil_div(TILE_ELEMENTS, diagonals.ROWS * maximum(self.wanted[row].size, 1))
        for box, outputs in self._tiles(tilings, together):
            stage, _, barred = self._reduced_tile(others, box, outputs)
            room = replaced(box, row, table.room(box[row]))
            self.rows.fill(stored := self.rows.scratch(room, self.order), stage, box, barred)
            table.repeat_edges(stored[0], box)
            table.sweep(
                stored[0], outputs, across, lambda at, x: self.s.write_from(lambda _: [x], at)
            )

    def _outer_axes(self) -> list[int]:
        return [dim for dim in self.order if dim != self.row and self.wanted[dim].size != 1]

    def _suits_diagonals(self) -> Truth:
        sizes, outer = [span.size for span in self.wanted], self._outer_axes()
        ends_in_rows = split_run(sizes, self.s.anchor_order(), long=[self.row]) == (self.row, [])
        if not (self.is_banded and outer and ends_in_rows) or self.tail:
            return False
        if any(cut.is_reduced for cut in self.s.kernel.crop):
            return False
        rows = product(sizes[dim] for dim in outer)
        along = self.reductions[self.row]
        return all_of(
            sizes[outer[-1]] >= diagonals.ROWS,
            diagonals.suits(along, self.wanted[self.row], rows, self.lanes),
        )

    # Tiles

    def _tiles(self, tilings: Sequence[Tiling], together: Dim) -> Iterator[tuple[list[Span], Box]]:
        """Each tile's inputs and outputs."""
        limits = {dim: self._longest_input(r, tilings[dim]) for dim, r in self.reductions.items()}
        for outputs in tiles(self.b, tilings, self.order, together):
            box = list(outputs)
            for dim, r in self.reductions.items():
                box[dim] = self._inputs(r, outputs[dim], limits[dim])
            yield box, outputs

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
            wanted = maximum(_ROW_ELEMENTS // depth, self.lanes * (REGISTERS if whole else 1))
            tilings[self.row] = Tiling.of(self.wanted[self.row], wanted, self.lanes, overlap=True)
        multiple = self._bands(along).registers * self.lanes if along and self.is_banded else 1
        elements = TILE_ELEMENTS // (1 if self.is_banded else _TILES_TOGETHER)
        rows = round_up(maximum(elements // (tilings[self.row].size * depth), 4), multiple)
        for dim in reversed(self.order[: self.order.index(self.row)]):
            span, r = self.wanted[dim], self.reductions.get(dim)
            if dim in whole:
                continue
            if r is None or r is passes[0]:
                tilings[dim] = Tiling.of(span, rows, multiple)
                rows //= tilings[dim].size
            else:
                # The tile holds this axis's inputs, and computes those at its border twice.
                room = maximum(rows, round_up(6 * r.limit, multiple))
                fitting = choose(r.before <= room, r.after, (room - r.limit) * r.after // r.before)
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
        stage, order, barred = self._reduced_tile(passes, box, outputs)
        if split_run([span.size for span in box], self.s.anchor_order(), long=barred)[0] in barred:
            self.rows.fill(stored := self.rows.scratch(box, order), stage, box, barred)
            stage, barred = self._reader(stored), []
        self.s.finish(box, stage, REGISTERS, barred)

    def _reduced_tile(
        self, passes: Sequence[AxisReduction], box: list[Span], outputs: Box
    ) -> tuple[Stage, Order, list[int]]:
        """The tile after `passes`, its order, and the axes barred to vectors. Updates `box`."""

        def source(index: Shape) -> list[Value]:
            return [self.s.elements.at(x, index) for x in self.op.inputs]

        def store(room: Box, padding: Sequence[Value] = ()) -> Stage:
            buffers = self.rows.scratch(room, order)
            if padding:
                self.rows.pad(buffers, padding, room, box, self.reductions[self.row].axis.extent)
            self.rows.fill(buffers, stage, box, barred)
            return self._reader(buffers)

        stage: Stage = source
        order, final_order = self.order, self.s.anchor_order()
        # The axis that `stage` still reduces, if vectors cannot run along it.
        barred: list[int] = []
        is_stored = not self._has_costly_input()
        for r in passes:
            if r.dim == self.row and not self._slides(r):
                bands = self._bands(r)(self.rows, r, list(box), order, outputs[r.dim])
                box[r.dim], sizes = outputs[r.dim], [span.size for span in outputs]
                if split_run(sizes, final_order, long=[r.dim]) == (r.dim, []):
                    order = self.rows.innermost(order)
                bands.run(stage, barred, results := self.rows.scratch(box, order, bands.band))
                stage, barred, is_stored = self._reader(results), [], True
                continue
            if self._slides(r) and r.overhangs:
                wider = [
                    self._window(r, outputs[d]) if d == r.dim else s for d, s in enumerate(box)
                ]
                stage = store(wider, r.identity(self.rows.dtypes))
            elif not is_stored:
                stage = store(box)
            box[r.dim] = outputs[r.dim]
            stage, is_stored = partial(self._reduced, r, stage), False
            barred = [] if self._slides(r) else [r.dim]
        return stage, order, barred

    def _bands(self, r: AxisReduction) -> type[Bands]:
        return ByteBands if r.tables and r.tables.shift else Bands

    def _reduced(self, r: AxisReduction, stage: Stage, index: Shape) -> list[Value]:
        return r.reduced(stage, index, self.rows.dtypes, self.b.lanes_in(*index), self._slides(r))

    def _reader(self, buffers: Sequence[Buffer]) -> Stage:
        return lambda index: [x.load(self.b, index) for x in buffers]
