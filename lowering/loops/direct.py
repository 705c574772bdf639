"""The direct schedule for a convolution: a few pixels times one block of filters, in registers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from torchloom.dialects import plans
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.formulas import round_up
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.convolution import ConvolutionSchedule
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer, Layout, allocate, allocate_dense, load, store
from torchloom.lowering.loops.products import Panel, Rows, multiply
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import (
    Box,
    Span,
    Tiling,
)
from torchloom.lowering.loops.transpose import transpose
from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.indices import Shape, replaced, strides_of, unravel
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
        self.block = constant(self.weights[-1])
        self.vector = math.gcd(self.block, self.lanes)  # of filters
        self.filters = self.after[self.channel] // self.weights[self.channel]  # of a group

    def emit(self, body: KernelBody) -> None:
        b, split, channels = body.b, self.channel, self.weights[-2]
        groups = Tiling.exact(Span.of(self.weights[split]), 1)
        for *box, (group, *_) in self.tiles(b, (len(self.tilings), *self.order), groups):
            computed = self.computed(box)
            x = self.packed_input(body, computed, Span.of(channels, group * channels))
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

    def with_width(self, b: Builder, block: Dim, emit: Callable[[int], None]) -> None:
        """Emits code for the filters of `block`. Vectors with none but padding are left out."""
        rest = round_up(self.filters % self.block, self.vector)
        if not isinstance(rest, int) or rest in (0, self.block):
            return emit(self.block)
        b.branch(block < self.filters // self.block, lambda: emit(self.block), lambda: emit(rest))

    def summing(self, body: KernelBody, x: Buffer, box: Box, group: Dim) -> Summing:
        b, split = body.b, self.channel
        starts = self._pixel_addresses(b, x, box, group * self.weights[-2])
        batch = [0 if size == 1 else span.start for span, size in zip(box, self.weights[:split])]

        def sum_blocks(sums: Buffer, blocks: Span) -> None:
            for n in b.each(blocks.size):
                rows = Rows(
                    *self._pixel_count(box),
                    self.plan.pixels,
                    x.storage,
                    lambda pixel: b.index(load(b, starts, pixel)),
                    sums.storage,
                    lambda pixel: pixel * sums.shape[split] + n * self.block,
                    tuple(axis.dilation * x.strides[axis.dim] for axis in self.op.windows),
                )
                block = blocks.start + n
                following = (*batch, group, (block + 1) % self.weights[split + 1])
                panel = Panel(self.op.weights, (*batch, group, block), following)
                self.with_width(b, block, partial(multiply, body, self.plan, rows, panel))

        return sum_blocks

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
