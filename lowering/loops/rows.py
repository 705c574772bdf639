"""Scratch buffers that hold a tile of a separable op as a matrix of rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchloom.dialects.formulas import round_up
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.memory import Buffer, allocate, store
from torchloom.lowering.loops.sweeps import sweep
from torchloom.lowering.loops.tiling import Box
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Order, Shape, strides_of
from torchloom.shape_lib.symbolic import Dim, ceil_div, minimum, product, total


@dataclass(frozen=True)
class Rows:
    """A row of the matrix runs along the axis `row`, and the `interleaved` axes within it."""

    b: Builder
    row: int
    interleaved: Sequence[int]
    dtypes: Sequence[DType]
    lanes: int
    registers: int
    merges: bool

    def scratch(self, box: Box, order: Order, band: int = 1) -> list[Buffer]:
        """Buffers for `box`. Each row starts on a vector, and the rows come in whole bands."""
        split = min(order.index(axis) for axis in (self.row, *self.interleaved))
        outer, limits = order[:split], [span.limit for span in box]
        pitch = round_up(product(limits[axis] for axis in order[split:]), self.lanes)
        rows = round_up(product(limits[axis] for axis in outer), band)
        between, inside = strides_of(limits, outer), strides_of(limits, order[split:])
        strides = tuple(between[a] * pitch if a in outer else inside[a] for a in range(len(box)))
        offset = -total(span.start * stride for span, stride in zip(box, strides))
        # The spare vector takes what `pad` writes past the last row.
        storages = (allocate(self.b, [rows * pitch + self.lanes], dtype) for dtype in self.dtypes)
        return [Buffer((rows, pitch), strides, order, offset, storage) for storage in storages]

    def fill(
        self, buffers: Sequence[Buffer], stage: Stage, box: Box, excluded: Sequence[int]
    ) -> None:
        def write(index: Shape) -> None:
            for x, value in zip(buffers, stage(index)):
                x.store(self.b, index, value.to(x.storage.dtype))

        sweep(
            self.b, box, buffers[0].order, write, self.lanes, self.registers, excluded, self.merges
        )

    def pad(
        self, buffers: Sequence[Buffer], values: Sequence[Value], padded: Box, box: Box, most: Dim
    ) -> None:
        """Writes `values` at both ends of each row of `box`, up to `most` elements at each.

        Whole vectors spill into the rest of the row and the next, so this comes before `fill`.
        """
        b, (start, *_), pitch = self.b, padded[self.row], buffers[0].shape[1]
        depth = product(box[axis].size for axis in self.interleaved)
        ends = (0, (box[self.row].last + 1 - start) * depth)
        for row in b.each(buffers[0].shape[0]):
            for end in ends:
                for n in b.each(ceil_div(most * depth, self.lanes)):
                    at = row * pitch + minimum(end + n * self.lanes, pitch) + b.lane(self.lanes)
                    for x, value in zip(buffers, values):
                        store(b, x.storage, at, value)

    def planar(self, order: Order) -> Order:
        """`order` with the interleaved axes moved outside the rows, so that they make planes."""
        return (*(axis for axis in order if axis != self.row), self.row)
