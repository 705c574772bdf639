"""The schedule for `loom.convolution`: a tile of pixels at a time, with filters in the lanes.

A tile's input is first copied into the cache, channels innermost and padding included. That one
copy absorbs every layout, cast and fused op, so the inner loop is always the same: a few pixels
times one block of filters, with all sums in registers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import Axis, ConvolutionOp
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Kernel, Scheduling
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

Step = Callable[[Shape, Sequence[Value]], list[Value]]

_INPUT_ELEMENTS = 1 << 15  # of a tile, which stays in the second-level cache beside the weights
_FEWEST_PIXELS, _MOST_PIXELS = 96, 512  # of a tile: enough to pay for fetching the weights
_FILTERS_AT_ONCE = 64  # whose sums are kept until the rest of the kernel takes them
_MOST_ROWS = 12  # pixels in registers
_ITEM_WORK = 1 << 22  # multiply-adds beyond which a tile's filters are shared among threads
_FEW_TILES = 16
_DEPTHWISE_CHANNELS = 64


def _channels_last(op: ConvolutionOp) -> Order:
    split = op.channel_dim
    return (*range(split), *(axis.dim for axis in op.windows), split)


def natural_order(kernel: Kernel, buffers: Mapping[SSAValue, Buffer]) -> Order:
    assert isinstance(kernel.anchor, ConvolutionOp)
    return kernel.result_order(_channels_last(kernel.anchor))


def schedule(s: Scheduling) -> None:
    op = s.kernel.anchor
    assert isinstance(op, ConvolutionOp)
    (_Depthwise if op.depthwise else _Dense)(s, op).run()


class _Convolution:
    def __init__(self, s: Scheduling, op: ConvolutionOp) -> None:
        self.s, self.b, self.op = s, s.b, op
        self.dtype, self.lanes = dtype_of(op.input.type), s.target.lanes(4)
        self.before, self.weights, self.after = map(s.kernel.indexing.shape, op.operands)
        self.channel, self.order, self.wanted = op.channel_dim, _channels_last(op), s.anchor_box()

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
            last = _position(axis, self.after[axis.dim] - 1, axis.taps - 1)
            if axis.padding or not surely(last < self.before[axis.dim]):
                first, end = maximum(span.start, 0), minimum(span.last + 1, self.before[axis.dim])
                inside[axis.dim] = Span(first, maximum(end - first, 0), span.limit)
        buffer = scratch(self.b, window, self.order, self.dtype, self.lanes)
        if inside != window:
            clear(self.b, buffer, self.b.constant(0, self.dtype), self.lanes)

        def copy(index: Shape) -> None:
            store(
                self.b,
                buffer.storage,
                buffer.address(index),
                self.s.elements.at(self.op.input, index),
            )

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


class _Depthwise(_Convolution):
    def run(self) -> None:
        b, s = self.b, self.s
        channels = Tiling.of(
            self.wanted[self.channel], _DEPTHWISE_CHANNELS, self.lanes, overlap=True
        )
        tilings = self.pixel_tilings(channels.size)
        tilings[self.channel] = channels
        for box in tiles(b, tilings, self.order):
            x = self.packed(box, box[self.channel])

            def write(index: Shape) -> None:
                def step(taps: Shape, sums: Sequence[Value]) -> list[Value]:
                    pixel = load(b, x.storage, x.address(self.source_index(index, taps)))
                    weight = s.elements.at(self.op.weights, (*taps, index[self.channel]))
                    return [b.multiply_add(pixel, weight, sums[0])]

                s.finish(index, self.over_taps([self.zeros(b.lanes_in(*index))], step))

            sweep(b, box, self.order, write, self.lanes, registers=4)


class _Dense(_Convolution):
    def run(self) -> None:
        b, split = self.b, self.channel
        groups, blocks, channels = self.weights[split], self.weights[split + 1], self.weights[-2]
        self.block, filters = constant(self.weights[-1]), self.after[split] // groups
        tilings = self.pixel_tilings(
            channels, [dim for dim in range(split) if self.weights[dim] != 1]
        )
        pixel_tiles = [tilings[dim] for dim in self.order[:-1]]
        pixels = product(tiling.size for tiling in pixel_tiles)
        registers = -(-self.block * self.dtype.size // self.s.target.vector_bytes)
        self.rows = min((self.s.target.registers - 2) // registers - 1, _MOST_ROWS)
        self.rows = max(min(self.rows, pixels) if isinstance(pixels, int) else self.rows, 1)
        shares = minimum(
            ceil_div(_FEW_TILES, groups * product(tiling.count for tiling in pixel_tiles)),
            ceil_div(maximum(pixels, 32) * product(self.weights[split + 1 :]), _ITEM_WORK),
        )
        tilings[split] = Tiling.of(Span.of(blocks), ceil_div(blocks, shares))
        order = (len(tilings), *self.order)
        for *box, (group, *_) in tiles(b, [*tilings, Tiling.of(Span.of(groups), 1)], order):
            x = self.packed(box, Span.of(channels, group * channels))
            starts = self._pixel_addresses(x, box, group * channels)
            at_once = minimum(_FILTERS_AT_ONCE // self.block, box[split].limit)
            for n in b.each(ceil_div(box[split].size, at_once)):
                first = box[split].start + n * at_once
                count = minimum(at_once, box[split].last + 1 - first)
                sums = self._sums(x, starts, box, group, Span(first, count, at_once))
                # Only the filters that exist, and that the rest of the kernel wants.
                begin = group * filters + first * self.block
                end = group * filters + minimum((first + count) * self.block, filters)
                self._finish(replace(sums, offset=sums.offset - begin), box, begin, end)

    def _pixel_count(self, box: Box) -> tuple[Dim, Dim]:
        """How many pixels the tile has, and how many there must be room for."""
        spans = [box[dim] for dim in self.order[:-1]]
        return product(s.size for s in spans), round_up(product(s.limit for s in spans), self.rows)

    def _pixel_addresses(self, x: Buffer, box: Box, channel: Dim) -> Value:
        """Where in `x` each pixel's window starts. The last pixel fills up the last registers."""
        b, (count, room) = self.b, self._pixel_count(box)
        table, dims = allocate(b, [room], INT64), self.order[:-1]
        for pixel in b.each(round_up(count, self.rows)):
            offsets = dict(
                zip(dims, unravel(minimum(pixel, count - 1), [box[dim].size for dim in dims]))
            )
            index = tuple(
                box[d].start + offsets[d] if d in offsets else channel for d in range(len(box))
            )
            address = x.address(self.source_index(index, (0,) * len(self.op.windows)))
            store(b, table, pixel, b.value(address, INT64))
        return table

    def _sums(self, x: Buffer, starts: Value, box: Box, group: Dim, blocks: Span) -> Buffer:
        b, block, (count, room) = self.b, self.block, self._pixel_count(box)
        width, lane = blocks.limit * block, b.lane(block)
        sums = allocate(b, [room * width], self.dtype)
        batch = [
            0 if size == 1 else span.start for span, size in zip(box, self.weights[: self.channel])
        ]
        for n in b.each(blocks.size):
            for tile in b.each(ceil_div(count, self.rows)):
                pixels = [tile * self.rows + row for row in range(self.rows)]
                origins = [b.index(load(b, starts, pixel)) for pixel in pixels]

                def step(taps: Shape, initial: Sequence[Value]) -> list[Value]:
                    shift = total(
                        k * a.dilation * x.strides[a.dim] for a, k in zip(self.op.windows, taps)
                    )

                    def multiply_add(channel: Dim, *partial: Value) -> list[Value]:
                        at = (*batch, group, blocks.start + n, *taps, channel, lane)
                        weights = self.s.elements.at(self.op.weights, at)
                        inputs = (
                            load(b, x.storage, origin + shift + channel) for origin in origins
                        )
                        return [b.multiply_add(weights, *pair) for pair in zip(inputs, partial)]

                    return b.fold(self.weights[-2], initial, multiply_add)

                for pixel, value in zip(
                    pixels, self.over_taps([self.zeros(block)] * self.rows, step)
                ):
                    store(b, sums, pixel * width + n * block + lane, value)
        sizes = replaced([span.size for span in box], self.channel, width)
        strides = strides_of(sizes, self.order)
        offset = -total(box[dim].start * strides[dim] for dim in self.order[:-1])
        return Buffer(sums, sizes, strides, self.order, offset)

    def _finish(self, sums: Buffer, box: Box, begin: Dim, end: Dim) -> None:
        wanted, box = self.wanted[self.channel], list(box)
        if wanted.size != self.after[self.channel]:
            begin, end = maximum(begin, wanted.start), minimum(end, wanted.last + 1)
        box[self.channel] = Span(begin, maximum(end - begin, 0), sums.shape[self.channel])

        def write(index: Shape) -> None:
            self.s.finish(index, [load(self.b, sums.storage, sums.address(index))])

        sweep(self.b, box, self.s.anchor_order(), write, self.lanes)
