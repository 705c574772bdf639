"""A GPU's threads run in no fixed order, so none may write where data tell it to.

Only integers use atomics, as their order cannot matter. Floats are made integers where they can be.
Otherwise each result gathers its own updates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.loom import ScatterOp, SpreadOp
from torchloom.dialects.plans import PLAN, Scatter
from torchloom.lowering import expand
from torchloom.lowering.backends import backend_of
from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.fixed_point_sums import scattered_sums
from torchloom.lowering.builder.segments import Segments
from torchloom.lowering.builder.taps import COMBINERS
from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import FLOAT32, INT8, INT16, INT32, INT64
from torchloom.shape_lib.indices import Shape, ravel, unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, choose, maximum, product, surely

_MOST_SEARCHED = 32  # updates of a row. Looking through so few costs less than a launch.


@dataclass(frozen=True)
class OrderScatters(ModulePass):
    """For a GPU, rewrites loom.scatter and loom.spread so that every run gives the same bits."""

    name = "loom-order-scatters"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        if Scatter not in backend_of(module).schedules:
            expand.rebuild_where(module, _is_unplanned_scatter, _ordered)


def _is_unplanned_scatter(op: Operation) -> bool:
    return isinstance(op, ScatterOp | SpreadOp) and PLAN not in op.attributes


def _ordered(context: expand.Expansion, op: ScatterOp | SpreadOp) -> Sequence[Tensor] | None:
    if isinstance(op, SpreadOp):
        spread = _summed_taps if dtype_of(op.result.type) is FLOAT32 else _gathered_taps
        return [spread(*map(context.tensor, op.operands))]
    updates, positions, output = map(context.tensor, op.operands)
    if surely(updates.shape[1] <= _MOST_SEARCHED):
        return expand.scatter(context, op)
    if (combiner := op.combiner.data) == "replace":
        return [_last_updates(updates, positions, output)]
    if op.is_atomic:
        return None
    b, dtype = output.builder, output.dtype
    if combiner == "sum" and dtype is FLOAT32:
        count = updates.shape[1]
        return [scattered_sums(output, count, lambda *i: updates[i], lambda *i: positions[i])]
    if combiner in ("max", "min") and dtype.is_float:
        return [_extremes(combiner, updates, positions, output)]
    if combiner != "product" and dtype in (INT8, INT16):
        return [b.scatter(combiner, output.to(INT32), updates.to(INT32), positions).to(dtype)]
    return [_gathered(combiner, updates, positions, output)]


def _extremes(combiner: str, updates: Tensor, positions: Tensor, output: Tensor) -> Tensor:
    """By integers that are in the order of the floats. A NaN gets the one that wins."""
    b, floats = output.builder, output.dtype.widened
    integers = INT32 if floats is FLOAT32 else INT64
    winner = integers.highest if combiner == "max" else integers.lowest

    def flipped(bits: Value) -> Value:
        return b.select(bits < 0, bits ^ integers.highest, bits)

    def key(x: Value) -> Value:
        return b.select(x.is_nan(), winner, flipped(x.to(floats).bitcast(integers)))

    keys = b.scatter(combiner, output.map(key, integers), updates.map(key, integers), positions)
    return keys.map(lambda x: flipped(x).bitcast(floats), output.dtype)


def _summed_taps(updates: Tensor, positions: Tensor, weights: Tensor, like: Tensor) -> Tensor:
    b, (batch, channels, *places) = like.builder, like.shape
    items, size = [maximum(n, 1) for n in positions.shape[1:]], product(places)

    def if_inside(row: Dim, item: Dim, then: Callable[..., Value], otherwise: Dim) -> Value:
        (n, channel), (tap, *point) = unravel(row, (batch, channels)), unravel(item, items)
        at = positions[n, tap, *point].to(INT64)
        term = updates[n, channel, *point] * weights[n, tap, *point]
        return b.select((at >= 0) & (at < size), then(at, term), otherwise)

    def update(row: Dim, item: Dim) -> Value:
        return if_inside(row, item, lambda _, term: term, 0)

    def position(row: Dim, item: Dim) -> Value:
        """Taps that are left out add nothing. They do so all over the row, and not in a queue."""
        return if_inside(row, item, lambda at, _: at, item % size)

    zeros = b.full(Ranked((batch * channels, size), like.dtype), 0)
    count = choose(size > 0, product(positions.shape[1:]), 0)
    sums = scattered_sums(zeros, count, update, position)
    return b.tabulate(like, lambda n, c, *place: sums[n * channels + c, ravel(place, places)])


def _last_updates(updates: Tensor, positions: Tensor, output: Tensor) -> Tensor:
    b, count = output.builder, updates.shape[1]
    numbers = b.tabulate(Ranked(updates.shape, integer_type_for(count)), lambda _, n: n)
    last = b.scatter("max", b.full(Ranked(output.shape, numbers.dtype), -1), numbers, positions)

    def element(row: Dim, at: Dim) -> Value:
        number = last[row, at]
        return b.when(
            number >= 0,
            lambda: updates[row, b.index(number, 0, count - 1)],
            lambda: output[row, at],
        )

    return b.tabulate(output, element)


def _gathered(combiner: str, updates: Tensor, positions: Tensor, output: Tensor) -> Tensor:
    size, combine = output.shape[1], COMBINERS[combiner]
    segments = Segments(positions.to(integer_type_for(size)), size)

    def element(row: Dim, at: Dim) -> Value:
        initial = [output[row, at]]
        return segments.fold(row, at, initial, lambda n, old: [combine(old, updates[row, n])])[0]

    return output.builder.tabulate(output, element)


def _gathered_taps(updates: Tensor, positions: Tensor, weights: Tensor, like: Tensor) -> Tensor:
    b, (batch, taps, *points), places = like.builder, positions.shape, like.shape[2:]

    def tap_and_point(item: Dim) -> Shape:
        return item % taps, *unravel(item // taps, [maximum(size, 1) for size in points])

    shape = Ranked((batch, product(points) * taps), positions.dtype)
    keys = b.tabulate(shape, lambda n, item: positions[n, *tap_and_point(item)])
    segments = Segments(keys, product(places))

    def element(n: Dim, channel: Dim, *place: Dim) -> Value:
        def add(item: Dim, total: Value) -> list[Value]:
            tap, *point = tap_and_point(item)
            return [b.multiply_add(updates[n, channel, *point], weights[n, tap, *point], total)]

        return segments.fold(n, ravel(place, places), [b.constant(0, like.dtype)], add)[0]

    return b.tabulate(like, element)
