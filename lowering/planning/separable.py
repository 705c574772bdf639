"""Plans for a kernel with a `loom.separable`: the order of its passes, their forms, and tiles."""

from collections.abc import Sequence

from torchloom.dialects import plans
from torchloom.dialects.dataflow import captured, producer
from torchloom.dialects.formulas import (
    Formula,
    ceil_divided,
    conjunction,
    either,
    greatest,
    multiplied,
    rounded_up,
)
from torchloom.dialects.kernels import is_cheap
from torchloom.dialects.loom import SeparableOp
from torchloom.lowering.loops.filters import Filter
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.sweeps import vector_axes
from torchloom.lowering.loops.tiling import Tiler
from torchloom.lowering.planning.costs import Costs
from torchloom.lowering.planning.pointwise import is_linear, separate_loops
from torchloom.shape_lib.indices import unravel
from torchloom.shape_lib.symbolic import index_below, product, split_multiple, symbols_of


def plan_separable(kernel: Kernel, op: SeparableOp, costs: Costs) -> list[plans.Plan]:
    filter_ = Filter(kernel, op)
    if op.is_ordered:
        dims = sorted(filter_.axes)[::-1]
        has_pairs = filter_.suits_pairs and dims[0] == filter_.row
        return [(_plan_bytes if has_pairs else _plan_tiles)(filter_, dims, costs)]
    inward = [dim for dim in filter_.order if dim in filter_.axes]
    alternatives: list[plans.Plan] = []
    if (suits := _suits_diagonals(filter_, costs)).value is not False:
        alternatives.append(_plan_diagonals(filter_, inward, suits, costs))
    if suits.value is True:
        return alternatives
    # The pass along the rows costs most, so it runs where the other axes are shortest.
    shrinks = _others_shrink(filter_, inward[:-1])
    if shrinks.value is not False:
        alternatives.append(_plan_tiles(filter_, inward, costs, shrinks))
    if shrinks.value is not True:
        alternatives.append(_plan_tiles(filter_, inward[::-1], costs))
    return alternatives


def _others_shrink(filter_: Filter, dims: Sequence[int]) -> Formula:
    if filter_.row not in filter_.axes or all(x.tables is None for x in filter_.axes.values()):
        return Formula.of(True)
    named, axes = filter_.tiler().formula, [filter_.axes[dim] for dim in dims]
    return multiplied(named(x.after) for x in axes) <= multiplied(named(x.before) for x in axes)


def _pass(filter_: Filter, dim: int, costs: Costs) -> plans.Pass:
    axis, outputs = filter_.axes[dim].axis, filter_.axes[dim].after
    if dim != filter_.row:
        return plans.Rows(dim)
    is_planar_window = axis.is_window and not filter_.interleaved
    if is_planar_window and costs.phases_pay(axis.taps, axis.stride, outputs):
        return plans.Sliding(dim, splits_phases=True)
    if axis.is_window and costs.sliding_pays(axis.taps, axis.stride, outputs):
        return plans.Sliding(dim)
    if not filter_.suits_pairs:
        inputs, depth = filter_.axes[dim].before, filter_.depth
        return plans.Bands(dim, costs.band_registers(inputs * depth, outputs * depth))
    return plans.Pairs(
        dim, _shuffles(filter_, costs).written, costs.shuffled_bytes, _picks_rows(filter_).written
    )


def _shuffles(filter_: Filter, costs: Costs) -> Formula:
    named, along = filter_.tiler().formula, filter_.axes[filter_.row]
    return named(along.before) <= costs.most_shrinking_by_shuffles(filter_.depth) * named(
        along.after
    )


def _picks_rows(filter_: Filter) -> Formula:
    if not filter_.may_pick_rows:
        return Formula.of(False)
    named, across = filter_.tiler().formula, filter_.axes[filter_.pairing[-1]]
    return named(across.before) >= across.axis.taps * named(across.after)


def _merges_channels(filter_: Filter) -> bool:
    """Whether the result and all else that the kernel reads lie as the input's pixels do."""
    kernel, axes = filter_.kernel, (filter_.row, *filter_.interleaved)
    written = vector_axes(filter_.sizes, kernel.anchor_order, long=filter_.axes)
    if not filter_.interleaved or filter_.reduced or written != (filter_.row, filter_.interleaved):
        return False
    merged = tuple(kernel.crop[dim].follower for dim in axes)
    loops = [loop for loop in separate_loops(kernel) if loop[0] not in merged]
    return None not in merged and is_linear(kernel, (*loops, merged))  # type: ignore[arg-type]


def _merges_input(filter_: Filter) -> bool:
    """Whether all that the op's inputs read lies as their pixels do."""
    kernel, axes = filter_.kernel, (filter_.row, *filter_.interleaved)
    if filter_.depth.bit_count() == 1:
        return False  # Whole pixels fill the vectors anyway.
    shape = kernel.indexing.shape(filter_.op.inputs[0])
    along = index_below(product(sizes := [shape[dim] for dim in axes]))
    own = dict(zip(axes, unravel(along, sizes)))
    index = tuple(own.get(dim, index_below(size)) for dim, size in enumerate(shape))
    reads = [read for x in filter_.op.inputs for read in kernel.sources(x, index)]
    if any(read.is_conditional or read.tensor not in kernel.layouts for read in reads):
        return False
    addresses = (kernel.layouts[read.tensor].address(read.index) for read in reads)
    is_whole = all(filter_.sizes[dim] == shape[dim] for dim in filter_.interleaved)
    return is_whole and all(along not in symbols_of(split_multiple(x, along)[1]) for x in addresses)


def _plan_bytes(filter_: Filter, dims: Sequence[int], costs: Costs) -> plans.Separable:
    """Tiles of whole bands. They are tall, because each computes its border rows again."""
    tiler, (*others, across) = filter_.tiler(), filter_.pairing
    depth = multiplied(tiler.size(dim) for dim in {*filter_.interleaved, *filter_.reduced})
    if filter_.row not in filter_.reduced:
        tiler.choose(filter_.row, costs.longest_byte_row // depth, costs.lanes)
    rows = Formula.of(costs.byte_tile_rows)
    if axis := filter_.axes.get(across):
        before, after, taps = map(tiler.formula, (axis.before, axis.after, axis.limit))
        before = either(_picks_rows(filter_), after * taps, before)
        inputs = greatest(rows, rounded_up(costs.windows_per_tile * taps, 2 * costs.lanes))
        tiler.choose(across, either(before <= inputs, after, (inputs - taps) * after // before))
        rows //= before
    else:
        others.append(across)
    for dim in reversed(others):
        if dim not in filter_.reduced:
            rows //= tiler.choose(dim, rows)
    return plans.Separable(
        tile=tiler.tile,
        lanes=costs.lanes,
        registers=costs.registers,
        passes=tuple(_pass(filter_, dim, costs) for dim in dims),
        merges_input=filter_.forwards is not False and _merges_input(filter_),
        merges_channels=_merges_channels(filter_),
    )


def _has_costly_input(filter_: Filter) -> bool:
    pending = list(filter_.op.inputs)
    while pending:
        if (op := producer(pending.pop())) is not None and op in filter_.kernel.ops:
            if not is_cheap(op):
                return True
            pending += captured(op)
    return False


def _plan_tiles(
    filter_: Filter, dims: Sequence[int], costs: Costs, when: Formula | bool = True
) -> plans.Separable:
    """Tiles of long rows. With bands, a tile has a whole number of them and is larger."""
    tiler, passes = filter_.tiler(), tuple(_pass(filter_, dim, costs) for dim in dims)
    bands = next((step for step in passes if isinstance(step, plans.Bands)), None)
    band = bands.registers * costs.lanes if bands else 1
    slides = any(isinstance(step, plans.Sliding) for step in passes)
    stores_input = _has_costly_input(filter_) or (slides and filter_.may_store_planes)
    elements = costs.tile_elements if bands else costs.small_tile_elements
    if not bands and not stores_input and isinstance(passes[0], plans.Rows):
        elements = costs.streaming_tile_elements
    fewest_rows = costs.fewest_rows
    if slides and len(passes) == 1:  # Its rows share no work either.
        elements, fewest_rows = costs.streaming_tile_elements, 1
    rows = greatest(elements // _choose_row(filter_, tiler, costs), fewest_rows)
    _choose_rows(
        filter_, tiler, rounded_up(rows, band), band, None if stores_input else dims[0], costs
    )
    return plans.Separable(
        when=Formula.of(when).written,
        tile=tiler.tile,
        tiles_per_task=costs.tile_elements // elements,
        lanes=costs.lanes,
        registers=costs.argmax_registers if len(filter_.op.res) > 1 else costs.registers,
        passes=passes,
        stores_input=stores_input,
        merges_input=_merges_input(filter_),
        merges_channels=_merges_channels(filter_),
    )


def _choose_row(filter_: Filter, tiler: Tiler, costs: Costs) -> Formula:
    """Cuts the rows, and gives how many input elements a tile has for each of its rows."""
    row, reduced = filter_.row, filter_.reduced
    depth = multiplied(tiler.size(dim) for dim in {*filter_.interleaved, *reduced} - {row})
    if along := filter_.axes.get(row):
        depth *= ceil_divided(tiler.formula(along.before), tiler.formula(along.after))
    if row in reduced:
        return tiler.size(row) * depth
    shortest = costs.lanes * (costs.registers if reduced else 1)
    return (
        tiler.choose(row, greatest(costs.small_tile_elements // depth, shortest), costs.lanes)
        * depth
    )


def _choose_rows(
    filter_: Filter,
    tiler: Tiler,
    rows: Formula,
    multiple: int,
    first_pass: int | None,
    costs: Costs,
) -> None:
    """Shares a budget of `rows` out among the other axes, from the innermost."""
    for dim in reversed(filter_.order[: filter_.order.index(filter_.row)]):
        if dim in filter_.reduced:
            continue
        if (axis := filter_.axes.get(dim)) is None or dim == first_pass:
            rows //= tiler.choose(dim, rows, multiple)
        else:  # Its pass comes later, so the tile holds its inputs.
            before, after, taps = map(tiler.formula, (axis.before, axis.after, axis.limit))
            inputs = greatest(rows, rounded_up(costs.windows_per_tile * taps, multiple))
            tiler.choose(dim, either(before <= inputs, after, (inputs - taps) * after // before))
            rows //= before
        multiple = multiple if filter_.sizes[dim] == 1 else 1


def _suits_diagonals(filter_: Filter, costs: Costs) -> Formula:
    needs = [need for need, _ in filter_.needs_of_diagonals(costs.registers, costs.lanes)]
    if conjunction(needs).value is False:
        return Formula.of(False)
    tiler, along = filter_.tiler(), filter_.axes[filter_.row]
    before, after = tiler.formula(along.before), tiler.formula(along.after)
    # From a vector's first lane to its last, taps drift by (lanes - 1) * (before / after - 1).
    lanes = costs.lanes
    return conjunction(
        [
            (lanes - 1) * (before - after) <= costs.most_diagonals_shrinking * after,
            (lanes - 1) * (after - before) <= costs.most_diagonals_growing * after,
            tiler.size(filter_.row) >= costs.fewest_vectors_for_diagonals * lanes,
            multiplied(map(tiler.size, filter_.outer)) >= costs.fewest_rows_for_diagonals,
            *needs,
        ]
    )


def _plan_diagonals(
    filter_: Filter, dims: Sequence[int], when: Formula, costs: Costs
) -> plans.Separable:
    tiler, (*others, across) = filter_.tiler(), filter_.outer
    for dim in others:
        tiler.choose_exactly(dim, 1)
    tiler.choose_exactly(across, costs.registers)
    elements = costs.registers * greatest(tiler.size(filter_.row), 1)
    return plans.Separable(
        when=when.written,
        tile=tiler.tile,
        tiles_per_task=ceil_divided(costs.tile_elements, elements).written,
        lanes=costs.lanes,
        registers=costs.registers,
        passes=(*map(plans.Rows, dims[:-1]), plans.Diagonals(dims[-1])),
        stores_input=_has_costly_input(filter_),
    )
