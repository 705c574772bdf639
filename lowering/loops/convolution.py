"""What the schedules for `loom.convolution` share: a tile's input, with channels innermost.

That input is copied into the cache with its padding, unless it is stored so already. The one copy
absorbs every layout, cast and fused op, so the inner loops are always the same.
"""

from dataclasses import replace
from functools import partial
from typing import TypeVar

from torchloom.base.errors import CompileError
from torchloom.dialects import plans
from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import ConvolutionOp
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.taps import read_inputs
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.schedule import KernelBody, TiledSchedule, anchor_of
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import (
    Box,
    Span,
    Tiler,
    clear,
    scratch,
)
from torchloom.shape_lib.dtypes import INT8, INT16, DType
from torchloom.shape_lib.indices import Order, Shape, replaced
from torchloom.shape_lib.symbolic import (
    all_of,
    maximum,
    minimum,
    surely,
    within,
)

C = TypeVar("C", bound=plans.ConvolutionPlan)

MOST_PIXELS = 64  # in registers; each is written out in the code


def channels_last(op: ConvolutionOp) -> Order:
    split = op.channel_dim
    return (*range(split), *(axis.dim for axis in op.windows), split)


def packed_shape(kernel: Kernel, op: ConvolutionOp) -> Shape:
    """That of the weights, if a run of channels for `loom.dot` is taken as one channel."""
    return kernel.indexing.shape(op.weights)[: -1 if op.depth > 1 else None]


def staged_dtype(op: ConvolutionOp) -> DType:
    """That of the input as the inner loops read it."""
    if op.depth == 2:
        return INT16
    keeps_bytes = op.depth == 4 or (op.depthwise and op.multiplies_bytes)
    return INT8 if keeps_bytes else dtype_of(op.result.type)


def convolution_tiler(kernel: Kernel, op: ConvolutionOp) -> Tiler:
    """Unless `op` is depthwise, a tile's size along the channels counts blocks of filters."""
    split, weights = op.channel_dim, packed_shape(kernel, op)
    if op.depthwise:
        return Tiler(kernel.anchor_box, [split])
    box = replaced(kernel.anchor_box, split, Span.of(weights[split + 1]))
    return Tiler(box, groups=weights[split], channels=weights[-2])


class ConvolutionSchedule(TiledSchedule[C]):
    def __init__(self, kernel: Kernel, plan: C) -> None:
        self.op = op = anchor_of(kernel, plan, ConvolutionOp)
        if op.unpacked:
            raise CompileError("the weights are not packed; run loom-pack-weights")
        if isinstance(plan, plans.Depthwise) != bool(op.depthwise):
            raise CompileError("a depthwise plan is for a depthwise convolution, and only for that")
        super().__init__(kernel, plan, convolution_tiler(kernel, op))
        self.require_among("pixels", plan.pixels, range(1, MOST_PIXELS + 1))
        self.require_among("input_registers", plan.input_registers, (1, 2, 4, 8))
        self.dtype, self.lanes = dtype_of(op.result.type), plan.lanes
        self.before, self.after = map(kernel.indexing.shape, (op.input, op.output))
        self.weights, self.staged = packed_shape(kernel, op), staged_dtype(op)
        self.channel, self.order = op.channel_dim, channels_last(op)
        # Along these axes, a tile is rounded up to so many pixels, even past the edge.
        self.units: dict[int, int] = {}

    def computed(self, box: Box) -> Box:
        return [span.rounded_up(self.units.get(dim, 1)) for dim, span in enumerate(box)]

    def weight(self, body: KernelBody, index: Shape) -> Value:
        return body.elements.at(self.op.weights, index).to(self.dtype)

    def input_box(self, outputs: Box, channels: Span) -> list[Span]:
        """What `outputs` need of the input and its padding."""
        box = list(replaced(outputs, self.channel, channels))
        for axis in self.op.windows:
            start, *counts = outputs[axis.dim]
            reach = [(count - 1) * axis.stride + axis.extent for count in counts]
            box[axis.dim] = Span(axis.position(start), *reach)
        return box

    def packed_input(self, body: KernelBody, outputs: Box, channels: Span) -> Buffer:
        """The input that `outputs` need, indexed as the input is. Its padding holds zeros."""
        b, window, overhanging = body.b, self.input_box(outputs, channels), []
        for axis in self.op.windows:
            last = axis.position(
                self.after[axis.dim] + self.units.get(axis.dim, 1) - 2, axis.taps - 1
            )
            if axis.padding or not surely(last < self.before[axis.dim]):
                overhanging.append(axis.dim)
        needs_copy = overhanging or dtype_of(self.op.input.type) is not self.staged
        if not needs_copy and (view := self.kernel.view(self.op.input)):
            source, layout = view
            if layout.strides[self.channel] == 1:
                # Within a chain, the source's buffer holds only one tile of it.
                stored = body.elements.buffers[source]
                offset = layout.offset + stored.offset - self.kernel.layouts[source].offset
                return Buffer.within(stored.storage, replace(layout, offset=offset))
        buffer = scratch(b, window, self.order, self.staged, self.lanes)
        zero = b.constant(0, self.staged)
        if overhanging and not surely(channels.size >= self.lanes):
            # A vector then holds several pixels, and must not cross the border.
            clear(b, buffer, zero, self.lanes)
            while overhanging:
                span = window[dim := overhanging.pop()]
                first, end = maximum(span.start, 0), minimum(span.last + 1, self.before[dim])
                window[dim] = Span(first, maximum(end - first, 0), span.limit)

        def copy(index: Shape) -> None:
            is_inside = all_of(*(within(index[dim], self.before[dim]) for dim in overhanging))
            buffer.store(b, index, b.when(is_inside, partial(read, index), lambda: zero))

        def read(index: Shape) -> Value:
            return read_inputs(self.op, body.elements.at, index)[0].to(self.staged)

        registers = self.plan.input_registers if overhanging or self.staged.size < 4 else 1
        sweep(b, window, self.order, copy, self.lanes, registers, overhanging)
        return buffer

    def zeros(self, b: Builder, lanes: int) -> Value:
        return b.broadcast(b.constant(0, self.dtype), lanes)

    def source_index(self, index: Shape, taps: Shape) -> Shape:
        positions = (axis.position(index[axis.dim], k) for axis, k in zip(self.op.windows, taps))
        return (*index[: self.channel + 1], *positions)
