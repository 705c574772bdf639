"""The schedule for a depthwise convolution, with channels in the lanes."""

from collections.abc import Sequence

from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.convolution import ConvolutionSchedule, pixels_at_once
from torchloom.lowering.loops.memory import Buffer
from torchloom.lowering.loops.tiling import Box, Span, Tiling, round_up, scratch, sweep, tiles
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.symbolic import ceil_div, surely

_CHANNELS = 32  # of a tile
_MOST_PIXELS = 8  # in registers
_LONGEST_UNROLLED = 16  # taps along a row


class DepthwiseConvolution(ConvolutionSchedule):
    def run(self) -> None:
        b, s = self.b, self.s
        channels = Tiling.of(self.wanted[self.channel], _CHANNELS, self.lanes, overlap=True)
        tilings = self.pixel_tilings(channels.size)
        tilings[self.channel] = channels
        if fills_lanes := surely(channels.size >= self.lanes):
            self.unit = pixels_at_once(tilings[-1].size, _MOST_PIXELS)
        for box in tiles(b, tilings, self.order):
            computed = [
                *box[:-1],
                Span(box[-1].start, *(round_up(n, self.unit) for n in box[-1][1:])),
            ]
            x = self.packed(computed, box[self.channel])
            if fills_lanes:
                sums = self._sum_tile(x, computed)
                s.finish(box, lambda index: [sums.load(b, index)], registers=4)
            else:  # Neighbouring pixels share a vector.
                s.finish(box, lambda index: self._sum_pixels(x, index), registers=4)

    def _sum_tile(self, x: Buffer, box: Box) -> Buffer:
        sums = scratch(self.b, box, self.order, self.dtype, self.lanes)

        def write(index: Shape) -> None:
            first = box[-1].start + index[-1] * self.unit
            for n, value in enumerate(self._sum_pixels(x, (*index[:-1], first))):
                sums.store(self.b, (*index[:-1], first + n), value)

        groups = [*box[:-1], Span.of(ceil_div(box[-1].size, self.unit))]
        sweep(self.b, groups, self.order, write, self.lanes, barred=self.order[:-1])
        return sums

    def _sum_pixels(self, x: Buffer, index: Shape) -> list[Value]:
        """`unit` sums along a row from `index`. They share most of their loads."""
        b, (*outer, along) = self.b, self.op.windows

        def add_tap(taps: Shape, sums: Sequence[Value]) -> list[Value]:
            weight = self.s.elements.at(self.op.weights, (*taps, index[self.channel]))
            pixels = (
                self.source_index((*index[:-1], index[-1] + n), taps) for n in range(self.unit)
            )
            return [b.multiply_add(x.load(b, at), weight, old) for at, old in zip(pixels, sums)]

        def add_row(taps: Shape, sums: Sequence[Value]) -> list[Value]:
            if along.taps > _LONGEST_UNROLLED:
                return self.over_taps([along], sums, add_tap, taps)
            for k in range(along.taps):
                sums = add_tap((*taps, k), sums)
            return list(sums)

        return self.over_taps(outer, [self.zeros(b.lanes_in(*index))] * self.unit, add_row)
