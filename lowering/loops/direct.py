"""The direct schedule for a convolution: a few pixels times one block of filters, in registers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from torchloom.dialects import plans
from torchloom.dialects.formulas import round_up
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.convolution import ConvolutionSchedule
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer, allocate, load, store
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.lowering.loops.tiling import (
    Box,
    Span,
    Tiling,
)
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Shape, replaced, strides_of, unravel
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    constant,
    maximum,
    minimum,
    product,
    surely,
    total,
    within,
)

D = TypeVar("D", bound=plans.Direct)
Summing = Callable[[Buffer, Span], None]
"""Fills a buffer with a tile's sums for some blocks of filters."""


class DirectSchedule(ConvolutionSchedule[D]):
    def __init__(self, kernel: Kernel, plan: D) -> None:
        super().__init__(kernel, plan)
        self.require(plan.blocks > 0, "blocks to be above 0")
        for dim in range(self.channel):
            if self.weights[dim] != 1:
                self.require_single(dim, "along which the weights change")
        self.block = constant(self.weights[-1])
        self.filters = self.after[self.channel] // self.weights[self.channel]  # of a group

    def emit(self, body: KernelBody) -> None:
        b, split, channels = body.b, self.channel, self.weights[-2]
        groups = Tiling.exact(Span.of(self.weights[split]), 1)
        for *box, (group, *_) in self.tiles(b, (len(self.tilings), *self.order), groups):
            computed = [
                *box[: split + 1],
                *(span.rounded_up(self.unit) for span in box[split + 1 :]),
            ]
            x = self.packed_input(body, computed, Span.of(channels, group * channels))
            sum_blocks = self.summing(body, x, computed, group)
            at_once = minimum(self.plan.blocks, box[split].limit)
            for n in b.each(ceil_div(box[split].size, at_once)):
                first = box[split].start + n * at_once
                count = minimum(at_once, box[split].last + 1 - first)
                sums = self._scratch_for_sums(b, computed, at_once * self.block)
                sum_blocks(sums, Span(first, count, at_once))
                # The last block may be filled up with filters that do not exist.
                begin = group * self.filters + first * self.block
                end = group * self.filters + minimum((first + count) * self.block, self.filters)
                self._finish(body, replace(sums, offset=sums.offset - begin), box, begin, end)

    def _pixel_count(self, box: Box) -> tuple[Dim, Dim]:
        """How many pixels this tile has, and how many a scratch buffer for any tile must hold."""
        spans = [box[dim] for dim in self.order[:-1]]
        capacity = round_up(product(span.limit for span in spans), self.plan.pixels)
        return product(span.size for span in spans), capacity

    def _scratch_for_sums(self, b: Builder, box: Box, width: Dim) -> Buffer:
        sizes = replaced([span.size for span in box], self.channel, width)
        strides = strides_of(sizes, self.order)
        offset = -total(box[dim].start * strides[dim] for dim in self.order[:-1])
        storage = allocate(b, [self._pixel_count(box)[1] * width], self.dtype)
        return Buffer(sizes, strides, self.order, offset, storage)

    def _pixel_addresses(self, b: Builder, x: Buffer, box: Box, channel: Dim) -> Value:
        """Where in `x` each pixel's window starts. Spare entries repeat the last pixel's."""
        count, capacity = self._pixel_count(box)
        table, dims = allocate(b, [capacity], INT64), self.order[:-1]
        for pixel in b.each(round_up(count, self.plan.pixels)):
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
        b: Builder,
        weights: Callable[[Dim], Value],
        inputs: Callable[[Dim], list[Value]],
        initial: Sequence[Value],
    ) -> list[Value]:
        """The inner loop: over the channels, each pixel's input times a block of weights."""

        def step(channel: Dim, *sums: Value) -> list[Value]:
            block = weights(channel)
            return [b.multiply_add(block, *pair) for pair in zip(inputs(channel), sums)]

        return b.fold(self.weights[-2], initial, step)

    def summing(self, body: KernelBody, x: Buffer, box: Box, group: Dim) -> Summing:
        b, (count, _), at_once = body.b, self._pixel_count(box), self.plan.pixels
        starts = self._pixel_addresses(b, x, box, group * self.weights[-2])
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
                    b,
                    lambda c: self.weight(body, (*batch, group, block, *taps, c, b.lane(width))),
                    lambda c: [load(b, x.storage, origin + shift + c) for origin in origins],
                    initial,
                )

            return self.over_taps(b, self.op.windows, [self.zeros(b, width)] * at_once, step)

        def sum_block(sums: Buffer, n: Dim, block: Dim, width: int) -> None:
            for step in b.each(ceil_div(count, at_once)):
                pixels = [step * at_once + k for k in range(at_once)]
                for pixel, value in zip(pixels, sum_pixels(pixels, block, width)):
                    at = pixel * sums.shape[self.channel] + n * self.block + b.lane(width)
                    store(b, sums.storage, at, value)

        def sum_blocks(sums: Buffer, blocks: Span) -> None:
            # If at most half of the last block is real filters, only that half is computed.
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

    def _finish(self, body: KernelBody, sums: Buffer, box: Box, begin: Dim, end: Dim) -> None:
        """Runs the rest of the kernel on the filters from `begin` to `end`, where it reads them."""
        wanted, box = self.kernel.anchor_box[self.channel], list(box)
        if wanted.size != self.after[self.channel]:
            begin, end = maximum(begin, wanted.start), minimum(end, wanted.last + 1)
        box[self.channel] = Span(begin, maximum(end - begin, 0), sums.shape[self.channel])
        body.finish(box, lambda index: [sums.load(body.b, index)], self.plan)
