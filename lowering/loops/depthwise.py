"""The schedule for a depthwise convolution, with channels or neighbouring pixels in the lanes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from torchloom.dialects.plans import Depthwise
from torchloom.lowering.builder.taps import read_inputs
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.convolution import ConvolutionSchedule
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.products import over_taps
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import Box, Span, scratch
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.symbolic import Dim, Truth, all_of, ceil_div, within

Input = Callable[[Shape], Value]


class DepthwiseSchedule(ConvolutionSchedule[Depthwise]):
    def __init__(self, kernel: Kernel, plan: Depthwise) -> None:
        super().__init__(kernel, plan)
        self.require(bool(self.op.windows), "a convolution with at least one axis")
        self.require(
            plan.vectorize == "channels" or plan.pixels == 1, "pixels = 1 to vectorize pixels"
        )
        self.units = {self.op.windows[-1].dim: plan.pixels}

    def emit(self, body: KernelBody) -> None:
        b, plan = body.b, self.plan
        for box in self.tiles(b, self.order):
            computed = self.computed(box)
            x = self._input(body, computed)
            if plan.vectorize == "pixels":
                body.finish(box, partial(self._sum_pixels, body, x), plan)
            elif plan.stores_sums:
                sums = scratch(b, computed, self.order, self.dtype, self.lanes)
                self._sum_tile(body, x, box, partial(sums.store, b))
                body.finish(box, lambda index: [sums.load(b, index)], plan)
            else:
                self._sum_tile(body, x, box, partial(self._finish_pixel, body, box[-1]))

    def _input(self, body: KernelBody, box: Box) -> Input:
        if self.plan.stores_input:
            stored = self.packed_input(body, box, box[self.channel])
            if self.staged is not self.dtype:
                return lambda at: read_inputs(self.op, lambda _, i: stored.load(body.b, i), at)[0]
            return partial(stored.load, body.b)
        return lambda index: read_inputs(self.op, body.elements.at, index)[0]

    def _is_readable(self, dim: int, position: Dim) -> Truth:
        """A stored input has its padding. Otherwise the taps that fall there are left out."""
        return self.plan.stores_input or within(position, self.before[dim])

    def _finish_pixel(self, body: KernelBody, row: Span, index: Shape, sums: Value) -> None:
        body.b.branch(index[-1] <= row.last, lambda: body.write_from(lambda _: [sums], index))

    def _sum_tile(
        self, body: KernelBody, x: Input, box: Box, take: Callable[[Shape, Value], None]
    ) -> None:
        def sum_group(index: Shape) -> None:
            first = box[-1].start + index[-1] * self.plan.pixels
            for n, value in enumerate(self._sum_pixels(body, x, (*index[:-1], first))):
                take((*index[:-1], first + n), value)

        groups = [*box[:-1], Span.of(ceil_div(box[-1].size, self.plan.pixels))]
        sweep(body.b, groups, self.order, sum_group, self.lanes, excluded=self.order[:-1])

    def _sum_pixels(self, body: KernelBody, x: Input, index: Shape) -> list[Value]:
        """The sums of `plan.pixels` pixels along a row from `index`."""
        b, (*outer, along) = body.b, self.op.windows
        unrolled = along.taps if self.plan.unrolls_row else 1
        # Each input is loaded once, for all the pixels and taps that meet it.
        uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for pixel in range(self.plan.pixels):
            for k in range(unrolled):
                uses[pixel * along.stride + k * along.dilation].append((pixel, k))

        def add_row(taps: Shape, initial: Sequence[Value]) -> list[Value]:
            *row, start = self.source_index(index, taps)
            weights = [
                self.weight(body, (*taps[:-1], taps[-1] + k, index[self.channel]))
                for k in range(unrolled)
            ]
            sums = dict(enumerate(initial))

            def add_input(offset: int) -> list[Value]:
                value = x((*row, start + offset))
                return [b.multiply_add(value, weights[k], sums[n]) for n, k in uses[offset]]

            for offset in sorted(uses):
                pixels = [pixel for pixel, _ in uses[offset]]
                is_readable = self._is_readable(along.dim, start + offset)
                new = b.branch(
                    is_readable, partial(add_input, offset), lambda: [sums[n] for n in pixels]
                )
                sums.update(zip(pixels, new))
            return list(sums.values())

        def add_readable_row(taps: Shape, sums: Sequence[Value]) -> list[Value]:
            source = self.source_index(index, taps)
            is_readable = all_of(*(self._is_readable(axis.dim, source[axis.dim]) for axis in outer))
            return b.branch(is_readable, lambda: add_row(taps, sums), lambda: list(sums))

        counts = [*(axis.taps for axis in outer), along.taps // unrolled]
        zeros = [self.zeros(b, b.lanes_in(*index))] * self.plan.pixels
        return over_taps(b, counts, zeros, add_readable_row)
