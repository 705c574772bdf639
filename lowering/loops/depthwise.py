"""The schedule for a depthwise convolution, with channels or neighbouring pixels in the lanes."""

from collections.abc import Sequence

from torchloom.dialects.plans import Depthwise
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.convolution import ConvolutionSchedule
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.products import over_taps
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import Box, Span, scratch
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.symbolic import ceil_div


class DepthwiseSchedule(ConvolutionSchedule[Depthwise]):
    def __init__(self, kernel: Kernel, plan: Depthwise) -> None:
        super().__init__(kernel, plan)
        self.require(bool(self.op.windows), "a convolution with at least one axis")
        self.require(
            plan.vectorize == "channels" or plan.pixels == 1, "pixels = 1 to vectorize pixels"
        )
        self.units = {self.op.windows[-1].dim: plan.pixels}

    def emit(self, body: KernelBody) -> None:
        for box in self.tiles(body.b, self.order):
            computed = self.computed(box)
            x = self.packed_input(body, computed, box[self.channel])
            if self.plan.vectorize == "channels":
                sums = self._sum_tile(body, x, computed)
                body.finish(box, lambda index: [sums.load(body.b, index)], self.plan)
            else:
                body.finish(box, lambda index: self._sum_pixels(body, x, index), self.plan)

    def _sum_tile(self, body: KernelBody, x: Buffer, box: Box) -> Buffer:
        sums = scratch(body.b, box, self.order, self.dtype, self.lanes)

        def write(index: Shape) -> None:
            first = box[-1].start + index[-1] * self.plan.pixels
            for n, value in enumerate(self._sum_pixels(body, x, (*index[:-1], first))):
                sums.store(body.b, (*index[:-1], first + n), value)

        groups = [*box[:-1], Span.of(ceil_div(box[-1].size, self.plan.pixels))]
        sweep(body.b, groups, self.order, write, self.lanes, excluded=self.order[:-1])
        return sums

    def _sum_pixels(self, body: KernelBody, x: Buffer, index: Shape) -> list[Value]:
        """The sums of `plan.pixels` pixels along a row from `index`. They share most loads."""
        b, (*outer, along) = body.b, self.op.windows

        def add_tap(taps: Shape, sums: Sequence[Value]) -> list[Value]:
            weight = self.weight(body, (*taps, index[self.channel]))
            pixels = (
                self.source_index((*index[:-1], index[-1] + n), taps)
                for n in range(self.plan.pixels)
            )
            return [b.multiply_add(x.load(b, at), weight, old) for at, old in zip(pixels, sums)]

        def add_row(taps: Shape, sums: Sequence[Value]) -> list[Value]:
            if not self.plan.unrolls_row:
                return over_taps(b, [along.taps], sums, add_tap, taps)
            for k in range(along.taps):
                sums = add_tap((*taps, k), sums)
            return list(sums)

        return over_taps(
            b,
            [axis.taps for axis in outer],
            [self.zeros(b, b.lanes_in(*index))] * self.plan.pixels,
            add_row,
        )
