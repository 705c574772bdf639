"""The schedule for `loom.convolution`: a tile of pixels at a time, with filters in the lanes.

A tile's input is first copied into the cache, channels innermost and padding included, unless it
is stored so already. That one copy absorbs every layout, cast and fused op, so the inner loop is
always the same: a few pixels times one block of filters, with all sums in registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import Axis, ConvolutionOp
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Scheduling
from torchloom.lowering.loops.memory import Buffer, allocate, load, store
from torchloom.lowering.loops.tiling import (
    Box,
    Span,
    Tiling,
    clear,
    round_up,
    scratch,
    sweep,
    tiles,
)
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Order, Shape, replaced, strides_of, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    all_of,
    ceil_div,
    clamp,
    constant,
    maximum,
    minimum,
    product,
    surely,
    total,
    within,
)

Summing = Callable[[Buffer, Span], None]
"""Fills a buffer with a tile's sums for some blocks of filters."""
Step = Callable[[Shape, Sequence[Value]], list[Value]]

_INPUT_ELEMENTS = 1 << 15  # of a tile, which stays in the second-level cache beside the weights
_FEWEST_PIXELS, _MOST_PIXELS = 96, 512  # of a tile: enough to pay for fetching the weights
_FILTERS_AT_ONCE = 64  # whose sums are kept until the rest of the kernel takes them
_MOST_ROWS = 12  # pixels in registers
_ITEM_WORK = 1 << 22  # multiply-adds beyond which a tile's filters are shared among threads
_FEW_TILES = 8  # Below this many, filters are shared out too, though each share copies the input.


def channels_last(op: ConvolutionOp) -> Order:
    split = op.channel_dim
    return (*range(split), *(axis.dim for axis in op.windows), split)


def pixels_at_once(pixels: Dim, most: int) -> int:
    """How many pixels to keep in registers: nearly all that fit, with the fewest left idle."""
    if not isinstance(pixels, int) or pixels <= most:
        return pixels if isinstance(pixels, int) else most
    return min(range(most, most * 2 // 3, -1), key=lambda n: -(-pixels // n) * (n + 0.3))


class ConvolutionSchedule:
    unit = 1  # Tiles are computed in squares of this many pixels, even past the edge.

    def __init__(self, s: Scheduling, op: ConvolutionOp) -> None:
        self.s, self.b, self.op = s, s.b, op
        self.dtype, self.lanes = dtype_of(op.input.type), s.target.lanes(4)
        self.before, self.weights, self.after = map(
            s.kernel.indexing.shape, (op.input, op.weights, op.output)
        )
        self.channel, self.order, self.wanted = op.channel_dim, channels_last(op), s.anchor_box()

    def pixel_tilings(self, channels: Dim, fixed: Sequence[int] = ()) -> list[Tiling]:
        """Tiles of whole rows where those fit. A tile is one wide along the `fixed` axes."""
        density = channels * product(axis.stride for axis in self.op.windows)
        pixels = clamp(_INPUT_ELEMENTS // density, _FEWEST_PIXELS, _MOST_PIXELS)
        tilings = [Tiling.of(span, span.size) for span in self.wanted]
        # Each window overlaps the next, so a tile of a single row would copy its input many times.
        rows = 4 if sum(axis.taps > 1 for axis in self.op.windows) > 1 else 1
        for dim in reversed(self.order[:-1]):
            tilings[dim] = Tiling.of(
                self.wanted[dim], 1 if dim in fixed else ceil_div(pixels, rows)
            )
            pixels, rows = ceil_div(pixels, tilings[dim].size), 1
        return tilings

    def packed(self, outputs: Box, channels: Span) -> Buffer:
        """The input that `outputs` need, indexed as the input is; outside that it holds zeros."""
        b, s, window = self.b, self.s, list(outputs)
        window[self.channel], overhanging = channels, []
        for axis in self.op.windows:
            start, *counts = outputs[axis.dim]
            reach = [(count - 1) * axis.stride + axis.extent for count in counts]
            window[axis.dim] = Span(axis.position(start), *reach)
            last = axis.position(self.after[axis.dim] + self.unit - 2, axis.taps - 1)
            if axis.padding or not surely(last < self.before[axis.dim]):
                overhanging.append(axis.dim)
        stored = None if overhanging else s.kernel.view(self.op.input, s.elements.buffers)
        if stored and stored.strides[self.channel] == 1:
            return stored
        buffer, zero = scratch(b, window, self.order, self.dtype, self.lanes), self.zeros(1)
        if overhanging and not surely(channels.size >= self.lanes):
            # A vector then holds several pixels, and must not cross the border.
            clear(b, buffer, zero, self.lanes)
            while overhanging:
                span = window[dim := overhanging.pop()]
                first, end = maximum(span.start, 0), minimum(span.last + 1, self.before[dim])
                window[dim] = Span(first, maximum(end - first, 0), span.limit)

        def copy(index: Shape) -> None:
            is_inside = all_of(*(within(index[dim], self.before[dim]) for dim in overhanging))
            value = b.when(is_inside, lambda: s.elements.at(self.op.input, index), lambda: zero)
            buffer.store(b, index, value)

        sweep(b, window, self.order, copy, self.lanes, 4 if overhanging else 1, overhanging)
        return buffer

    def over_taps(
        self, axes: Sequence[Axis], initial: Sequence[Value], step: Step, taps: Shape = ()
    ) -> list[Value]:
        if not axes:
            return step(taps, initial)
        return self.b.fold(
            axes[0].taps, initial, lambda k, *sums: self.over_taps(axes[1:], sums, step, (*taps, k))
        )

    def zeros(self, lanes: int) -> Value:
        return self.b.broadcast(self.b.constant(0, self.dtype), lanes)

    def source_index(self, index: Shape, taps: Shape) -> Shape:
        positions = (axis.position(index[axis.dim], k) for axis, k in zip(self.op.windows, taps))
        return (*index[: self.channel + 1], *positions)


class DenseConvolution(ConvolutionSchedule):
    def __init__(self, s: Scheduling, op: ConvolutionOp) -> None:
        super().__init__(s, op)
        self.block = constant(self.weights[-1])
        self.filters = self.after[self.channel] // self.weights[self.channel]
        registers = -(-self.block * self.dtype.size // s.target.vector_bytes)
        self.most_rows = max(min((s.target.registers - 2) // registers - 1, _MOST_ROWS), 1)

    def run(self) -> None:
        b, split = self.b, self.channel
        groups, blocks, channels = self.weights[split], self.weights[split + 1], self.weights[-2]
        tilings = self.pixel_tilings(channels, [d for d in range(split) if self.weights[d] != 1])
        pixel_tiles = [tilings[dim] for dim in self.order[:-1]]
        pixels = product(tiling.size for tiling in pixel_tiles)
        shares = minimum(
            ceil_div(_FEW_TILES, groups * product(tiling.count for tiling in pixel_tiles)),
            ceil_div(maximum(pixels, 32) * product(self.weights[split + 1 :]), _ITEM_WORK),
        )
        tilings[split] = Tiling.of(Span.of(blocks), ceil_div(blocks, shares))
        order = (len(tilings), *self.order)
        for *box, (group, *_) in tiles(b, [*tilings, Tiling.of(Span.of(groups), 1)], order):
            computed = [
                Span(s.start, *(round_up(n, self.unit) for n in s[1:])) for s in box[split + 1 :]
            ]
            computed = box[: split + 1] + computed
            x = self.packed(computed, Span.of(channels, group * channels))
            sum_blocks = self.summing(x, computed, group)
            at_once = minimum(_FILTERS_AT_ONCE // self.block, box[split].limit)
            for n in b.each(ceil_div(box[split].size, at_once)):
                first = box[split].start + n * at_once
                count = minimum(at_once, box[split].last + 1 - first)
                sums = self._room_for_sums(computed, at_once * self.block)
                sum_blocks(sums, Span(first, count, at_once))
                # Only the filters that exist, and that the rest of the kernel wants.
                begin = group * self.filters + first * self.block
                end = group * self.filters + minimum((first + count) * self.block, self.filters)
                self._finish(replace(sums, offset=sums.offset - begin), box, begin, end)

    def _pixel_count(self, box: Box) -> tuple[Dim, int, Dim]:
        """How many pixels the tile has, how many go at once, and how many need room."""
        spans = [box[dim] for dim in self.order[:-1]]
        rows = pixels_at_once(most := product(span.limit for span in spans), self.most_rows)
        return product(span.size for span in spans), rows, round_up(most, rows)

    def _room_for_sums(self, box: Box, width: Dim) -> Buffer:
        sizes = replaced([span.size for span in box], self.channel, width)
        strides = strides_of(sizes, self.order)
        offset = -total(box[dim].start * strides[dim] for dim in self.order[:-1])
        storage = allocate(self.b, [self._pixel_count(box)[2] * width], self.dtype)
        return Buffer(storage, sizes, strides, self.order, offset)

    def _pixel_addresses(self, x: Buffer, box: Box, channel: Dim) -> Value:
        """Where in `x` each pixel's window starts. The last pixel fills up the last registers."""
        b, (count, rows, room) = self.b, self._pixel_count(box)
        table, dims = allocate(b, [room], INT64), self.order[:-1]
        for pixel in b.each(round_up(count, rows)):
            offsets = dict(
                zip(dims, unravel(minimum(pixel, count - 1), [box[dim].size for dim in dims]))
            )
            index = tuple(
                box[d].start + offsets[d] if d in offsets else channel for d in range(len(box))
            )
            address = x.address(self.source_index(index, (0,) * len(self.op.windows)))
            store(b, table, pixel, b.value(address, INT64))
        return table

    def multiplied(
        self,
        weights: Callable[[Dim], Value],
        inputs: Callable[[Dim], list[Value]],
        initial: Sequence[Value],
    ) -> list[Value]:
        """The inner loop: over the channels, each row's input times a block of weights."""

        def step(channel: Dim, *sums: Value) -> list[Value]:
            block = weights(channel)
            return [self.b.multiply_add(block, *pair) for pair in zip(inputs(channel), sums)]

        return self.b.fold(self.weights[-2], initial, step)

    def summing(self, x: Buffer, box: Box, group: Dim) -> Summing:
        b, (count, rows, _) = self.b, self._pixel_count(box)
        starts = self._pixel_addresses(x, box, group * self.weights[-2])
        batch = [
            0 if size == 1 else span.start for span, size in zip(box, self.weights[: self.channel])
        ]

        def sum_pixels(pixels: Sequence[Dim], block: Dim, width: int) -> list[Value]:
            origins = [b.index(load(b, starts, pixel)) for pixel in pixels]

            def step(taps: Shape, initial: Sequence[Value]) -> list[Value]:
                shift = total(
                    k * a.dilation * x.strides[a.dim] for a, k in zip(self.op.windows, taps)
                )
                return self.multiplied(
                    lambda c: self.s.elements.at(
                        self.op.weights, (*batch, group, block, *taps, c, b.lane(width))
                    ),
                    lambda c: [load(b, x.storage, origin + shift + c) for origin in origins],
                    initial,
                )

            return self.over_taps(self.op.windows, [self.zeros(width)] * rows, step)

        def sum_block(sums: Buffer, n: Dim, block: Dim, width: int) -> None:
            for tile in b.each(ceil_div(count, rows)):
                pixels = [tile * rows + row for row in range(rows)]
                for pixel, value in zip(pixels, sum_pixels(pixels, block, width)):
                    at = pixel * sums.shape[self.channel] + n * self.block + b.lane(width)
                    store(b, sums.storage, at, value)

        def sum_blocks(sums: Buffer, blocks: Span) -> None:
            half, whole = self.block // 2, self.filters // self.block
            ends_in_half = half >= self.lanes and surely(
                within(self.filters % self.block - 1, half)
            )
            for n in b.each(blocks.size):
                b.branch(
                    not ends_in_half or blocks.start + n < whole,
                    partial(sum_block, sums, n, blocks.start + n, self.block),
                    partial(sum_block, sums, n, blocks.start + n, half),
                )

        return sum_blocks

    def _finish(self, sums: Buffer, box: Box, begin: Dim, end: Dim) -> None:
        wanted, box = self.wanted[self.channel], list(box)
        if wanted.size != self.after[self.channel]:
            begin, end = maximum(begin, wanted.start), minimum(end, wanted.last + 1)
        box[self.channel] = Span(begin, maximum(end - begin, 0), sums.shape[self.channel])
        self.s.finish(box, lambda index: [sums.load(self.b, index)], registers=2)
