"""Plans for kernels without a primitive, and for scatters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from xdsl.dialects.tensor import ConcatOp

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.formulas import Formula, conjunction, greatest, multiplied
from torchloom.dialects.loom import ScatterOp, SortOp
from torchloom.dialects.plans import Loops, Plan, Pointwise, Scatter, Sort, Suppress, Transposed
from torchloom.dialects.unrolling import short_axis
from torchloom.dialects.upstream import integer_property
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.pointwise import loop_tiler
from torchloom.lowering.loops.scatter import scatter_tiler
from torchloom.lowering.loops.sort import sort_tiler
from torchloom.lowering.loops.suppress import suppress_tiler
from torchloom.lowering.loops.sweeps import vector_axes
from torchloom.lowering.planning.costs import Costs
from torchloom.lowering.planning.margins import margins
from torchloom.shape_lib.symbolic import (
    constant,
    index_below,
    split_multiple,
    surely,
    symbols_of,
    terms,
)


def plan_pointwise(kernel: Kernel, costs: Costs) -> list[Plan]:
    unrolled = _axes_worth_unrolling(kernel) if costs.unrolls else ()
    loops, lanes = merged_loops(kernel, unrolled), costs.lanes
    # A reduction along memory fills the lanes by itself.
    has_vectors = not kernel.contiguous_runs
    order = range(len(loops))
    row, interleaved = vector_axes(kernel.loop_sizes(loops), order, () if has_vectors else order)
    may_transpose = row is not None and not (interleaved or unrolled or kernel.reductions)
    if may_transpose and (along := _loop_without_gathers(kernel, loops, costs)) is not None:
        return [
            _plan_transposed(kernel, _with_long_rows(kernel, loops, along, costs), along, costs)
        ]
    tiler, registers = (
        loop_tiler(kernel, loops, has_vectors, None, unrolled),
        _registers(kernel, () if row is None else loops[row], unrolled, costs),
    )
    ends = margins(kernel, loops[row][0]) if row and len(loops[row]) == 1 else ()
    work = reduce(greatest, map(tiler.formula, kernel.term_counts), Formula.of(1))
    budget = costs.tile_elements // (
        work * multiplied(constant(kernel.shape[axis]) for axis in unrolled)
    )
    for loop in reversed(order):
        multiple = lanes * registers if loop == row else 1
        is_whole = loop in interleaved or (loop == row and ends)
        wanted = tiler.size(loop) if is_whole else greatest(budget, multiple)
        budget //= tiler.choose(loop, wanted, multiple)
    plan = Pointwise(
        tile=tiler.tile,
        lanes=lanes,
        registers=registers,
        loops=loops,
        unrolled=unrolled,
        margins=ends,
    )
    if has_vectors:
        return [plan]
    runs = list(map(tiler.formula, kernel.contiguous_runs))
    are_few = conjunction(x for run in runs for x in (run >= lanes, run <= costs.few_terms * lanes))
    general = replace(plan, vectorize="terms")
    if isinstance(are_few.value, bool):  # With constant sizes, the general loops fold to as little.
        return [general]
    return [replace(plan, when=are_few.written, vectorize="few_terms"), general]


def _registers(kernel: Kernel, row: Sequence[int], unrolled: Sequence[int], costs: Costs) -> int:
    if row and not unrolled and kernel.shares_loops(row):
        return costs.looping_registers
    gathers = _gathers(kernel)
    if kernel.reductions and not unrolled and not (gathers and len(kernel.results) > 1):
        return costs.registers
    if gathers:
        return costs.gathering_registers
    return costs.elementwise_registers(kernel.shape, dtype_of(kernel.results[0].type))


def _gathers(kernel: Kernel) -> bool:
    return any(kernel.depends_on_data(*read.index) for read in kernel.stored_reads(kernel.index))


def _has_own_lookup_loops(kernel: Kernel, axis: int) -> bool:
    """Whether each element along `axis` runs a loop over other places, which data choose."""
    if kernel.shares_loops(()):
        return not kernel.shares_loops([axis])
    sums = [read for read in kernel.all_reads if producer(read.tensor) in kernel.reductions]
    are_own = all(kernel.index[axis] in symbols_of(*read.index) for read in sums)
    return bool(sums) and are_own and _gathers(kernel)


def _axes_worth_unrolling(kernel: Kernel) -> tuple[int, ...]:
    """The short axis, if its elements share work that differs from one result to the next."""
    if (axis := short_axis(kernel.shape)) is None:
        return ()
    if _has_own_lookup_loops(kernel, axis):
        return ()
    others = [loop[0] for loop in separate_loops(kernel) if loop != (axis,)]
    own, moving = kernel.index[axis], symbols_of(*(kernel.index[n] for n in others[-1:]))
    for read in kernel.all_reads:
        used, op = symbols_of(*read.index), producer(read.tensor)
        is_shared = own not in used and moving <= used
        joined = (
            integer_property(op, "dim") if isinstance(op, ConcatOp) and op in kernel.ops else None
        )
        if is_shared or (joined is not None and own in symbols_of(read.index[joined])):
            return (axis,)
    return ()


def _with_long_rows(kernel: Kernel, loops: Loops, along: int, costs: Costs) -> Loops:
    """Merges short last loops, so that a transposed tile writes whole cache lines."""
    while len(loops) - 2 > along and surely(kernel.loop_sizes(loops)[-1] < costs.transposed_lines):
        outer, inner = loops[-2][-1], loops[-1][0]
        if any(x.strides[outer] != x.strides[inner] * x.shape[inner] for x in kernel.destinations):
            break
        loops = (*loops[:-2], loops[-2] + loops[-1])
    return loops


def _plan_transposed(kernel: Kernel, loops: Loops, along: int, costs: Costs) -> Transposed:
    tiler, lines = loop_tiler(kernel, loops, True, along), costs.transposed_lines
    is_costly = kernel.shares_loops(loops[along])
    registers = costs.looping_registers if is_costly else costs.registers
    wanted = {
        along: (max(lines, registers * costs.lanes), costs.lanes),
        # Tiles that are rounded up to whole vectors overlap, and so compute some results twice.
        len(loops) - 1: (costs.small_tile_elements // lines, 1 if is_costly else costs.lanes),
    }
    for loop in range(len(loops)):
        tiler.choose(loop, *wanted.get(loop, (1, 1)))
    return Transposed(
        tile=tiler.tile,
        tiles_per_task=costs.small_tiles_per_task,
        lanes=costs.lanes,
        registers=registers,
        loops=loops,
        along=along,
    )


def plan_scatter(kernel: Kernel, op: ScatterOp, costs: Costs) -> list[Plan]:
    tiler = scatter_tiler(kernel, op)
    tiler.choose(0, costs.tile_elements // (tiler.size(1) + tiler.formula(tiler.sizes["updates"])))
    return [Scatter(tile=tiler.tile, lanes=costs.lanes)]


def plan_sort(kernel: Kernel, op: SortOp, costs: Costs) -> list[Plan]:
    tiler = sort_tiler(kernel, op)
    tiler.choose(0, costs.small_tile_elements // tiler.formula(tiler.sizes["keys"]))
    return [
        Sort(
            tile=tiler.tile,
            lanes=costs.lanes,
            registers=costs.sorting_registers,
            most_counted=costs.most_counted_keys,
        )
    ]


def plan_suppress(kernel: Kernel, costs: Costs) -> list[Plan]:
    return [Suppress(tile=suppress_tiler(kernel).tile, lanes=costs.lanes)]


def separate_loops(kernel: Kernel) -> Loops:
    """One loop for each axis, in the order of the result in memory."""
    return tuple((axis,) for axis in kernel.destinations[0].order if kernel.shape[axis] != 1)


def merged_loops(kernel: Kernel, unrolled: Sequence[int] = ()) -> Loops:
    """As `separate_loops`, but the innermost are one loop as far as all tensors lie alike."""
    loops = tuple(loop for loop in separate_loops(kernel) if loop[0] not in unrolled)
    reads = kernel.stored_reads(kernel.index)
    while (
        len(loops) > 1
        and reads
        and is_linear(kernel, merged := (*loops[:-2], loops[-2] + loops[-1]))
    ):
        loops = merged
    return loops


def is_linear(kernel: Kernel, loops: Loops) -> bool:
    """Whether every address moves by a fixed stride along the last loop."""
    counters = list(map(index_below, kernel.loop_sizes(loops)))
    reads = kernel.stored_reads(index := kernel.index_from(loops, counters))
    addresses = [kernel.layouts[read.tensor].address(read.index) for read in reads]
    if any(read.is_conditional for read in kernel.all_reads):
        return False
    addresses += [destination.address(index) for destination in kernel.destinations]
    factors = (factor for x in addresses for monomial in terms(x) for factor in monomial)
    return all(x is counters[-1] or counters[-1] not in symbols_of(x) for x in factors)


def _loop_without_gathers(kernel: Kernel, loops: Loops, costs: Costs) -> int | None:
    """A loop along which the sources are adjacent, if they are not along the last."""
    *sizes, _ = kernel.loop_sizes(loops)
    long = [loop for loop, size in enumerate(sizes) if not surely(size < costs.lanes)]
    if not long or not _needs_gathers(kernel, loops, len(sizes), costs):
        return None
    return next((n for n in reversed(long) if not _needs_gathers(kernel, loops, n, costs)), None)


def _needs_gathers(kernel: Kernel, loops: Loops, loop: int, costs: Costs) -> bool:
    """Whether some read would fetch one lane at a time, if vectors ran along `loop`."""
    counters = list(map(index_below, kernel.loop_sizes(loops)))
    for read in kernel.stored_reads(kernel.index_from(loops, counters)):
        address = kernel.layouts[read.tensor].address(read.index)
        stride = split_multiple(address, counters[loop])[0]
        is_near = isinstance(stride, int) and abs(stride) <= costs.widest_shuffled_stride
        if not is_near or kernel.lookups_of(address).intersection(loops[loop]):
            return True
    return False
