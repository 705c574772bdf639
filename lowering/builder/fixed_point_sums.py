"""A scatter that sums float32 by adding integers, whose order cannot matter.

Each element first finds its largest update. That gives it a unit, so small that all its updates
together just fit in 64 bits. The updates are then rounded to that unit, and added exactly.
"""

import math
from collections.abc import Callable

from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import FLOAT32, FLOAT64, INT32, INT64
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim

Update = Callable[[Dim, Dim], Value]

_INFINITY = 0x7F800000  # The bits of a NaN's magnitude are greater.
_SUM_BITS = 62


def scattered_sums(output: Tensor, count: Dim, update: Update, position: Update) -> Tensor:
    """`output`, with each `update(row, n)` added at `position(row, n)`, which must be inside."""
    b, (rows, size) = output.builder, output.shape

    def scattered(combiner: str, like: Ranked, term: Update) -> Tensor:
        # Each scatter has its own operands, so that they are computed and never stored.
        terms, positions = (
            b.tabulate(Ranked((rows, count), dtype), element)
            for dtype, element in ((like.dtype, term), (INT64, position))
        )
        return b.scatter(combiner, b.full(like, 0), terms, positions)

    def magnitude(row: Dim, n: Dim) -> Value:
        return abs(update(row, n)).bitcast(INT32)

    peaks = scattered("max", Ranked(output.shape, INT32), magnitude)

    def unit_exponent(peak: Value) -> Value:
        return (
            _bound_exponent(peak)
            + _bound_exponent(b.value(count, FLOAT32).bitcast(INT32))
            - _SUM_BITS
        )

    def in_units(row: Dim, n: Dim) -> Value:
        """Beside an infinity or a NaN nothing else matters. The sum's halves then count those."""
        x, at = update(row, n), b.index(position(row, n).clamp(0, size - 1), 0, size - 1)
        units = (x.to(FLOAT64) * _power_of_two(-unit_exponent(peaks[row, at]))).math("roundeven")
        counts = (~(x < math.inf)).to(INT64) + ((~(x > -math.inf)).to(INT64) << 32)
        return b.select(peaks[row, at] < _INFINITY, units.to(INT64), counts)

    sums = scattered("sum", Ranked(output.shape, INT64), in_units)

    def element(*index: Dim) -> Value:
        peak, units, old = peaks[index], sums[index], output[index]
        finite = units.to(FLOAT64) * _power_of_two(unit_exponent(peak))
        above, below = (
            b.select(seen.ne(0), b.constant(end, FLOAT64), 0)
            for seen, end in ((units.to(INT32), math.inf), (units >> 32, -math.inf))
        )
        total = b.select(peak < _INFINITY, finite, above + below)
        return b.select(peak > 0, (old.to(FLOAT64) + total).to(FLOAT32), old)

    return b.tabulate(output, element)


def _bound_exponent(bits: Value) -> Value:
    """Of a power of two above the positive float32 that has these `bits`."""
    return (bits >> 23) - 126


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 1023).to(INT64) << 52).bitcast(FLOAT64)
