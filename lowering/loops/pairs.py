"""Fixed-point filters on bytes, two taps at a time.

A *pair* is two neighbouring inputs along an axis, as the 16-bit halves of a word. One instruction
multiplies a vector of pairs by their weights, and adds the two products in each word.
"""

from dataclasses import dataclass
from typing import Any

from torchloom.dialects.formulas import round_up
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.taps import AxisReduction
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.elements import Stage
from torchloom.lowering.loops.memory import allocate_dense
from torchloom.lowering.loops.tiling import Span
from torchloom.shape_lib.dtypes import INT16, INT32, INT64
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.symbolic import Dim, Truth, choose, clamp, minimum, within


def paired(low: Value, high: Value) -> Value:
    return (low & 0xFFFF) | (high << 16)


def tap_weight(reduction: AxisReduction, output: Dim, k: Dim) -> Value:
    """Zero if `output` has no such tap."""
    weight = reduction.weight(output, clamp(k, 0, reduction.limit - 1))
    return reduction.b.select(within(k, reduction.count(output)), weight, 0)


def finished_pair(reduction: AxisReduction, even: Value, odd: Value) -> Value:
    """Two sums as a pair of bytes. Clamping both halves at once saves instructions."""
    b, shift = reduction.b, reduction.shift()
    halves = b.reinterpreted(paired(even >> shift, odd >> shift), INT16)
    return b.reinterpreted(halves.clamp(0, 255), INT32)


def pairs_of(stage: Stage, dim: int, inputs: Span) -> Stage:
    """For a `stage` of single inputs, one that takes the number of a pair along `dim`."""

    def pair(index: Shape) -> list[Value]:
        positions = (clamp(2 * index[dim] + n, inputs.start, inputs.last) for n in (0, 1))
        return [paired(*(stage(replaced(index, dim, at))[0] for at in positions))]

    return pair


def singles_of(pairs: Stage, dim: int) -> Stage:
    def single(index: Shape) -> list[Value]:
        [pair] = pairs(replaced(index, dim, index[dim] // 2))
        return [(pair >> index[dim] % 2 * 16) & 0xFFFF]

    return single


class PairedWeights:
    """The weights of an axis in pairs. Each output has `count` pairs, of which some may be zero.

    An input with a weight of zero is harmless in integers, so it may be any memory.
    """

    def __init__(self, reduction: AxisReduction, outputs: Span) -> None:
        self.b, self.reduction, self.outputs = reduction.b, reduction, outputs
        b = self.b

        def widest(n: Dim, most: Value) -> list[Value]:
            return [most.maximum(self.own_count(outputs.start + n))]

        self.count = b.index(b.fold(outputs.size, [b.constant(1, INT64)], widest)[0], 1)
        self._words = allocate_dense(b, (outputs.size, self.count), (0, 1), INT32)
        for n in b.each(outputs.size):
            output = outputs.start + n
            for pair in b.each(self.count):
                k = 2 * pair - reduction.first(output) % 2
                weights = (tap_weight(reduction, output, k + j) for j in (0, 1))
                self._words.store(b, (n, pair), paired(*weights))

    def first(self, output: Dim) -> Dim:
        """The number of the pair that holds the first tap."""
        return self.reduction.first(output) // 2

    def own_count(self, output: Dim) -> Dim:
        return self.reduction.last(output) // 2 - self.first(output) + 1

    def times(self, pairs: Value, output: Dim, n: Dim) -> Value:
        """The sum of the two products of each pair, as pair `n` of `output`."""
        weights = self._words.load(self.b, (output - self.outputs.start, n))
        return dot_of_pairs(self.b, pairs, weights)

    def reduced(self, pairs: Stage, index: Shape) -> list[Value]:
        """The output at `index`, for a pass across the rows."""
        b, dim = self.b, self.reduction.dim

        def add_pair(n: Dim, total: Value) -> list[Value]:
            [pair] = pairs(replaced(index, dim, self.first(index[dim]) + n))
            return [total + self.times(pair, index[dim], n)]

        initial = b.broadcast(self.reduction.identity()[0], b.lanes_in(*index))
        return self.reduction.finish(b.fold(self.own_count(index[dim]), [initial], add_pair))


def dot_of_pairs(b: Builder, pairs: Value, weights: Value) -> Value:
    if pairs.lanes == 1:
        return (pairs & 0xFFFF) * (weights << 16 >> 16) + (pairs >> 16) * (weights >> 16)
    # LLVM finds x86's one instruction in this form.
    x, y = (b.reinterpreted(word, INT16).to(INT32) for word in b.aligned([pairs, weights]))
    return b.part(x * y, range(0, x.lanes, 2)) + b.part(x * y, range(1, x.lanes, 2))


@dataclass(frozen=True)
class PickedTaps(AxisReduction):
    """An axis with a fixed number of taps, whose input is just those taps, if it `picks` them.

    A shrink then never computes the inputs that lie between the taps of two outputs.
    """

    source: AxisReduction
    picks: Truth

    @classmethod
    def of(cls, source: AxisReduction, picks: Truth) -> "PickedTaps":
        before = choose(picks, source.after * round_up(source.axis.taps, 2), source.before)
        own: dict[str, Any] = vars(source) | {"before": before}
        return cls(**own, source=source, picks=picks)

    @property
    def _step(self) -> Dim:
        return round_up(self.axis.taps, 2)

    def first(self, output: Dim) -> Dim:
        return choose(self.picks, output * self._step, self.source.first(output))

    def last(self, output: Dim) -> Dim:
        return choose(self.picks, (output + 1) * self._step - 1, self.source.last(output))

    def input_at(self, position: Dim) -> Dim:
        """Where one of the picked inputs is among all inputs."""
        output = minimum(position // self._step, self.after - 1)
        return choose(self.picks, self.source.position(output, position % self._step), position)
