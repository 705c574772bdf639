"""The direct schedule for a convolution: a few pixels times one block of filters, in registers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from torchloom.dialects import plans
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.formulas import round_up
from torchloom.dialects.loom import ConvolutionOp
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.convolution import ConvolutionSchedule, packed_shape
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.large_pairs import split_large_pairs
from torchloom.lowering.loops.memory import Buffer, Layout, allocate, allocate_dense
from torchloom.lowering.loops.pixels import pixel_table
from torchloom.lowering.loops.products import Panel, Rows, StoredSums, Sums, multiply
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import (
    Box,
    Span,
    Tiling,
)
from torchloom.lowering.loops.transpose import transpose
from torchloom.shape_lib.indices import Shape, replaced, strides_of
from torchloom.shape_lib.symbolic import (
    Dim,
    ceil_div,
    constant,
    equal,
    maximum,
    minimum,
    product,
    total,
)

D = TypeVar("D", bound=plans.Direct)
Summing = Callable[[Buffer, Span], None]
"""Fills a buffer with a tile's sums for some blocks of filters."""

_MOST_PREFETCHES = 8


def may_transpose_results(kernel: Kernel) -> bool:
    assert kernel.anchor is not None
    return [dtype_of(x.type) for x in kernel.results] == [dtype_of(kernel.anchor.results[0].type)]


def may_finish_in_registers(kernel: Kernel, op: ConvolutionOp, lanes: int) -> bool:
    """Whether the rest of the kernel reads each lane of each vector of sums, and no other."""
    weights, split = packed_shape(kernel, op), op.channel_dim
    channels, vector = (
        kernel.indexing.shape(op.output)[split],
        math.gcd(constant(weights[-1]), lanes),
    )
    is_whole = kernel.anchor_box[split].size == channels
    return is_whole and isinstance(channels, int) and channels // weights[split] % vector == 0


def may_split_pairs(kernel: Kernel, op: ConvolutionOp) -> bool:
    runs = packed_shape(kernel, op)[-2]
    return op.depth == 4 and bool(op.unsigned) and isinstance(runs, int) and runs > 0


class DirectSchedule(ConvolutionSchedule[D]):
    def __init__(self, kernel: Kernel, plan: D) -> None:
        super().__init__(kernel, plan)
        self.require(plan.blocks > 0, "blocks to be above 0")
        for dim in range(self.channel):
            if self.weights[dim] != 1:
                self.require_single(dim, "along which the weights change")
        self.require_among("prefetches", plan.prefetches, range(_MOST_PREFETCHES + 1))
        self.require(
            plan.transposes != "results" or may_transpose_results(kernel),
            "one result, of the type of the sums, to transpose results",
        )
        self.require(
            plan.stores_sums
            or (not plan.channels and may_finish_in_registers(kernel, self.op, plan.lanes)),
            "stores_sums, unless all channels are one slice and all filters fill whole vectors",
        )
        self.require(
            not plan.splits_pairs or may_split_pairs(kernel, self.op),
            "unsigned bytes in a static number of runs of 4, to split pairs",
        )
        self.block = constant(self.weights[-1])
        self.vector = math.gcd(self.block, self.lanes)  # of filters
        self.filters = self.after[self.channel] // self.weights[self.channel]  # of a group

    def emit(self, body: KernelBody) -> None:
        groups = Tiling.exact(Span.of(self.weights[self.channel]), 1)
        for *box, (group, *_) in self.tiles(body.b, (len(self.tilings), *self.order), groups):
            self._emit_tile(body, box, group)

    def require_part(self, results: Box) -> None:
        """Checks that `emit_part` can take parts as large as `results`."""
        limits = (span.limit for span in self._pixels_of(results))
        is_single = all(1 in pair for pair in zip(self.weights[: self.channel], limits))
        self.require(is_single, "a tile size of 1 wherever a chain's last weights change")

    def emit_part(self, body: KernelBody, results: Box) -> None:
        """Computes a box of `results`, which has all filters, on this thread."""
        split, filters = self.channel, self.tilings[self.channel]
        for group in body.b.each(self.weights[split]):
            for n in body.b.each(filters.count):
                box = replaced(self._pixels_of(results), split, filters.tile(n))
                self._emit_tile(body, box, group)

    def _pixels_of(self, results: Box) -> Box:
        spans = (
            Span.of(1) if cut.follower is None else results[cut.follower]
            for cut in self.kernel.crop
        )
        return [x._replace(start=x.start + cut.start) for x, cut in zip(spans, self.kernel.crop)]

    def _channels_of(self, group: Dim) -> Span:
        channels = self.weights[-2] * self.op.depth
        return Span.of(channels, group * channels)

    def _emit_tile(self, body: KernelBody, box: Box, group: Dim) -> None:
        b, split, computed = body.b, self.channel, self.computed(box)
        x = self.packed_input(body, computed, self._channels_of(group))
        if not self.plan.stores_sums:
            return self._finish_in_registers(body, x, box, group)
        sum_blocks = self.summing(body, x, computed, group)
        at_once = minimum(self.plan.blocks, box[split].limit)
        for n in b.each(ceil_div(box[split].size, at_once)):
            first = box[split].start + n * at_once
            count = minimum(at_once, box[split].last + 1 - first)
            begin = group * self.filters + first * self.block
            sums = self._scratch_for_sums(b, computed, at_once * self.block, begin)
            sum_blocks(replace(sums, offset=sums.offset + begin), Span(first, count, at_once))
            # The last block may be filled up with filters that do not exist.
            end = group * self.filters + minimum((first + count) * self.block, self.filters)
            self._finish_each_width(body, sums, box, begin, end)

    def _pixel_count(self, box: Box) -> tuple[Dim, Dim]:
        """How many pixels this tile has, and how many a scratch buffer for any tile must hold."""
        spans = [box[dim] for dim in self.order[:-1]]
        capacity = round_up(product(span.limit for span in spans), self.plan.pixels)
        if self.plan.transposes != "nothing":
            capacity = round_up(capacity, self.vector)
        return product(span.size for span in spans), capacity

    def _scratch_for_sums(self, b: Builder, box: Box, width: Dim, first: Dim) -> Buffer:
        sizes = replaced([span.size for span in box], self.channel, width)
        strides = strides_of(sizes, self.order)
        offset = -first - total(box[dim].start * strides[dim] for dim in self.order[:-1])
        storage = allocate(b, [self._pixel_count(box)[1] * width], self.dtype)
        return Buffer(sizes, strides, self.order, offset, storage)

    def with_width(self, b: Builder, block: Dim, emit: Callable[[int], None]) -> None:
        """Emits code for the filters of `block`. Vectors with none but padding are left out."""
        rest = round_up(self.filters % self.block, self.vector)
        if not isinstance(rest, int) or rest in (0, self.block):
            return emit(self.block)
        b.branch(block < self.filters // self.block, lambda: emit(self.block), lambda: emit(rest))

    def summing(self, body: KernelBody, x: Buffer, box: Box, group: Dim) -> Summing:
        b, multiply_block = body.b, self._multiplying(body, x, box, group)

        def sum_blocks(sums: Buffer, blocks: Span) -> None:
            for n in b.each(blocks.size):
                width, start = sums.shape[self.channel], n * self.block
                stored = StoredSums(b, sums.storage, lambda pixel: pixel * width + start)
                multiply_block(blocks.start + n, stored)

        return sum_blocks

    def _multiplying(
        self, body: KernelBody, x: Buffer, box: Box, group: Dim
    ) -> Callable[[Dim, Sums], None]:
        """A function that multiplies the tile's pixels with one block of filters."""
        b, split, windows, excess = body.b, self.channel, self.op.windows, None
        if self.plan.splits_pairs:
            inputs = self.input_box(box, self._channels_of(group))
            x, excess = split_large_pairs(b, x, inputs, self.order, 4 * self.lanes)
        batch = [0 if size == 1 else span.start for span, size in zip(box, self.weights[:split])]

        def window_start(index: Shape) -> Shape:
            index = replaced(index, split, self._channels_of(group).start)
            return (x.address(self.source_index(index, (0,) * len(windows))),)

        starts = pixel_table(b, box, self.order[:-1], self.plan.pixels, window_start)

        def multiply_block(block: Dim, sums: Sums) -> None:
            rows = Rows(
                *self._pixel_count(box),
                self.plan.pixels,
                x.storage,
                lambda pixel: starts(pixel)[0],
                sums,
                tuple(axis.dilation * x.strides[axis.dim] for axis in windows),
                excess,
            )
            following = (*batch, group, (block + 1) % self.weights[split + 1])
            panel = Panel(self.op.weights, (*batch, group, block), following)
            self.with_width(b, block, partial(multiply, body, self.plan, rows, panel))

        return multiply_block

    def _finish_in_registers(self, body: KernelBody, x: Buffer, box: Box, group: Dim) -> None:
        split, multiply_block = self.channel, self._multiplying(body, x, box, group)
        indices = pixel_table(body.b, box, self.order[:-1], self.plan.pixels, lambda index: index)
        for n in body.b.each(box[split].size):
            block = box[split].start + n

            def finish(pixel: Dim, column: Dim, sums: Value) -> None:
                filter_ = group * self.filters + block * self.block + column
                body.write_from(lambda _: [sums], replaced(indices(pixel), split, filter_))

            multiply_block(block, finish)

    def _widths(self) -> list[int]:
        """How many filters the rest of the kernel may be given at a time, if sizes are static."""
        filters, share = self.filters, self.tilings[self.channel].size
        if not isinstance(filters, int) or not isinstance(share, int):
            return []
        step, length = self.plan.blocks * self.block, share * self.block
        lengths = {min(length, filters), filters % length}
        return sorted({n for size in lengths for n in (min(step, size), size % step)} - {0})

    def _finish_each_width(
        self, body: KernelBody, sums: Buffer, box: Box, begin: Dim, end: Dim
    ) -> None:
        """Code for each of a few known widths is shorter than code for any width."""

        def choose(width: int, *others: int) -> None:
            finish = partial(self._finish, body, sums, box, begin, begin + width)
            body.b.branch(not others or equal(end - begin, width), finish, lambda: choose(*others))

        is_whole = self.kernel.anchor_box[self.channel].size == self.after[self.channel]
        if is_whole and (widths := self._widths()):
            return choose(*widths)
        self._finish(body, sums, box, begin, end)

    def _finish(self, body: KernelBody, sums: Buffer, box: Box, begin: Dim, end: Dim) -> None:
        """Runs the rest of the kernel on the filters from `begin` to `end`, where it reads them."""
        wanted, box = self.kernel.anchor_box[self.channel], list(box)
        first, computed = begin, self.computed(box)
        if wanted.size != self.after[self.channel]:
            begin, end = maximum(begin, wanted.start), minimum(end, wanted.last + 1)
        box[self.channel] = Span(begin, maximum(end - begin, 0), sums.shape[self.channel])
        b, plan, kernel = body.b, self.plan, self.kernel
        if plan.transposes != "results":
            source = (
                self._transposed(b, sums, computed, first) if plan.transposes == "sums" else sums
            )
            return body.finish(box, lambda index: [source.load(b, index)], plan)
        results = self._scratch_for_sums(b, computed, sums.shape[self.channel], first)
        elements = replace(body.elements, anchor=lambda index: [sums.load(b, index)])

        def compute(index: Shape) -> None:
            results.store(b, index, elements.at(kernel.results[0], kernel.result_index(index)))

        def write(index: Shape) -> None:
            body.destinations[0].store(b, kernel.result_index(index), planar.load(b, index))

        sweep(b, box, self.order, compute, self.lanes, plan.registers, self.order[:-1])
        planar = self._transposed(b, results, computed, first)
        sweep(b, box, kernel.anchor_order, write, self.lanes, excluded=[self.channel])

    def _transposed(self, b: Builder, x: Buffer, box: Box, first: Dim) -> Buffer:
        """A scratch buffer that starts at the filter `first`, with its pixels innermost."""
        (count, capacity), width = self._pixel_count(box), x.shape[self.channel]
        rows = Buffer.within(x.storage, Layout.dense((capacity, width), (0, 1)))
        columns = allocate_dense(b, (width, capacity), (0, 1), self.dtype)
        transpose(b, rows, columns, count, width, self.vector)
        strides = replaced(
            strides_of(replaced(x.shape, self.channel, 1), self.order), self.channel, capacity
        )
        corner = replaced([span.start for span in box], self.channel, first)
        offset = -total(at * stride for at, stride in zip(corner, strides))
        return Buffer(x.shape, strides, (self.channel, *self.order[:-1]), offset, columns.storage)
