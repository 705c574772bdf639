"""What the loom ops mean for one element. Their expansions and their schedules both use this."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.ir import SSAValue

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.indexing import Indexing
from torchloom.dialects.loom import ConvolutionOp, SeparableOp
from torchloom.dialects.loom_axes import Axis, AxisKind, Tables
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import UINT8, DType
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import (
    Dim,
    Truth,
    choose,
    clamp,
    equal,
    maximum,
    negate,
    surely,
    within,
)

Read = Callable[[SSAValue, Shape], Value]

COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "replace": lambda old, new: new,
    "sum": Value.__add__,
    "product": Value.__mul__,
    "max": Value.maximum,
    "min": Value.minimum,
}


@dataclass(frozen=True)
class FilteredAxis:
    """One axis of a `loom.separable`, with its sizes."""

    axis: Axis
    tables: Tables | None
    weights: SSAValue | None
    before: Dim  # the input's size along the axis
    after: Dim
    limit: Dim  # the most taps that an output has

    @property
    def dim(self) -> int:
        return self.axis.dim


@dataclass(frozen=True)
class AxisReduction(FilteredAxis):
    """Builds the code that finds and combines the taps along one axis."""

    b: Builder
    read: Read
    combiner: str
    dtypes: Sequence[DType]  # of the op's results
    as_eager: bool  # whether each step must round as in PyTorch's AVX2 kernels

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
        if self.axis.kind is AxisKind.LOOKUP:
            return self.first(output)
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

    @property
    def widest_padding(self) -> Dim:
        """At least as many positions as the windows reach past either end of the input."""
        overhang = self.last(self.after - 1) + 1 - self.before
        return maximum(max(self.axis.extent, self.axis.padding), overhang)

    def identity(self) -> list[Value]:
        """The initial value, which padding holds too. A payload of -1 means no tap yet."""
        if self.tables and self.tables.shift:  # Starting from a half makes the shift round.
            return [self.b.constant(1, self.dtypes[0]) << (self.shift() - 1)]
        numbers = [-0.0 if self.combiner == "sum" else self.dtypes[0].lowest, -1]
        return [self.b.constant(number, dtype) for number, dtype in zip(numbers, self.dtypes)]

    def weight(self, output: Dim, k: Dim) -> Value:
        assert self.weights
        return self.read(self.weights, (output, k) if self.tables else (k,)).to(self.dtypes[0])

    def combine(
        self,
        output: Dim,
        k: Dim,
        state: Sequence[Value],
        tap: Sequence[Value],
        is_fused: bool | None = None,
    ) -> list[Value]:
        """`is_fused` saves a test, if the caller knows it for tap `k`."""
        if self.combiner == "copy":
            return list(tap)
        if self.combiner == "max":
            return [state[0].maximum(tap[0])]
        if self.combiner == "argmax":
            wins = (tap[0] > state[0]) | (state[1] < 0)
            wins = wins | tap[0].is_nan() if tap[0].dtype.is_float else wins
            return [self.b.select(wins, new, old) for new, old in zip(tap, state)]
        if self.weights:
            weight = self.weight(output, self._tap(k))
            unfused = self._unfused_taps(output)
            return self.b.branch(
                (unfused != 0 and k < unfused) if is_fused is None else not is_fused,
                lambda: [state[0] + tap[0] * weight],
                lambda: [self.b.multiply_add(tap[0], weight, state[0])],
            )
        return [state[0] + tap[0]]

    def finish(self, state: Sequence[Value]) -> list[Value]:
        if not (self.tables and self.tables.shift):
            return list(state)
        return [(state[0] >> self.shift()).clamp(0, 255)]

    def shift(self) -> Value:
        assert self.tables and self.tables.shift
        return self.read(self.tables.shift, ())

    def reduced(
        self,
        source: Callable[[Shape], list[Value]],
        indices: Sequence[Shape],
        lanes: int,
        is_padded: bool = False,
    ) -> list[list[Value]]:
        """The outputs at `indices`, by one loop over the taps. A padded source has all of them."""
        b, output = self.b, indices[0][self.dim]
        initial = [b.broadcast(value, lanes) for value in self.identity()]

        def split(state: Sequence[Value]) -> list[Sequence[Value]]:
            return [state[n : n + len(initial)] for n in range(0, len(state), len(initial))]

        def step(is_fused: bool, start: Dim, n: Dim, *state: Value) -> list[Value]:
            position = self.position(output, k := start + n)

            def combined() -> list[Value]:
                taps = (source(replaced(index, self.dim, position)) for index in indices)
                pairs = zip(split(state), taps)
                return [
                    x for own, tap in pairs for x in self.combine(output, k, own, tap, is_fused)
                ]

            exists = self.tables is not None or is_padded or self.exists(output, k)
            return b.branch(exists, combined, lambda: list(state))

        unfused = self._unfused_taps(output)
        state = b.fold(unfused, initial * len(indices), partial(step, False, 0))
        state = b.fold(self.count(output) - unfused, state, partial(step, True, unfused))
        return list(map(self.finish, split(state)))

    def _unfused_taps(self, output: Dim) -> Dim:
        """After its first tap PyTorch takes four at a time, and fuses only those left over."""
        if not (self.weights and self.as_eager and not self.axis.taps):
            return 0
        return maximum((self.count(output) - 1) // 4 * 4 + 1, 0)


def filtered_axes(op: SeparableOp, indexing: Indexing) -> Iterator[FilteredAxis]:
    before, after = indexing.shape(op.inputs[0]), indexing.shape(op.outputs[0])
    for axis, tables, weights in op.axes_with_tables():
        limit = indexing.value(tables.limit) if tables and tables.limit else axis.taps
        yield FilteredAxis(axis, tables, weights, before[axis.dim], after[axis.dim], limit)


def goes_forwards(op: SeparableOp, indexing: Indexing) -> Truth:
    """Whether the axes must be reduced first to last."""
    return negate(equal(indexing.value(op.tables[-1]), 0)) if op.reversible else False


def axis_reductions(
    b: Builder, op: SeparableOp, indexing: Indexing, read: Read
) -> list[AxisReduction]:
    dtypes, as_eager = list(map(dtype_of, op.res.types)), op.ordered is not None
    return [
        AxisReduction(
            **vars(axis),
            b=b,
            read=read,
            combiner=op.combiner.data,
            dtypes=dtypes,
            as_eager=as_eager,
        )
        for axis in filtered_axes(op, indexing)
    ]


def read_inputs(op: SeparableOp | ConvolutionOp, read: Read, index: Shape) -> list[Value]:
    """The elements of the op's inputs at `index`, converted to the types of its results."""
    first, *others = (read(x, index) for x in op.streamed)
    if op.unsigned:
        first = replace(first, dtype=UINT8)
    return [x.to(dtype_of(result.type)) for x, result in zip((first, *others), op.results)]
