"""Suppression on a GPU. Only the choice among 64 neighbouring boxes is left to a single thread.

Each round settles the next 64 boxes, and then every later box meets those that were kept. So the
memory is linear in the number of boxes, and the host never waits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from torchloom.dialects.loom import SuppressOp
from torchloom.dialects.plans import Suppress
from torchloom.lowering import expand
from torchloom.lowering.backends import backend_of
from torchloom.lowering.builder.overlaps import Rectangle
from torchloom.lowering.builder.regions import repeated
from torchloom.lowering.builder.tensors import Tensor
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import BOOL, FLOAT64, INT64
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, ceil_div, minimum

_ROUND = INT64.bits  # boxes, each of which has a bit in a word


@dataclass(frozen=True)
class SuppressInRounds(ModulePass):
    """For a GPU, rewrites each loom.suppress into rounds of two kernels."""

    name = "loom-suppress-in-rounds"

    def apply(self, ctx: Context, module: ModuleOp) -> None:
        if Suppress not in backend_of(module).schedules:
            expand.rebuild_where(module, lambda op: isinstance(op, SuppressOp), _in_rounds)


def _in_rounds(context: expand.Expansion, op: SuppressOp) -> Sequence[Tensor]:
    return _Rounds(context, op).results()


class _Rounds:
    """As in the op's plain meaning, each box has the room that its group has left, or 0.

    A round may take a box whose group is full. That only affects later boxes of the same group.
    """

    def __init__(self, context: expand.Expansion, op: SuppressOp) -> None:
        self.b, (self.boxes, self.groups) = context.b, map(context.tensor, op.streamed)
        self.threshold, self.limit = self.b.wrap(op.threshold), self.b.wrap(op.limit)
        self.words = Ranked(context.tensor(op.output).shape, INT64)
        self.last = self.words.shape[0] - 1

    def results(self) -> Sequence[Tensor]:
        b = self.b
        rivals = b.tabulate(self.words, self._rivals)

        def settle(number: Dim, room: Tensor) -> list[Tensor]:
            first = number * _ROUND
            kept = b.tabulate(Ranked((1,), INT64), lambda _: self._kept(first, room, rivals))
            return [b.tabulate(self.words, lambda n: self._room_after(first, kept[0], room[n], n))]

        rounds = ceil_div(self.last + 1, _ROUND)
        [room] = repeated(b, rounds, [b.full(self.words, self.limit)], settle)
        return [room.map(lambda left: left > 0, BOOL)]

    def _bit(self, place: Dim) -> Value:
        return self.b.constant(1, INT64) << self.b.value(place, INT64)

    def _overlaps(self, earlier: Dim, n: Dim) -> Value:
        pair = (Rectangle.of([self.boxes[at, k] for k in range(4)]) for at in (earlier, n))
        return next(pair).overlap(next(pair)).to(FLOAT64) > self.threshold

    def _follows(self, earlier: Dim, n: Dim) -> Value:
        return self.groups[earlier].eq(self.groups[n]) & self.b.value(earlier < n, BOOL)

    def _rivals(self, n: Dim) -> Value:
        """The boxes of its own round that would drop it."""
        b, first = self.b, n - n % _ROUND

        def meet(k: Dim, word: Value) -> list[Value]:
            other = minimum(first + k, n)
            is_rival = self._follows(other, n) & self._overlaps(other, n)
            return [b.select(is_rival, word | self._bit(k), word)]

        return b.fold(_ROUND, [b.constant(0, INT64)], meet)[0]

    def _kept(self, first: Dim, room: Tensor, rivals: Tensor) -> Value:
        """Bits beyond the last box mean nothing. No load depends on a choice, so they overlap."""
        b = self.b

        def choose(k: Dim, word: Value) -> list[Value]:
            n = minimum(first + k, self.last)
            stands = (room[n] > 0) & (rivals[n] & word).eq(0)
            return [b.select(stands, word | self._bit(k), word)]

        return b.fold(_ROUND, [b.constant(0, INT64)], choose)[0]

    def _room_after(self, first: Dim, kept: Value, room: Value, n: Dim) -> Value:
        b = self.b

        def meet(k: Dim, left: Value) -> list[Value]:
            other = minimum(first + k, n)

            def after() -> Value:
                less = b.select(self._overlaps(other, n), 0, left - 1)
                return b.select(self._follows(other, n), less, left)

            return [b.when((kept & self._bit(k)).ne(0), after, lambda: left)]

        # Equal groups are adjacent. So a later box has none in the round unless it has its last.
        shares = self.groups[minimum(first + _ROUND - 1, n)].eq(self.groups[n])
        is_open = (room > 0) & b.value(first < n, BOOL) & shares
        return b.when(is_open, lambda: b.fold(_ROUND, [room], meet)[0], lambda: room)
