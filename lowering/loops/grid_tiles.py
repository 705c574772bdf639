"""The schedule for a kernel on a GPU that reads in one order and writes in another.

A block reads a tile into shared memory in its source's order, and writes it in the result's.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import BLOCK, THREAD
from torchloom.dialects.plans import Staged
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.grid import BLOCK_SIZES
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer, Layout, allocate
from torchloom.lowering.loops.pointwise import loop_tiler
from torchloom.lowering.loops.schedule import KernelBody, Schedule, anchor_of
from torchloom.shape_lib.indices import Shape, unravel
from torchloom.shape_lib.symbolic import Dim, ceil_div, constant, minimum, product, symbols_of

_SHARED_BYTES = 48 * 1024
_BANK_BYTES = 4


class StagedSchedule(Schedule[Staged]):
    def __init__(self, kernel: Kernel, plan: Staged) -> None:
        anchor_of(kernel, plan, None)
        super().__init__(kernel, plan, loop_tiler(kernel, plan.loops).sizes)
        self.require_among("threads", plan.threads, BLOCK_SIZES)
        count = len(plan.loops)
        self.require(len(plan.tile) == count > 0 and all(plan.tile), "a tile size for each loop")
        self.require(sorted(plan.reading) == [*range(count)], "each loop once in 'reading'")
        reads = kernel.stored_reads(kernel.index)
        own = symbols_of(*kernel.index)
        for n in plan.sources:
            self.require_among("a source", n, range(len(reads)) or [])
            others = symbols_of(*reads[n].index) - own
            is_plain = not (reads[n].is_conditional or reads[n].is_repeated)
            is_plain &= all(map(kernel.indexing.is_size, others))
            self.require(is_plain, "sources that each result reads at one place")
        self.staged = [reads[n].tensor for n in plan.sources] or list(kernel.results)
        widths = [dtype_of(x.type).size for x in self.staged]
        self.layout = _padded(plan.tile, plan.reading[-1], max(_BANK_BYTES // min(widths), 1))
        size = (self.layout.ends[1] + 1) * sum(widths)
        self.require(size <= _SHARED_BYTES, f"tiles of at most {_SHARED_BYTES} bytes")

    def emit(self, body: KernelBody) -> None:
        b, kernel, plan = body.b, self.kernel, self.plan
        b.is_for_gpu = True
        sizes = kernel.loop_sizes(plan.loops)
        counts = list(map(ceil_div, sizes, plan.tile))
        for block in b.each_mapped(product(counts), BLOCK, plan.threads):
            numbers, size = unravel(block, counts), self.layout.ends[1] + 1
            storages = (allocate(b, [size], dtype_of(x.type)) for x in self.staged)
            tiles = [Buffer.within(storage, self.layout) for storage in storages]

            def index_at(place: Shape) -> Shape:
                """Past a loop's end it repeats the last, so that no load needs a branch."""
                counters = [
                    n * tile + at if size % tile == 0 else minimum(n * tile + at, size - 1)
                    for n, tile, at, size in zip(numbers, plan.tile, place, sizes)
                ]
                return kernel.index_from(plan.loops, counters)

            def read(place: Shape) -> None:
                for tile, x, at in zip(tiles, self.staged, self._places(index_at(place))):
                    tile.store(b, place, body.elements.at(x, at))

            def write(place: Shape) -> None:
                keys = zip(self.staged, self._places(index := index_at(place)))
                given = {key: tile.reload(b, place) for key, tile in zip(keys, tiles)}
                replace(body, elements=replace(body.elements, given=given)).write(index)

            self._sweep(b, plan.reading, read)
            self._sweep(b, range(len(sizes)), write)

    def _places(self, index: Shape) -> list[Shape]:
        """Where the results at `index` read what is staged."""
        reads = self.kernel.stored_reads(self.kernel.index)
        places = [self.kernel.moved(reads[n].index, index) for n in self.plan.sources]
        return places or [index] * len(self.staged)

    def _sweep(self, b: Builder, order: Sequence[int], run: Callable[[Shape], None]) -> None:
        """Calls `run` for each place in a tile. Neighbouring threads follow the `order`."""
        tile, threads = self.plan.tile, self.plan.threads
        count = constant(product(tile))
        for thread in b.each_mapped(threads, THREAD):

            def step(n: Dim) -> list[Value]:
                at = n * threads + thread
                at = minimum(at, count - 1) if count % threads else at
                place = dict(zip(order, unravel(at, [tile[loop] for loop in order])))
                run(tuple(place[loop] for loop in range(len(tile))))
                return []

            b.fold(ceil_div(count, threads), [], step)


def _padded(tile: Sequence[int], fastest: int, word: int) -> Layout:
    """A step of the loop that is read `fastest` is an odd number of words, to meet every bank."""
    strides, extent = [], 1
    for loop in reversed(range(len(tile))):
        strides.append(
            (-(-extent // word) | 1) * word if loop == fastest and extent > 1 else extent
        )
        extent = strides[-1] * tile[loop]
    return Layout(tuple(tile), tuple(strides[::-1]), tuple(range(len(tile))), 0)
