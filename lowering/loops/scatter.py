"""The schedule for `loom.scatter`: rows in parallel, and the updates of each row in order."""

from collections.abc import Mapping

from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import INDEX
from torchloom.dialects.loom import ScatterOp
from torchloom.lowering.builder.taps import COMBINERS
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Kernel, Scheduling
from torchloom.lowering.loops.memory import Buffer, store
from torchloom.lowering.loops.tiling import TILE_ELEMENTS, Span, Tiling, sweep, tiles
from torchloom.shape_lib.indices import Order, Shape
from torchloom.shape_lib.symbolic import Dim


def natural_order(kernel: Kernel, buffers: Mapping[SSAValue, Buffer]) -> Order:
    return (0, 1)


def schedule(s: Scheduling) -> None:
    b, op, [destination], (rows, size) = s.b, s.kernel.anchor, s.destinations, s.kernel.shape
    assert isinstance(op, ScatterOp)
    count, storage = s.kernel.indexing.shape(op.updates)[1], destination.storage

    def copy(index: Shape) -> None:
        store(b, storage, destination.address(index), s.elements.at(op.output, index))

    def update(row: Dim, n: Dim) -> list[Value]:
        address = destination.address((row, b.index(s.elements.at(op.positions, (row, n)))))
        # Unlike every other load, this one reads what the loop around it writes.
        old = b.emit(
            "memref.load", [storage, b.value(address, INDEX)], storage.dtype, depth=b.depth
        )
        store(
            b,
            storage,
            address,
            COMBINERS[op.combiner.data](old, s.elements.at(op.updates, (row, n))),
        )
        return []

    tilings = [
        Tiling.of(Span.of(rows), TILE_ELEMENTS // (size + count)),
        Tiling.of(Span.of(size), size),
    ]
    for box in tiles(b, tilings, (0, 1)):
        sweep(b, box, destination.order, copy, s.target.lanes(4))
        for row in b.each(box[0].size):
            b.fold(count, [], lambda n: update(box[0].start + row, n))
