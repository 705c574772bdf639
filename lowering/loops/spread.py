"""The schedule for `loom.spread`: a tile's sums lie in the cache, with their channels innermost.

A tile is one image, a block of channels and a band of rows. It goes through all the points in
order, and skips those that land elsewhere. So no plan changes the order of a sum.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from torchloom.base.target import CACHE_LINE_BYTES
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.formulas import round_up
from torchloom.dialects.loom import SpreadOp
from torchloom.dialects.plans import Spread
from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer, allocate, allocate_dense, reload, store
from torchloom.lowering.loops.schedule import KernelBody, TiledSchedule, anchor_of
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import (
    Box,
    Span,
    Tiler,
    Tiling,
    clear,
    each_index,
    overlapping_start,
)
from torchloom.lowering.loops.transpose import transpose
from torchloom.shape_lib.dtypes import BOOL, promote
from torchloom.shape_lib.indices import Order, Shape, strides_of, unravel
from torchloom.shape_lib.symbolic import Dim, bounds, ceil_div, constant, product, surely

MOST_CHANNELS = 16
"""Of a tile. They are the lanes of one vector."""
_CHUNK = 64  # points, whose taps are computed together
_AHEAD = 4 * _CHUNK  # The processor does not prefetch for so many planes by itself.
_MOST_SHUFFLED = 4  # channels, which plain loads and shuffles can pick apart


def spread_tiler(kernel: Kernel, op: SpreadOp) -> Tiler:
    return Tiler(kernel.anchor_box, [1], points=product(kernel.indexing.shape(op.updates)[2:]))


class SpreadSchedule(TiledSchedule[Spread]):
    def __init__(self, kernel: Kernel, plan: Spread) -> None:
        self.op = anchor_of(kernel, plan, SpreadOp)
        super().__init__(kernel, plan, spread_tiler(kernel, self.op))
        self.require_single(0, "as each image has points of its own")
        channels = self.tilings[1].size
        self.require(surely(channels <= MOST_CHANNELS), f"at most {MOST_CHANNELS} channels a tile")
        for axis in range(3, len(self.tilings)):
            self.require_whole(axis, "as a tile is a band of whole rows")

    def emit(self, body: KernelBody) -> None:
        for box in self.tiles(body.b, range(len(self.tilings))):
            tile = _Tile(body, self.op, self.plan, box)
            tile.add_points()
            tile.finish()


def _has_channels_last(order: Order, shape: Shape) -> bool:
    return [axis for axis in order if shape[axis] != 1][-1:] == [1]


class _Tile:
    """A slot holds the sums of one position. Taps that land elsewhere go to spare slots."""

    def __init__(self, body: KernelBody, op: SpreadOp, plan: Spread, box: Box) -> None:
        self.body, self.b, self.op, self.plan, self.box = body, body.b, op, plan, box
        indexing, self.dtype = body.kernel.indexing, dtype_of(op.result.type)
        self.shape, (_, taps, *self.points) = map(indexing.shape, (op.result, op.positions))
        self.taps = range(constant(taps))
        self.width = 1 << (int(bounds(box[1].limit)[1]) - 1).bit_length()
        row = product(self.shape[3:])
        self.first, self.slots = box[2].start * row, box[2].size * row
        size = round_up((box[2].limit * row + _CHUNK) * self.width, plan.lanes)
        strides = (0, 1, *(stride * self.width for stride in strides_of(self.shape[2:])))
        offset = -box[1].start - self.first * self.width
        order = (0, *range(2, len(box)), 1)
        self.sums = Buffer((size,), strides, order, offset, allocate(self.b, [size], self.dtype))
        clear(self.b, self.sums, self.b.constant(0, self.dtype), plan.lanes)

    def add_points(self) -> None:
        chunks = Tiling.exact(Span.of(product(self.points)), _CHUNK, overlap=True)
        self.b.fold(chunks.count, [], lambda n: self._add_chunk(chunks.tile(n), n * chunks.size))

    def _index(self, second: Dim, point: Dim) -> Shape:
        return self.box[0].start, second, *unravel(point, self.points)

    def _any_point(self, chunk: Span, visit: Callable[[Dim], Value | None]) -> Value:
        """Visits each point of `chunk` by its number there. Gives whether any visit gave true."""
        b = self.b

        def by_vectors(lanes: int) -> list[Value]:
            def step(n: Dim, found: Value) -> list[Value]:
                own = visit(overlapping_start(n, lanes, chunk.size) + b.lane(lanes))
                return [found if own is None else found | b.any_lane(own)]

            return b.fold(ceil_div(chunk.size, lanes), [b.constant(0, BOOL)], step)

        lanes = self.plan.lanes
        return b.branch(chunk.size >= lanes, lambda: by_vectors(lanes), lambda: by_vectors(1))[0]

    def _add_chunk(self, chunk: Span, done: Dim) -> list[Value]:
        """The last chunk steps back over points that are `done`."""
        b, op = self.b, self.op
        dtype = promote(dtype_of(op.positions.type), integer_type_for(2 * product(self.shape[2:])))
        slots = allocate_dense(b, (len(self.taps), _CHUNK), (0, 1), dtype)

        def find_slots(n: Dim) -> Value:
            are_here = []
            for tap in self.taps:
                at = self.body.elements.at(op.positions, self._index(tap, chunk.start + n))
                at = at.to(dtype)
                are_here.append((at >= self.first) & (at < self.first + self.slots))
                slots.store(b, (tap, n), b.select(are_here[-1], at - self.first, self.slots + n))
            return reduce(Value.__or__, are_here)

        lands_here = self._any_point(chunk, find_slots)
        return b.branch(lands_here, lambda: self._add_taps(chunk, done - chunk.start, slots))

    def _add_taps(self, chunk: Span, skipped: Dim, slots: Buffer) -> None:
        b, storage, lane = self.b, self.sums.storage, self.b.lane(self.width)
        weights = allocate_dense(b, slots.shape, (0, 1), self.dtype)

        def find_weights(n: Dim) -> None:
            for tap in self.taps:
                at = self._index(tap, chunk.start + n)
                weights.store(b, (tap, n), self.body.elements.at(self.op.weights, at))

        self._any_point(chunk, find_weights)
        updates = self._updates(chunk)

        def add_point(count: Dim) -> list[Value]:
            n = skipped + count
            update = updates.reload(b, (n, lane))
            for tap in self.taps:
                address = b.index(slots.reload(b, (tap, n)), 0) * self.width + lane
                weight, old = weights.reload(b, (tap, n)), reload(b, storage, address)
                store(b, storage, address, b.multiply_add(update, weight, old))
            return []

        b.fold(chunk.size - skipped, [], add_point)

    def _updates(self, chunk: Span) -> Buffer:
        """By point and channel. The lanes that no channel fills hold zeros."""
        b, kernel, channels, width = self.b, self.body.kernel, self.box[1], self.width
        order, shape = kernel.source_order(self.op.updates), kernel.indexing.shape(self.op.updates)
        by_points = width > _MOST_SHUFFLED and _has_channels_last(order, shape)
        filled = allocate_dense(b, (_CHUNK, width), (0, 1) if by_points else (1, 0), self.dtype)
        if channels.size != width:
            clear(b, filled, b.constant(0, self.dtype), self.plan.lanes)

        def fill(index: Shape) -> None:
            at = self._index(channels.start + index[1], chunk.start + index[0])
            filled.store(b, index, self.body.elements.at(self.op.updates, at))

        if by_points:
            box = [Span.of(chunk.size), Span.of(channels.size)]
            sweep(b, box, (0, 1), fill, self.plan.lanes, excluded=[0])
            return filled
        for channel in b.each(channels.size):
            for n in range(0, _CHUNK, CACHE_LINE_BYTES // self.dtype.size):
                ahead = self._index(channels.start + channel, chunk.start + _AHEAD + n)
                self.body.prefetch(self.op.updates, ahead)
            self._any_point(chunk, lambda n: fill((n, channel)))
        if width == 1:
            return filled
        updates = allocate_dense(b, (_CHUNK, width), (0, 1), self.dtype)
        planes = replace(filled, strides=filled.strides[::-1])
        transpose(b, planes, updates, width, chunk.size, width)
        return updates

    def finish(self) -> None:
        b, body, box, width = self.b, self.body, self.box, self.width
        if width <= _MOST_SHUFFLED or _has_channels_last(body.kernel.anchor_order, self.shape):
            return body.finish(box, lambda index: [self.sums.load(b, index)], self.plan)
        channels, *outer, row = box[1:]
        for index in each_index(b, outer):
            start = self.sums.address((0, channels.start, *index, row.start))
            pixels = replace(self.sums, strides=(width, 1), offset=start)
            planes = allocate_dense(b, (width, round_up(row.limit, width)), (0, 1), self.dtype)
            transpose(b, pixels, planes, row.size, width, width)

            def read(at: Shape) -> list[Value]:
                return [planes.load(b, (at[1] - channels.start, at[-1] - row.start))]

            part = [*box[:2], *(Span.of(1, at) for at in index), row]
            body.finish(part, read, self.plan, excluded=[1])
