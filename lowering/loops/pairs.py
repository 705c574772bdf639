"""Fixed-point filters on bytes, two taps at a time.

A *pair* is two neighbouring inputs along an axis, as the 16-bit halves of a word. One instruction
multiplies a vector of pairs by their weights, and adds the two products in each word.
A wide weight has two *parts* of 16 bits, the low and the high. Each part has a sum of its own.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchloom.dialects.formulas import round_up
from torchloom.dialects.loom_axes import AxisKind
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


def _tap_weight(reduction: AxisReduction, output: Dim, k: Dim) -> Value:
    """Zero if `output` has no such tap."""
    weight = reduction.weight(output, clamp(k, 0, reduction.limit - 1))
    return reduction.b.select(within(k, reduction.count(output)), weight, 0)


def count_parts(reduction: AxisReduction) -> int:
    return 2 if reduction.axis.kind is AxisKind.WIDE_FIXED_POINT else 1


def weight_pairs(reduction: AxisReduction, output: Dim, k: Dim) -> list[Value]:
    """For each part, the weights of the taps `k` and `k + 1` as a pair."""
    weights = [_tap_weight(reduction, output, k + n) for n in (0, 1)]
    if count_parts(reduction) == 1:
        return [paired(*weights)]
    # The low part is signed, so the high one is rounded.
    return [paired(*weights), paired(*(weight + 0x8000 >> 16 for weight in weights))]


def weighted_sums(
    reduction: AxisReduction,
    count: Dim,
    lanes: Sequence[int],
    pairs: Callable[[Dim], Iterable[Value]],
    weights: Callable[[Dim, int], Value],
) -> list[Value]:
    """Sums of `count` terms, each with its `lanes`. `weights` takes a term's number and a part."""
    b, parts = reduction.b, count_parts(reduction)

    def add_term(n: Dim, *totals: Value) -> list[Value]:
        terms = ((pair, part) for pair in pairs(n) for part in range(parts))
        return [
            _add_high(b, x, pair, weights(n, 1)) if part else x + _dot(b, pair, weights(n, 0))
            for x, (pair, part) in zip(totals, terms)
        ]

    starts = [reduction.identity()[0], b.constant(0, INT32)][:parts]
    totals = b.fold(count, [b.broadcast(x, own) for own in lanes for x in starts], add_term)
    if parts == 1:
        return totals
    return [low + (high << 16) + (high & -0x10000) for low, high in zip(totals[::2], totals[1::2])]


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
        shape = (outputs.size, self.count, count_parts(reduction))
        self._words = allocate_dense(b, shape, (0, 1, 2), INT32)
        for n in b.each(outputs.size):
            output = outputs.start + n
            for pair in b.each(self.count):
                k = 2 * pair - reduction.first(output) % 2
                for part, word in enumerate(weight_pairs(reduction, output, k)):
                    self._words.store(b, (n, pair, part), word)

    def first(self, output: Dim) -> Dim:
        """The number of the pair that holds the first tap."""
        return self.reduction.first(output) // 2

    def own_count(self, output: Dim) -> Dim:
        return self.reduction.last(output) // 2 - self.first(output) + 1

    def at(self, output: Dim, n: Dim, part: int) -> Value:
        return self._words.load(self.b, (output - self.outputs.start, n, part))

    def reduced(self, pairs: Stage, index: Shape) -> list[Value]:
        """The output at `index`, for a pass across the rows."""
        dim, output = self.reduction.dim, index[self.reduction.dim]
        sums = weighted_sums(
            self.reduction,
            self.own_count(output),
            [self.b.lanes_in(*index)],
            lambda n: pairs(replaced(index, dim, self.first(output) + n)),
            partial(self.at, output),
        )
        return self.reduction.finish(sums)


def _dot(b: Builder, pairs: Value, weights: Value) -> Value:
    """The sum of the two products of each pair."""
    if pairs.lanes == 1:
        return (pairs & 0xFFFF) * (weights << 16 >> 16) + (pairs >> 16) * (weights >> 16)
    # LLVM finds x86's one instruction in this form.
    x, y = (b.reinterpreted(word, INT16).to(INT32) for word in b.aligned([pairs, weights]))
    return b.part(x * y, range(0, x.lanes, 2)) + b.part(x * y, range(1, x.lanes, 2))


def _add_high(b: Builder, sums: Value, pairs: Value, weights: Value) -> Value:
    """Only 16 bits of a high part's products count, so each half of a word holds a sum."""
    if pairs.lanes == 1:
        return sums + (_dot(b, pairs, weights) << 16)
    total, x, y = (b.reinterpreted(word, INT16) for word in b.aligned([sums, pairs, weights]))
    return b.reinterpreted(total + x * y, INT32)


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
