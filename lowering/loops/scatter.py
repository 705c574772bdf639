"""The schedule for `loom.scatter`: rows in parallel, and the updates of each row in order."""

from torchloom.dialects.loom import ScatterOp
from torchloom.dialects.plans import Scatter
from torchloom.lowering.builder.taps import COMBINERS
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import reload, store
from torchloom.lowering.loops.schedule import KernelBody, TiledSchedule, anchor_of
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import Span, Tiler
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.symbolic import Dim


def apply_update(body: KernelBody, op: ScatterOp, row: Dim, n: Dim) -> list[Value]:
    b, [destination], read = body.b, body.destinations, body.elements.at
    storage, address = (
        destination.storage,
        destination.address((row, b.index(read(op.positions, (row, n))))),
    )
    old = reload(b, storage, address)
    store(b, storage, address, COMBINERS[op.combiner.data](old, read(op.updates, (row, n))))
    return []


def scatter_tiler(kernel: Kernel, op: ScatterOp) -> Tiler:
    return Tiler(list(map(Span.of, kernel.shape)), updates=kernel.indexing.shape(op.updates)[1])


class ScatterSchedule(TiledSchedule[Scatter]):
    def __init__(self, kernel: Kernel, plan: Scatter) -> None:
        self.op = anchor_of(kernel, plan, ScatterOp)
        super().__init__(kernel, plan, scatter_tiler(kernel, self.op))
        self.require_whole(1, "as an update may land anywhere in its row")

    def emit(self, body: KernelBody) -> None:
        b, op, [destination] = body.b, self.op, body.destinations
        count = self.kernel.indexing.shape(op.updates)[1]

        def copy(index: Shape) -> None:
            destination.store(b, index, body.elements.at(op.output, index))

        for box in self.tiles(b, (0, 1)):
            sweep(b, box, destination.order, copy, self.plan.lanes, self.plan.registers)
            for row in b.each(box[0].size):
                b.fold(count, [], lambda n: apply_update(body, op, box[0].start + row, n))
