"""The schedule for `loom.separable`: one pass for each axis, through a tile in the cache.

Vectors run along the input's rows in memory. A pass along any other axis has the same taps in all
lanes, and is simple. The pass along the rows has four forms: sliding, bands, pairs and
diagonals.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torchloom.dialects import plans
from torchloom.dialects.formulas import Formula, evaluate_condition
from torchloom.dialects.loom import SeparableOp
from torchloom.lowering.builder.taps import AxisReduction, axis_reductions, read_inputs
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.bands import Bands
from torchloom.lowering.loops.byte_bands import filter_bands
from torchloom.lowering.loops.byte_shuffles import ShuffleTables, shuffle_rows
from torchloom.lowering.loops.diagonals import Diagonals
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.filters import Filter
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.paired_rows import PairedRows, Source
from torchloom.lowering.loops.pairs import PairedWeights, PickedTaps, pairs_of, singles_of
from torchloom.lowering.loops.phases import Phases
from torchloom.lowering.loops.rows import Rows
from torchloom.lowering.loops.schedule import KernelBody, TiledSchedule, anchor_of
from torchloom.lowering.loops.sweeps import vector_axes
from torchloom.lowering.loops.tiling import Box, Span, Tiling
from torchloom.shape_lib.dtypes import INT8, INT64
from torchloom.shape_lib.indices import Order, Shape, replaced
from torchloom.shape_lib.symbolic import Dim, Truth, maximum, minimum


class SeparableSchedule(TiledSchedule[plans.Separable]):
    def __init__(self, kernel: Kernel, plan: plans.Separable) -> None:
        self.filter = Filter(kernel, anchor_of(kernel, plan, SeparableOp))
        super().__init__(kernel, plan, tiler := self.filter.tiler())
        self.sizes = tiler.sizes
        self.shuffles: Truth = False
        self.picks_rows: Truth = False
        dims, backwards = [step.dim for step in plan.passes], sorted(self.filter.axes)[::-1]
        self.require(sorted(dims)[::-1] == backwards, f"one pass for each of {backwards[::-1]}")
        is_allowed = dims == backwards or not self.filter.op.is_ordered
        self.require(is_allowed, f"the passes in the order {backwards}, in which PyTorch rounds")
        for step in plan.passes:
            self._check_pass(step)
        for axis in self.filter.interleaved:
            self.require_whole(axis, "which is interleaved with the rows")
        for axis in self.filter.reduced:
            self.require_whole(axis, "which the kernel reduces")

    def _check_pass(self, step: plans.Pass) -> None:
        is_along_rows = step.dim == self.filter.row
        kinds = "sliding, bands, pairs or diagonals" if is_along_rows else "rows"
        need = f"a pass by {kinds} for axis {step.dim}, as vectors run along {self.filter.row}"
        self.require(is_along_rows != isinstance(step, plans.Rows), need)
        match step:
            case plans.Sliding():
                is_window = self.filter.axes[step.dim].axis.is_window
                self.require(is_window, "an axis that is a window for a sliding pass")
                is_planar = not self.filter.interleaved
                self.require(is_planar or not step.splits_phases, "planar rows for 'splits_phases'")
            case plans.Bands():
                self.require_among("the registers of bands", step.registers, (1, 2, 4, 8))
            case plans.Pairs():
                self._check_pairs(step)
            case plans.Diagonals():
                self._check_diagonals(step)

    def _check_pairs(self, step: plans.Pairs) -> None:
        self.require(
            self.filter.suits_pairs, "several rows of fixed-point axes for a pass by pairs"
        )
        self.require_among("window", step.window, sorted({16, 4 * self.plan.lanes}))
        self.window = step.window
        self.shuffles = evaluate_condition(step.shuffles, self.sizes)
        self.picks_rows = evaluate_condition(step.picks_rows, self.sizes)
        need = "a fixed number of taps in the next pass for 'picks_rows', and no 'stores_input'"
        may_pick = self.filter.may_pick_rows and not self.plan.stores_input
        self.require(self.picks_rows is False or may_pick, need)

    def _check_diagonals(self, step: plans.Diagonals) -> None:
        plan, outer = self.plan, self.filter.outer
        self.require(step == plan.passes[-1], "a pass by diagonals to be the last")
        for condition, need in self.filter.needs_of_diagonals(plan.registers, plan.lanes):
            self.require(Formula.of(condition).value, f"{need} for a pass by diagonals")
        self.require_whole(step.dim, "for a pass by diagonals")
        for axis in outer[:-1]:
            self.require_single(axis, "for a pass by diagonals")
        rows = self.tilings[across := outer[-1]]
        need = f"a tile size of {plan.registers} for axis {across}: one row for each register"
        self.require(plan.tile[across] == plan.registers, need)
        self.tilings[across] = replace(rows, overlap=True)

    def emit(self, body: KernelBody) -> None:
        _Passes(self, body).emit()


class _Tile(NamedTuple):
    """A tile between two passes. Unless it `is_stored`, each read of its `values` computes them."""

    box: Box
    values: Stage
    order: Order
    is_stored: bool
    excluded: Sequence[int] = ()  # axes along which `values` cannot give a vector
    pairs: Stage | None = None  # the same in pairs of rows, if it is stored so


class _Passes:
    def __init__(self, schedule: SeparableSchedule, body: KernelBody) -> None:
        self.schedule, self.plan, self.filter = schedule, schedule.plan, schedule.filter
        self.body, self.b, op = body, body.b, schedule.filter.op
        reductions = axis_reductions(body.b, op, body.kernel.indexing, body.elements.at)
        self.reductions = {reduction.dim: reduction for reduction in reductions}
        row, interleaved, dtypes = self.filter.row, self.filter.interleaved, reductions[0].dtypes
        self.rows = Rows(
            body.b,
            row,
            interleaved,
            dtypes,
            self.plan.lanes,
            self.plan.registers,
            self.plan.merges_input,
        )
        self.order = self.filter.order
        if self.plan.stores_input and self.filter.may_store_planes:
            self.order, self.rows = self.rows.planar(self.order), replace(self.rows, interleaved=())
        if schedule.picks_rows is not False:
            across = self.filter.pairing[-1]
            self.reductions[across] = PickedTaps.of(self.reductions[across], schedule.picks_rows)
        self.shuffle_tables = None
        if schedule.shuffles is not False:
            self.shuffle_tables = ShuffleTables(
                self.reductions[row],
                schedule.tilings[row],
                self.filter.depth,
                self.plan.lanes,
                schedule.window,
                schedule.shuffles,
            )
        self.paired_weights: dict[int, PairedWeights] = {}
        for step in self.plan.passes:
            reduction, outputs = self.reductions[step.dim], self.filter.box[step.dim]
            if step.dim == row and self.shuffle_tables:  # They then need no weights.
                count = self.b.index(self.b.select(self.shuffle_tables.fit, 0, outputs.size), 0)
                outputs = outputs._replace(size=count)
            if reduction.axis.is_fixed_point and not isinstance(step, plans.Bands):
                self.paired_weights[step.dim] = PairedWeights(reduction, outputs)

    def emit(self) -> None:
        *earlier, last = self.plan.passes
        if isinstance(last, plans.Diagonals):
            return self._emit_with_diagonals(earlier)
        self.b.branch(
            self.filter.forwards,
            lambda: self._emit_passes(self.plan.passes[::-1]),
            lambda: self._emit_passes(self.plan.passes),
        )

    def _emit_passes(self, passes: Sequence[plans.Pass]) -> None:
        for tile, _ in self._tiles_after(passes):
            sizes = [span.size for span in tile.box]
            row, _ = vector_axes(sizes, self.body.kernel.anchor_order, long=tile.excluded)
            if row in tile.excluded:
                tile = self._stored(tile)
            self.body.finish(
                tile.box, tile.values, self.plan, tile.excluded, self.plan.merges_channels
            )

    def _emit_with_diagonals(self, earlier: Sequence[plans.Pass]) -> None:
        row, plan = self.filter.row, self.plan
        diagonals = Diagonals(
            self.reductions[row], self.filter.box[row], plan.lanes, plan.registers
        )

        def write(index: Shape, value: Value) -> None:
            self.body.write_from(lambda _: [value], index)

        for tile, outputs in self._tiles_after(earlier):
            with_margins = replaced(tile.box, row, diagonals.with_margins(tile.box[row]))
            [stored] = self.rows.scratch(with_margins, tile.order)
            self.rows.fill([stored], tile.values, tile.box, tile.excluded)
            diagonals.repeat_edges(stored, tile.box)
            diagonals.sweep(stored, outputs, self.filter.outer[-1], write)

    def _tiles_after(self, passes: Sequence[plans.Pass]) -> Iterator[tuple[_Tile, Box]]:
        """The loop over the tiles. Yields each after `passes`, and the box of its final outputs."""
        source = partial(read_inputs, self.filter.op, self.body.elements.at)
        limits = {
            dim: self._most_inputs(reduction, self.schedule.tilings[dim])
            for dim, reduction in self.reductions.items()
        }
        order: Sequence[int] = self.filter.order
        if any(isinstance(step, plans.Pairs) for step in passes):
            # A band prefetches the rows below it, so the tile below comes next.
            order = sorted(order, key=lambda dim: dim == self.filter.pairing[-1])
        for outputs in self.schedule.tiles(self.b, order):
            inputs = [
                _inputs(self.reductions[dim], span, limits[dim]) if dim in limits else span
                for dim, span in enumerate(outputs)
            ]
            tile = _Tile(inputs, source, self.order, not self.plan.stores_input)
            for step in passes:
                tile = self._after(step, tile, outputs)
            yield tile, outputs

    def _most_inputs(self, reduction: AxisReduction, tiling: Tiling) -> Dim | None:
        """How many inputs a tile needs at most. None if it takes them all."""
        if reduction.tables is None:
            return _window(reduction, Span.of(tiling.size)).limit
        if tiling.size == reduction.after:
            return None

        def longer(n: Dim, longest: Value) -> list[Value]:
            return [longest.maximum(_reach(reduction, tiling.tile(n))[1])]

        return self.b.index(self.b.fold(tiling.count, [self.b.constant(0, INT64)], longer)[0], 0)

    def _after(self, step: plans.Pass, tile: _Tile, outputs: Box) -> _Tile:
        reduction, dim = self.reductions[step.dim], step.dim
        if isinstance(step, plans.Bands):
            return self._after_bands(step, tile, outputs)
        if isinstance(step, plans.Pairs):
            return self._after_pairs(tile, outputs)
        slides = isinstance(step, plans.Sliding)
        if isinstance(step, plans.Sliding) and step.splits_phases:
            tile = self._in_phases(tile, reduction, outputs[dim])
        elif slides and reduction.overhangs:
            tile = self._padded(tile, reduction, outputs[dim])
        elif not tile.is_stored:
            tile = self._stored(tile)

        def reduced(index: Shape) -> list[Value]:
            if dim in self.paired_weights:
                pairs = tile.pairs or pairs_of(tile.values, dim, tile.box[dim])
                return self.paired_weights[dim].reduced(pairs, index)
            return reduction.reduced(tile.values, [index], self.b.lanes_in(*index), slides)[0]

        box = replaced(tile.box, dim, outputs[dim])
        return _Tile(box, reduced, tile.order, is_stored=False, excluded=() if slides else [dim])

    def _after_bands(self, step: plans.Bands, tile: _Tile, outputs: Box) -> _Tile:
        reduction, dim = self.reductions[step.dim], step.dim
        bands = Bands(self.rows, reduction, tile.box, tile.order, outputs[dim], step.registers)
        box = replaced(tile.box, dim, outputs[dim])
        # Transposing back can separate interleaved channels for free, if the result wants that.
        order = self.rows.planar(tile.order) if self.filter.writes_rows else tile.order
        bands.run(tile.values, tile.excluded, results := self.rows.scratch(box, order, bands.band))
        return _Tile(box, self._reader(results), order, is_stored=True)

    def _after_pairs(self, tile: _Tile, outputs: Box) -> _Tile:
        row, outer = self.filter.row, self.filter.pairing
        across, is_first = self.reductions.get(outer[-1]), not tile.excluded
        if not is_first and self.filter.op.reversible:
            tile = self._stored_as_bytes(tile)
        source = Source(
            tile.values,
            partial(self.body.prefetch, self.filter.op.inputs[0]) if is_first else lambda _: None,
            across.input_at if isinstance(across, PickedTaps) else lambda position: position,
        )
        rows = PairedRows(self.rows, source, tile.box, outer, outputs[row], self.filter.writes_rows)
        self.b.branch(
            self.shuffle_tables is not None and self.shuffle_tables.fit,
            lambda: shuffle_rows(rows, self.shuffle_tables),  # type: ignore[arg-type]
            lambda: filter_bands(rows, self.paired_weights[row]),
        )
        pairs, box = self._reader([rows.results]), replaced(tile.box, row, outputs[row])
        return _Tile(box, singles_of(pairs, outer[-1]), rows.results.order, True, pairs=pairs)

    def _stored(self, tile: _Tile) -> _Tile:
        return self._written(tile, self.rows.scratch(tile.box, tile.order))

    def _stored_as_bytes(self, tile: _Tile) -> _Tile:
        """A pass by pairs reads its rows in many places, and each would repeat the earlier pass."""
        return self._written(tile, replace(self.rows, dtypes=[INT8]).scratch(tile.box, tile.order))

    def _padded(self, tile: _Tile, reduction: AxisReduction, outputs: Span) -> _Tile:
        """`tile`, stored with padding wherever the windows of `outputs` reach past the input."""
        padded = replaced(tile.box, reduction.dim, _window(reduction, outputs))
        buffers = self.rows.scratch(padded, tile.order)
        self.rows.pad(buffers, reduction.identity(), padded, tile.box, reduction.widest_padding)
        return self._written(tile, buffers)

    def _in_phases(self, tile: _Tile, reduction: AxisReduction, outputs: Span) -> _Tile:
        phases = Phases(self.rows, reduction, tile.box, tile.order, _window(reduction, outputs))
        phases.fill(tile.values, tile.excluded)
        return _Tile(tile.box, phases.read, tile.order, is_stored=True)

    def _written(self, tile: _Tile, buffers: Sequence[Buffer]) -> _Tile:
        self.rows.fill(buffers, tile.values, tile.box, tile.excluded)
        return _Tile(tile.box, self._reader(buffers), tile.order, is_stored=True)

    def _reader(self, buffers: Sequence[Buffer]) -> Stage:
        return lambda index: [x.load(self.b, index) for x in buffers]


def _inputs(reduction: AxisReduction, outputs: Span, limit: Dim | None) -> Span:
    if limit is None:
        return Span.of(reduction.before)
    if reduction.tables is None and not reduction.overhangs:
        return _window(reduction, outputs)
    return Span(*_reach(reduction, outputs), limit)


def _reach(reduction: AxisReduction, outputs: Span) -> tuple[Dim, Dim]:
    """The first input that `outputs` have a tap on, and the number of inputs from there."""
    first = maximum(reduction.first(outputs.start), 0)
    return first, maximum(minimum(reduction.last(outputs.last) + 1, reduction.before) - first, 0)


def _window(reduction: AxisReduction, outputs: Span) -> Span:
    """All positions that the windows of `outputs` cover, inside the input or not."""
    size, limit = (reduction.last(count - 1) - reduction.first(0) + 1 for count in outputs[1:])
    return Span(reduction.first(outputs.start), size, limit)
