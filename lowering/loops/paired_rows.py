"""The rows of a tile of bytes, two at a time: what both forms of a pass by pairs share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchloom.dialects.formulas import round_up
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.memory import Buffer, allocate_dense
from torchloom.lowering.loops.rows import Rows
from torchloom.lowering.loops.tiling import Box, Span
from torchloom.shape_lib.dtypes import INT8, INT32, INT64
from torchloom.shape_lib.indices import Shape, replaced, strides_of, unravel
from torchloom.shape_lib.symbolic import Dim, ceil_div, clamp, constant, minimum, product, total

_CACHE_LINE = 64
_SHORT_VECTOR = 16  # bytes, for short rows


class Source(NamedTuple):
    values: Stage
    prefetch: Callable[[Shape], None]
    row_at: Callable[[Dim], Dim]  # from a position along the paired axis to the source's own


class PairedRows:
    """`box` of `source` as a list of rows. Neighbours along the last `outer` axis form a pair.

    A pass along the rows reads them with `copy`, and fills `results` with pairs.
    """

    def __init__(
        self,
        rows: Rows,
        source: Source,
        box: Box,
        outer: Sequence[int],
        outputs: Span,
        is_planar: bool,
    ) -> None:
        self.b, self.lanes, self.inputs, self.outputs = rows.b, rows.lanes, box[rows.row], outputs
        self._rows, self._source, self._box, self._outer = rows, source, box, outer
        self._channels = [box[axis].size for axis in rows.interleaved]
        self.depth, self.is_planar = constant(product(self._channels)), is_planar
        across = box[outer[-1]]
        first = across.start // 2
        pairs = Span(first, across.last // 2 - first + 1, across.limit // 2 + 1)
        self._pairs = [*(box[axis] for axis in outer[:-1]), pairs]
        self.count = product(span.size for span in self._pairs)
        """Of pairs of rows."""
        self._width = round_up(outputs.limit, self.lanes)
        self.results = self._allocate_results()
        self._places = self._list_rows()

    def _allocate_results(self) -> Buffer:
        row, channels, spans = (
            self._rows.row,
            self._rows.interleaved,
            dict(zip(self._outer, self._pairs)),
        )
        box = [spans.get(n, span) for n, span in enumerate(replaced(self._box, row, self.outputs))]
        order = (*self._outer, *((*channels, row) if self.is_planar else (row, *channels)))
        strides = strides_of(replaced([span.size for span in box], row, self._width), order)
        offset = -total(span.start * stride for span, stride in zip(box, strides))
        count = round_up(product(span.limit for span in self._pairs), self.lanes)
        matrix = allocate_dense(self.b, (count, self._width * self.depth), (0, 1), INT32)
        return Buffer(matrix.shape, strides, order, offset, matrix.storage)

    def results_from(self, pair: Dim, group: Dim, vector: Dim) -> Buffer:
        """The results as a matrix, from one of the `depth` vectors of a group of `lanes` pixels."""
        pitch = self.results.shape[1]
        if self.is_planar:
            start = vector * self._width + group * self.lanes
        else:
            start = (group * self.depth + vector) * self.lanes
        return replace(self.results, strides=(pitch, 1), offset=pair * pitch + start)

    def _list_rows(self) -> Buffer:
        """Each row's index along the outer axes. The last pair is repeated, to fill two bands."""
        b, sizes, across = self.b, [span.size for span in self._pairs], self._box[self._outer[-1]]
        shape = (2 * (self.results.shape[0] + self.lanes), len(sizes))
        places = allocate_dense(b, shape, (0, 1), INT64)
        for n in b.each(2 * (round_up(self.count, self.lanes) + self.lanes)):
            listed = minimum(n // 2, self.count - 1)
            offsets = unravel(listed, sizes)
            *others, pair = (span.start + at for span, at in zip(self._pairs, offsets))
            row = clamp(2 * pair + n % 2, across.start, across.last)
            for axis, at in enumerate((*others, self._source.row_at(row))):
                places.store(b, (n, axis), b.value(at, INT64))
        return places

    def _index(self, row: Dim, start: Dim, element: Dim) -> Shape:
        index = {self._rows.row: start + element // self.depth}
        index |= zip(self._rows.interleaved, unravel(element % self.depth, self._channels))
        for n, axis in enumerate(self._outer):
            if self._box[axis].limit != 1 or axis == self._outer[-1]:
                index[axis] = self.b.index(self._places.load(self.b, (row, n)), 0)
        return tuple(index.get(axis, span.start) for axis, span in enumerate(self._box))

    def copy(self, rows: Span, pixels: Span, destination: Buffer) -> None:
        """Copies those `pixels` of the `rows` that are in the box, to a matrix of bytes.

        A vector that would leave the box is moved, and writes beside the wanted pixels. So each
        row of the matrix needs `4 * lanes` pixels before and after it that hold nothing else.
        """
        b, inputs = self.b, self.inputs

        def copy_by(width: int) -> None:
            count = ceil_div(minimum(inputs.last + 1 - pixels.start, pixels.size), width)
            for row in b.each(rows.size):
                for n in b.each(1 if pixels.size == width else count):
                    at = clamp(pixels.start + n * width, inputs.start, inputs.last + 1 - width)
                    for part in range(self.depth):
                        element = part * width + b.lane(width)
                        [value] = self._source.values(self._index(rows.start + row, at, element))
                        column = (at - pixels.start) * self.depth + element
                        destination.store(b, (row, column), value.to(INT8))

        def choose_width(width: int, *narrower: int) -> None:
            fits = not narrower or inputs.size >= width
            b.branch(fits, lambda: copy_by(width), lambda: choose_width(*narrower))

        choose_width(*dict.fromkeys((4 * self.lanes, _SHORT_VECTOR, 1)))

    def prefetch(self, row: Dim, share: Dim, shares: Dim) -> None:
        """Starts to fetch one of the equal `shares` of a row."""
        step = _CACHE_LINE // self.depth
        lines = ceil_div(self.inputs.size, step * shares)
        for line in self.b.each(minimum(lines, ceil_div(self.inputs.size, step) - share * lines)):
            start = self.inputs.start + (share * lines + line) * step
            self._source.prefetch(self._index(row, start, 0))

    def bytes_for(self, count: int, pitch: Dim) -> Buffer:
        """A matrix for `copy`. Each row's margins may be shared with its neighbours."""
        margin = 4 * self.lanes * self.depth
        storage = allocate_dense(self.b, (count * pitch + 2 * margin,), (0,), INT8).storage
        return Buffer((count, pitch), (pitch, 1), (0, 1), margin, storage)
