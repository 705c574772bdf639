"""The schedule for kernels without an anchor: vectors along the destination's rows."""

from collections.abc import Sequence
from functools import reduce

from xdsl.dialects.linalg.ops import GenericOp

from torchloom.dialects.indexing import reduced_loops
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.lowering.loops.tiling import TILE_ELEMENTS, Span, Tiling, split_run, sweep, tiles
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    index_below,
    maximum,
    product,
    symbols_of,
    terms,
)


def schedule(s: Scheduling) -> None:
    reductions = [op for op in s.kernel.ops if isinstance(op, GenericOp) and reduced_loops(op)]
    # A reduction along memory fills the lanes itself; any other needs several vectors under way.
    is_scalar = any(map(s.elements.contiguous_loops, reductions))
    lanes, registers = 1 if is_scalar else s.target.lanes(4), 4 if reductions else 1
    groups = _merged_axes(s)
    sizes = [product(s.kernel.shape[axis] for axis in group) for group in groups]
    order = range(len(groups))
    run, tail = split_run(sizes, order, order if is_scalar else ())
    budget = TILE_ELEMENTS // reduce(maximum, (_reduced_size(s, op) for op in reductions), 1)
    tilings: list[Tiling] = []
    for axis in reversed(order):
        multiple = lanes * registers if axis == run else 1
        wanted = sizes[axis] if axis in tail else maximum(budget, multiple)
        tilings.insert(0, Tiling.of(Span.of(sizes[axis]), wanted, multiple, overlap=axis == run))
        budget //= tilings[0].size

    def write(merged: Shape) -> None:
        s.write(_split(s, groups, merged))

    for box in tiles(s.b, tilings, order):
        sweep(s.b, box, order, write, lanes, registers, order if is_scalar else ())


def _reduced_size(s: Scheduling, op: GenericOp) -> Dim:
    extents = s.kernel.indexing.extents(op)
    return product(extents[loop] for loop in reduced_loops(op))


def _split(s: Scheduling, groups: Sequence[Sequence[int]], merged: Sequence[Dim]) -> Shape:
    index: dict[int, Dim] = {}
    for group, position in zip(groups, merged):
        index.update(zip(group, unravel(position, [s.kernel.shape[axis] for axis in group])))
    return tuple(index.get(axis, 0) for axis in range(len(s.kernel.shape)))


def _merged_axes(s: Scheduling) -> list[list[int]]:
    """The destination's axes, outermost first; the innermost are one where all memory agrees."""
    groups = [[axis] for axis in s.destinations[0].order if s.kernel.shape[axis] != 1]
    while len(groups) > 1 and _is_linear(s, merged := [*groups[:-2], groups[-2] + groups[-1]]):
        groups = merged
    return groups


def _is_linear(s: Scheduling, groups: Sequence[Sequence[int]]) -> bool:
    merged = [index_below(product(s.kernel.shape[axis] for axis in group)) for group in groups]
    index, buffers = _split(s, groups, merged), s.elements.buffers
    reads = [read for result in s.kernel.results for read in s.kernel.sources(result, index)]
    addresses = [
        buffers[read.tensor].address(read.index) for read in reads if read.tensor in buffers
    ]
    if not addresses or any(read.is_conditional for read in reads):
        return False
    addresses += [destination.address(index) for destination in s.destinations]
    factors = (
        factor for address in addresses for monomial in terms(address) for factor in monomial
    )
    return all(factor is merged[-1] or merged[-1] not in symbols_of(factor) for factor in factors)
