"""What the loom ops mean for one element. Their expansions and their schedules both use this."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from torchloom.dialects.indexing import Indexing
from torchloom.dialects.loom import Axis, SeparableOp, Tables
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import Dim, Truth, choose, clamp, surely, within

COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "replace": lambda old, new: new,
    "sum": Value.__add__,
    "product": Value.__mul__,
    "max": Value.maximum,
    "min": Value.minimum,
}


@dataclass(frozen=True)
class AxisReduction:
    b: Builder
    combiner: str
    axis: Axis
    tables: Tables | None
    before: Dim  # the input's size along the axis
    after: Dim
    limit: Dim  # the most taps that an output has
    read: Callable[[SSAValue, Shape], Value]
    as_eager: bool  # whether each step must round as in PyTorch's AVX2 kernels

    @property
    def dim(self) -> int:
        return self.axis.dim

    def first(self, output: Dim) -> Dim:
        """The first tap's position, which may be outside the input."""
        if self.tables is None:
            return self.axis.position(output)
        return self.b.index(self.read(self.tables.first, (output,)), None if self.axis.taps else 0)

    def last(self, output: Dim) -> Dim:
        if self.tables is None:
            return self.axis.position(output, self.axis.taps - 1)
        return self.b.index(self.read(self.tables.last, (output,)))

    def count(self, output: Dim) -> Dim:
        return self.axis.taps or (self.last(output) - self.first(output)) // self.axis.dilation + 1

    def _tap(self, k: Dim) -> Dim:
        """Which tap comes k-th. With a fixed number of them, PyTorch starts from the second."""
        return (
            choose(k < 2, 1 - k, k) if self.as_eager and self.tables and self.axis.taps > 1 else k
        )

    def position(self, output: Dim, k: Dim) -> Dim:
        """Where a tap is. Only those of a sliding window may be outside the input."""
        position = self.first(output) + self._tap(k) * self.axis.dilation
        return clamp(position, 0, self.last(output)) if self.tables and self.axis.taps else position

    def exists(self, output: Dim, k: Dim) -> Truth:
        if self.tables:
            return k < self.count(output)
        return not self.overhangs or within(self.position(output, k), self.before)

    @property
    def overhangs(self) -> bool:
        """Whether some window of a sliding axis may reach outside the input."""
        return not surely(self.first(0) >= 0, self.last(self.after - 1) < self.before)

    def identity(self, dtypes: Sequence[DType]) -> list[Value]:
        """What the padding holds. A negative payload marks a maximum that has seen no tap."""
        numbers = [-0.0 if self.combiner == "sum" else dtypes[0].lowest, -1]
        return [self.b.constant(number, dtype) for number, dtype in zip(numbers, dtypes)]

    def weight(self, output: Dim, k: Dim) -> Value:
        assert self.tables and self.tables.weights
        return self.read(self.tables.weights, (output, k))

    def combine(
        self, output: Dim, k: Dim, state: Sequence[Value], tap: Sequence[Value]
    ) -> list[Value]:
        if self.combiner == "max":
            return [state[0].maximum(tap[0])]
        if self.combiner == "argmax":
            wins = (tap[0] > state[0]) | (state[1] < 0)
            wins = wins | tap[0].is_nan() if tap[0].dtype.is_float else wins
            return [self.b.select(wins, new, old) for new, old in zip(tap, state)]
        if self.tables and self.tables.weights:
            weight = self.weight(output, self._tap(k))
            # After its first tap PyTorch takes four at a time, and fuses only those left over.
            in_fours = (
                self.as_eager and not self.axis.taps and k <= (self.count(output) - 1) // 4 * 4
            )
            return self.b.branch(
                in_fours,
                lambda: [state[0] + tap[0] * weight],
                lambda: [self.b.multiply_add(tap[0], weight, state[0])],
            )
        return [state[0] + tap[0]]

    def finish(self, state: Sequence[Value]) -> list[Value]:
        if not (self.tables and self.tables.shift):
            return list(state)
        shift = self.read(self.tables.shift, ())
        half = self.b.constant(1, shift.dtype) << (shift - 1)
        return [((state[0] + half) >> shift).clamp(0, 255)]

    def reduced(
        self,
        source: Callable[[Shape], list[Value]],
        index: Shape,
        dtypes: Sequence[DType],
        lanes: int,
        is_padded: bool = False,
    ) -> list[Value]:
        """The output at `index`, by a loop over its taps. A padded source has all of them."""
        b, output = self.b, index[self.dim]

        def step(k: Dim, *state: Value) -> list[Value]:
            position = replaced(index, self.dim, self.position(output, k))
            return b.branch(
                self.tables is not None or is_padded or self.exists(output, k),
                lambda: self.combine(output, k, state, source(position)),
                lambda: list(state),
            )

        initial = [b.broadcast(value, lanes) for value in self.identity(dtypes)]
        return self.finish(b.fold(self.count(output), initial, step))


def axis_reductions(
    b: Builder, op: SeparableOp, indexing: Indexing, read: Callable[[SSAValue, Shape], Value]
) -> Iterator[AxisReduction]:
    before, after = indexing.shape(op.inputs[0]), indexing.shape(op.outputs[0])
    for axis, tables in op.axes_with_tables():
        limit = indexing.value(tables.limit) if tables else axis.taps
        sizes = before[axis.dim], after[axis.dim], limit
        yield AxisReduction(b, op.combiner.data, axis, tables, *sizes, read, op.ordered is not None)
