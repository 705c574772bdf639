"""A GPU's thread resizes bytes along a row: eight taps at a time, from whole aligned words.

A run of pixels starts anywhere, so the words around it are loaded and shifted into place. Its
channels share those words, and all results of the thread share the weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.dialects.builtin import UnitAttr
from xdsl.dialects.scf import IfOp
from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import WIDE, SeparableOp
from torchloom.dialects.loom_axes import AxisKind
from torchloom.dialects.loom_vectors import DotOp
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.taps import AxisReduction, FilteredAxis
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.memory import Layout, load
from torchloom.lowering.loops.schedule import KernelBody
from torchloom.shape_lib.dtypes import INT8, INT16, INT32, INT64
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import Dim, all_of, ceil_div, minimum, surely

LARGEST_PIXEL = 4  # bytes
_RUN = 8  # the taps of a step, and the bytes of a load
_DOT = 4  # taps


@dataclass(frozen=True)
class ByteRows:
    """Stored bytes, whose taps along one axis are a `pixel` of bytes apart."""

    source: SSAValue
    layout: Layout
    pixel: int

    @staticmethod
    def of(kernel: Kernel, op: SeparableOp, along: FilteredAxis) -> "ByteRows | None":
        axis, [x, *_] = along.axis, op.inputs
        is_plain = axis.is_fixed_point and not axis.taps and axis.dilation == 1
        is_bytes = op.unsigned and dtype_of(x.type) is INT8 and dtype_of(op.res[0].type) is INT32
        if not (is_plain and is_bytes) or surely(along.limit < _DOT):
            return None
        if (view := kernel.view(x)) is None or not isinstance(n := view[1].strides[axis.dim], int):
            return None
        return ByteRows(*view, n) if 0 < n <= LARGEST_PIXEL else None

    def sums(
        self,
        body: KernelBody,
        reduction: AxisReduction,
        indices: Sequence[Shape],
        tap_by_tap: Callable[[], list[Value]],
    ) -> list[Value]:
        """For `indices` with the same taps. The tensor's last few bytes go `tap_by_tap`."""
        b, buffer, pixel = body.b, body.elements.buffers[self.source], self.pixel
        output = indices[0][reduction.dim]
        first, steps = reduction.first(output), ceil_div(reduction.count(output), _RUN)
        places = self._places([replaced(index, reduction.dim, first) for index in indices])
        starts = list(dict.fromkeys(start for start, _ in places))

        def step(n: Dim, *sums: Value) -> list[Value]:
            runs = {start: _shifted(b, buffer.storage, start, n * pixel, pixel) for start in starts}
            taps = [b.picked(runs[x], range(at, _RUN * pixel, pixel)) for x, at in places]
            for k in range(0, _RUN, _DOT):
                weights = [_weight(reduction, output, n * _RUN + k + own) for own in range(_DOT)]
                parts = (b.part(own, range(k, k + _DOT)) for own in taps)
                sums = tuple(_dot(reduction, *pair, weights) for pair in zip(sums, parts))
            return list(sums)

        reach = (steps * pixel + 1) * _RUN
        furthest = [x for x in starts if not any(surely(other > x) for other in starts)]
        sums = b.branch(
            all_of(*(start + reach <= buffer.ends[1] + 1 for start in furthest)),
            lambda: b.fold(steps, reduction.identity() * len(indices), step),
            tap_by_tap,
        )
        if isinstance(branch := sums[0].ssa.owner, IfOp):
            branch.attributes[WIDE] = UnitAttr()
        return sums

    def _places(self, indices: Sequence[Shape]) -> list[tuple[Dim, int]]:
        """For each, the address of a pixel and a byte within it. Channels have the same pixel."""
        places: list[tuple[Dim, int]] = []
        for address in map(self.layout.address, indices):
            near = ((start, at) for start, _ in places if isinstance(at := address - start, int))
            places.append(next((x for x in near if 0 <= x[1] < self.pixel), (address, 0)))
        return places


def _shifted(b: Builder, storage: Value, start: Dim, skipped: Dim, count: int) -> list[Value]:
    """`count` vectors of bytes. They follow `skipped` others, of which the first is at `start`."""
    addresses = ((start // _RUN + skipped + n) * _RUN + b.lane(_RUN) for n in range(count + 1))
    words = [b.reinterpreted(load(b, storage, address), INT32) for address in addresses]
    offset = b.value(start % _RUN, INT32)
    bits, vectors = ((offset & 3) * 8).to(INT64), []
    for pair in pairwise(words):
        sides = b.shuffle(*pair, [0, 1, 1, 2]), b.shuffle(*pair, [1, 2, 2, 3])
        wide = b.reinterpreted(b.select(offset < 4, *sides), INT64)
        vectors.append(b.reinterpreted((wide >> bits).to(INT32), INT8))
    return vectors


def _weight(reduction: AxisReduction, output: Dim, k: Dim) -> Value:
    """It is zero after the last tap, as it is in the table up to the limit."""
    if (limit := reduction.limit) % _RUN == 0:
        return reduction.weight(output, k)
    return reduction.b.select(k < limit, reduction.weight(output, minimum(k, limit - 1)), 0)


def _dot(reduction: AxisReduction, total: Value, taps: Value, weights: Sequence[Value]) -> Value:
    b = reduction.b

    def added(total: Value, factors: Sequence[Value]) -> Value:
        halfwords = b.concatenated([x.to(INT16) for x in factors])
        return b.emit(DotOp.name, [total, taps, halfwords], INT32, unsigned=UnitAttr())

    if reduction.axis.kind is AxisKind.WIDE_FIXED_POINT:
        upper = [(x + 0x8000) >> 16 for x in weights]  # The lower halves count as signed.
        total += added(b.constant(0, INT32), upper) << 16
    return added(total, weights)
