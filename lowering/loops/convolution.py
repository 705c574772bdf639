"""The schedule for `loom.convolution`: a tile of pixels at a time, with filters in the lanes.

A tile's input is first copied into the cache, channels innermost and padding included. That one
copy absorbs every layout, cast and fused op, so the inner loop is always the same: a few pixels
times one block of filters, with all sums in registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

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
    ceil_div,
    clamp,
    constant,
    maximum,
    minimum,
    product,
    surely,
    total,
)

Summing = Callable[[Buffer, Span], None]
"""Fills a buffer with a tile's sums for some blocks of filters."""
Step = Callable[[Shape, Sequence[Value]], list[Value]]

_INPUT_ELEMENTS = 1 << 15  # of a tile, which stays in the second-level cache beside the weights
_FEWEST_PIXELS, _MOST_PIXELS = 96, 512  # of a tile: enough to pay for fetching the weights
_FILTERS_AT_ONCE = 64  # whose sums are kept until the rest of the kernel takes them
_MOST_ROWS = 12  # pixels in registers
_ITEM_WORK = 1 << 22  # multiply-adds beyond which a tile's filters are shared among threads
_FEW_TILES = 16
_DEPTHWISE_CHANNELS = 64


def channels_last(op: ConvolutionOp) -> Order:
    split = op.channel_dim
    return (*range(split), *(axis.dim for axis in op.windows), split)


class _Convolution:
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
        window, inside = list(outputs), list(outputs)
        window[self.channel] = inside[self.channel] = channels
        for axis in self.op.windows:
            start, size, limit = outputs[axis.dim]
            reach = [
                (n - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1 for n in (size, limit)
            ]
            window[axis.dim] = inside[axis.dim] = span = Span(_position(axis, start, 0), *reach)
            last = _position(axis, self.after[axis.dim] + self.unit - 2, axis.taps - 1)
            if axis.padding or not surely(last < self.before[axis.dim]):
                first, end = maximum(span.start, 0), minimum(span.last + 1, self.before[axis.dim])
                inside[axis.dim] = Span(first, maximum(end - first, 0), span.limit)
        buffer = scratch(self.b, window, self.order, self.dtype, self.lanes)
        if inside != window:
            clear(self.b, buffer, self.b.constant(0, self.dtype), self.lanes)

        def copy(index: Shape) -> None:
            buffer.store(self.b, index, self.s.elements.at(self.op.input, index))

        sweep(self.b, inside, self.order, copy, self.lanes)
        return buffer

    def over_taps(self, initial: Sequence[Value], step: Step, taps: Shape = ()) -> list[Value]:
        if len(taps) == len(self.op.windows):
            return step(taps, initial)
        count = self.op.windows[len(taps)].taps
        return self.b.fold(count, initial, lambda k, *sums: self.over_taps(sums, step, (*taps, k)))

    def zeros(self, lanes: int) -> Value:
        return self.b.broadcast(self.b.constant(0, self.dtype), lanes)

    def source_index(self, index: Shape, taps: Shape) -> Shape:
        positions = (_position(axis, index[axis.dim], k) for axis, k in zip(self.op.windows, taps))
        return (*index[: self.channel + 1], *positions)


def _position(axis: Axis, output: Dim, tap: Dim) -> Dim:
    return output * axis.stride - axis.padding + tap * axis.dilation


class DepthwiseConvolution(_Convolution):
    def run(self) -> None:
        b, s = self.b, self.s
        channels = Tiling.of(
            self.wanted[self.channel], _DEPTHWISE_CHANNELS, self.lanes, overlap=True
        )
        tilings = self.pixel_tilings(channels.size)
        tilings[self.channel] = channels
        for box in tiles(b, tilings, self.order):
            x = self.packed(box, box[self.channel])

            def sum_taps(index: Shape) -> list[Value]:
                def step(taps: Shape, sums: Sequence[Value]) -> list[Value]:
                    pixel = x.load(b, self.source_index(index, taps))
                    weight = s.elements.at(self.op.weights, (*taps, index[self.channel]))
                    return [b.multiply_add(pixel, weight, sums[0])]

                return self.over_taps([self.zeros(b.lanes_in(*index))], step)

            s.finish(box, sum_taps, registers=4)


class DenseConvolution(_Convolution):
    def __init__(self, s: Scheduling, op: ConvolutionOp) -> None:
        super().__init__(s, op)
        self.block = constant(self.weights[-1])
        registers = -(-self.block * self.dtype.size // s.target.vector_bytes)
        self.most_rows = max(min((s.target.registers - 2) // registers - 1, _MOST_ROWS), 1)

    def rows_for(self, pixels: Dim) -> int:
        """How many pixels to keep in registers: nearly all that fit, with the fewest left idle."""
        most = self.most_rows
        if not isinstance(pixels, int) or pixels <= most:
            return pixels if isinstance(pixels, int) else most
        return min(range(most, most * 2 // 3, -1), key=lambda n: -(-pixels // n) * (n + 0.3))

    def run(self) -> None:
        b, split = self.b, self.channel
        groups, blocks, channels = self.weights[split], self.weights[split + 1], self.weights[-2]
        filters = self.after[split] // groups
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
                begin = group * filters + first * self.block
                end = group * filters + minimum((first + count) * self.block, filters)
                self._finish(replace(sums, offset=sums.offset - begin), box, begin, end)

    def _pixel_count(self, box: Box) -> tuple[Dim, int, Dim]:
        """How many pixels the tile has, how many go at once, and how many need room."""
        spans = [box[dim] for dim in self.order[:-1]]
        rows = self.rows_for(most := product(span.limit for span in spans))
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
        b, lane, (count, rows, _) = self.b, self.b.lane(self.block), self._pixel_count(box)
        starts = self._pixel_addresses(x, box, group * self.weights[-2])
        batch = [
            0 if size == 1 else span.start for span, size in zip(box, self.weights[: self.channel])
        ]

        def sum_pixels(pixels: Sequence[Dim], block: Dim) -> list[Value]:
            origins = [b.index(load(b, starts, pixel)) for pixel in pixels]

            def step(taps: Shape, initial: Sequence[Value]) -> list[Value]:
                shift = total(
                    k * a.dilation * x.strides[a.dim] for a, k in zip(self.op.windows, taps)
                )
                return self.multiplied(
                    lambda c: self.s.elements.at(
                        self.op.weights, (*batch, group, block, *taps, c, lane)
                    ),
                    lambda c: [load(b, x.storage, origin + shift + c) for origin in origins],
                    initial,
                )

            return self.over_taps([self.zeros(self.block)] * rows, step)

        def sum_blocks(sums: Buffer, blocks: Span) -> None:
            for n in b.each(blocks.size):
                for tile in b.each(ceil_div(count, rows)):
                    pixels = [tile * rows + row for row in range(rows)]
                    for pixel, value in zip(pixels, sum_pixels(pixels, blocks.start + n)):
                        store(
                            b,
                            sums.storage,
                            pixel * sums.shape[self.channel] + n * self.block + lane,
                            value,
                        )

        return sum_blocks

    def _finish(self, sums: Buffer, box: Box, begin: Dim, end: Dim) -> None:
        wanted, box = self.wanted[self.channel], list(box)
        if wanted.size != self.after[self.channel]:
            begin, end = maximum(begin, wanted.start), minimum(end, wanted.last + 1)
        box[self.channel] = Span(begin, maximum(end - begin, 0), sums.shape[self.channel])
        self.s.finish(box, lambda index: [sums.load(self.b, index)])
