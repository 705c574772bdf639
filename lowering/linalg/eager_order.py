"""Sums that round step by step as eager's do, for results that are then rounded to integers."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from torchloom.lowering.builder.tensors import Taps, Tensor
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, Truth, all_of, within

EAGER_LANES = 8
"""Of float32 in AVX2. Eager's vector loops often round unlike the scalar ones that follow them."""


def weighted_sum(
    values: Sequence[Value],
    weights: Sequence[Value],
    order: Sequence[int] = (),
    fused: int | None = None,
) -> Value:
    """Adds the products in `order`. Only the first `fused` additions take theirs unrounded.

    In eager both are the C++ compiler's choice, so its source does not show them.
    """
    first, *others = order or range(len(values))
    total = values[first] * weights[first]
    for step, k in enumerate(others):
        if fused is None or step < fused:
            total = total.builder.multiply_add(values[k], weights[k], total)
        else:
            total = total + values[k] * weights[k]
    return total


def _in_four_chains(terms: Sequence[Value]) -> Value:
    whole = len(terms) // 4 * 4
    chains = [[*terms[:whole:4], *terms[whole:]], *(terms[k:whole:4] for k in (1, 2, 3))]
    return reduce(add, (reduce(add, chain) for chain in chains if chain))


def row_sum(terms: Sequence[Value]) -> Value:
    """Eager's sum of a short row in memory: what fills no vector first, and then each lane."""
    if not (whole := len(terms) // EAGER_LANES * EAGER_LANES):
        return _in_four_chains(terms)
    lanes = (_in_four_chains(terms[lane:whole:EAGER_LANES]) for lane in range(EAGER_LANES))
    return reduce(add, [*terms[whole:], *lanes])


def window_sums(like: Ranked, x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """One running sum over each window of the last axes, in row-major order."""
    b, leading = x.builder, x.rank - len(taps)

    def tap(own: Taps, output: Dim, k: Dim) -> tuple[Dim, Truth]:
        """Where it is, and whether the window has it."""
        if not own.tables:
            position = own.axis.position(output, k)
            return position, within(position, x.shape[own.axis.dim])
        first, last = (b.index(table[output], 0) for table in own.tables)
        position = first + k * own.axis.dilation
        return position, position <= last

    def step(index: Shape, window: Shape, total: Value) -> list[Value]:
        positions, exist = zip(*map(tap, taps, index[leading:], window))
        term = b.when(
            all_of(*exist), lambda: x[*index[:leading], *positions], lambda: b.constant(0, x.dtype)
        )
        return [b.multiply_add(term, 1, total)]  # A plain sum could be spread over the lanes.

    return b.reduce([b.full(like, 0)], [own.axis.taps or own.limit for own in taps], step)[0]
