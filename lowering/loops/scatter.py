"""The schedule for `loom.scatter`: rows in parallel, and the updates of each row in order."""

from torchloom.dialects.builtin_types import INDEX
from torchloom.dialects.loom import ScatterOp
from torchloom.lowering.builder.taps import COMBINERS
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.lowering.loops.memory import store
from torchloom.lowering.loops.tiling import TILE_ELEMENTS, Span, Tiling, sweep, tiles
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.symbolic import Dim


def apply_update(s: Scheduling, op: ScatterOp, row: Dim, n: Dim) -> list[Value]:
    b, storage = s.b, s.destinations[0].storage
    address = s.destinations[0].address((row, b.index(s.elements.at(op.positions, (row, n)))))
    # Unlike every other load, this one reads what the loop around it writes.
    old = b.emit("memref.load", [storage, b.value(address, INDEX)], storage.dtype, depth=b.depth)
    new = COMBINERS[op.combiner.data](old, s.elements.at(op.updates, (row, n)))
    store(b, storage, address, new)
    return []


def schedule(s: Scheduling, op: ScatterOp) -> None:
    b, [destination], (rows, size) = s.b, s.destinations, s.kernel.shape
    count = s.kernel.indexing.shape(op.updates)[1]

    def copy(index: Shape) -> None:
        destination.store(b, index, s.elements.at(op.output, index))

    tilings = [
        Tiling.of(Span.of(rows), TILE_ELEMENTS // (size + count)),
        Tiling.of(Span.of(size), size),
    ]
    for box in tiles(b, tilings, (0, 1)):
        sweep(b, box, destination.order, copy, s.target.lanes(4))
        for row in b.each(box[0].size):
            b.fold(count, [], lambda n: apply_update(s, op, box[0].start + row, n))
