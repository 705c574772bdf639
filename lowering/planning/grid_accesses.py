"""How the threads of a GPU would meet memory: where vectors fit, and which order suits a source."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.indexing import Read
from torchloom.dialects.loom import SeparableOp
from torchloom.dialects.plans import Loops
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Layout
from torchloom.lowering.planning.costs import USUAL_SIZE, GpuCosts
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import (
    Dim,
    Symbol,
    constant,
    index_below,
    product,
    substitute,
    surely,
    symbols_of,
    within,
)

Access = tuple[Read, Layout]


def usual(kernel: Kernel, x: Dim, size: int = USUAL_SIZE) -> int:
    """`x` with that `size` for each dynamic one, and 0 for each index."""
    return constant(substitute(x, {s: size * kernel.indexing.is_size(s) for s in symbols_of(x)}))


def is_broadcast(kernel: Kernel, shape: Shape, costs: GpuCosts) -> bool:
    """Whether a tensor of that `shape` is so small that any way to read it will do."""
    largest = max(usual(kernel, product(x.shape)) for x in _layouts(kernel))
    return usual(kernel, product(shape)) * costs.broadcast_factor <= largest


def _layouts(kernel: Kernel) -> list[Layout]:
    return [*kernel.layouts.values(), *kernel.destinations]


def result_accesses(kernel: Kernel, index: Shape) -> Iterator[Access]:
    """All that the results at `index` load and store."""
    reads = kernel.stored_reads(index)
    if isinstance(op := kernel.anchor, SeparableOp):
        filtered, sizes = [axis.data.dim for axis in op.axes], kernel.indexing.shape(op.inputs[0])
        at = tuple(
            index_below(size)
            if dim in filtered or cut.is_reduced
            else cut.start + (0 if cut.follower is None else index[cut.follower])
            for dim, (cut, size) in enumerate(zip(kernel.crop, sizes))
        )
        reads += [read for x in op.inputs for read in kernel.sources(x, at)]
    yield from stored(kernel, reads)
    yield from ((Read(x, index), to) for x, to in zip(kernel.results, kernel.destinations))


def stored(kernel: Kernel, reads: Sequence[Read]) -> list[Access]:
    return [(read, kernel.layouts[read.tensor]) for read in reads if read.tensor in kernel.layouts]


def widest_lanes(
    kernel: Kernel, accesses: Callable[[int, Dim], Sequence[Access]], costs: GpuCosts
) -> int:
    """The most lanes with which each of `accesses(lanes, lane)` is one aligned instruction."""

    def fits(lanes: int) -> bool:
        lane, moves = Symbol("lane", 0, lanes - 1), False
        for read, layout in accesses(lanes, lane):
            is_large = not is_broadcast(kernel, layout.shape, costs)
            if lane not in symbols_of(*read.index):
                if is_large and kernel.depends_on_data(*read.index):
                    return False  # Each lane may have looked up a place of its own.
                continue
            moving = [pair for pair in zip(read.index, layout.shape) if lane in symbols_of(pair[0])]
            if read.is_conditional and not surely(*(within(*pair) for pair in moving)):
                return False
            if is_large:
                start, size = layout.address(read.index) - lane, dtype_of(read.tensor.type).size
                if start % lanes != 0 or lanes * size > costs.vector_bytes:
                    return False
                moves = True
        return moves

    return next(filter(fits, (8, 4, 2)), 1)


def result_lanes(kernel: Kernel, loops: Loops, costs: GpuCosts, may_end_short: bool = True) -> int:
    """For vectors along the last of the `loops`. Other axes of the results may be anywhere."""
    others = tuple((axis,) for axis in range(len(kernel.shape)) if axis not in sum(loops, ()))
    *outer, size = kernel.loop_sizes(loops := (*others, *loops))

    def accesses(lanes: int, lane: Dim) -> list[Access]:
        if surely(size < lanes) or (size % lanes != 0 and not may_end_short):
            return []
        counters = *map(index_below, outer), index_below(size // lanes) * lanes + lane
        return list(result_accesses(kernel, kernel.index_from(loops, counters)))

    return widest_lanes(kernel, accesses, costs)


def steps_of(kernel: Kernel, read: Read, loops: Loops) -> list[int]:
    """How far a read of the results at `Kernel.index` moves in memory, for a step of each loop."""
    layout, first = kernel.layouts[read.tensor], (0,) * len(loops)
    index_from = partial(kernel.index_from, loops)

    def address(counters: Shape) -> int:
        return usual(kernel, layout.address(kernel.moved(read.index, index_from(counters))))

    return [abs(address(replaced(first, n, 1)) - address(first)) for n in range(len(loops))]
