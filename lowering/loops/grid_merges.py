"""Reductions whose terms may be shared out: how two partial results become one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue

from torchloom.dialects.builtin_types import dtype_of
from torchloom.dialects.dataflow import producer
from torchloom.dialects.indexing import Indexing, reduced_loops
from torchloom.dialects.upstream import predicate_of
from torchloom.lowering.builder.control import Builder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.reductions import Step, combined, combiners, neutral_state
from torchloom.shape_lib.dtypes import BOOL
from torchloom.shape_lib.indices import ravel
from torchloom.shape_lib.symbolic import Dim

State = Sequence[Value]


@dataclass(frozen=True)
class Combination:
    """Sums, products and extremes."""

    ops: Sequence[Operation]

    def neutral(self, b: Builder, initial: State) -> list[Value]:
        return neutral_state(b, self.ops, initial)

    def merged(self, b: Builder, one: State, other: State) -> list[Value]:
        return [combined(b, *parts) for parts in zip(self.ops, one, other)]

    def with_term(self, b: Builder, step: Step, at: Dim, state: State, _: State) -> list[Value]:
        return step(at, state)


@dataclass(frozen=True)
class Selection:
    """An extreme and its position. The first tie or NaN wins."""

    is_no_better: Any  # the op that compares a value with the best

    def neutral(self, b: Builder, initial: State) -> list[Value]:
        return list(initial)

    def merged(self, b: Builder, one: State, other: State) -> list[Value]:
        def stays(earlier: Value, later: Value) -> Value:
            test, pair = self.is_no_better, b.aligned([later, earlier])
            holds = b.emit(test.name, pair, BOOL, pair[0].lanes, **test.properties)
            return holds | earlier.is_nan()

        is_first = one[1] < other[1]
        wins = (is_first & stays(one[0], other[0])) | ~(is_first | stays(other[0], one[0]))
        return [b.select(wins, *pair) for pair in zip(one, other)]

    def with_term(
        self, b: Builder, step: Step, at: Dim, state: State, neutral: State
    ) -> list[Value]:
        """The op's own step would need the terms in the order of their positions."""
        return self.merged(b, state, step(at, neutral))


Merger = Combination | Selection


def merger_of(op: GenericOp, indexing: Indexing) -> Merger | None:
    if any(dtype.widened is not dtype for dtype in map(dtype_of, op.result_types)):
        return None
    if (ops := combiners(op)) is not None:
        return Combination(ops)
    return _selection(op, indexing) if len(op.results) == 2 else None


def _operands(x: SSAValue, *names: str) -> Sequence[SSAValue]:
    op = producer(x)
    return op.operands if op is not None and op.name.startswith(names) else ()


def _selection(op: GenericOp, indexing: Indexing) -> Selection | None:
    """Matches `stays = value <= best or isnan(best)`, or `>=`, with positions in order."""
    block: Any = op.body.block
    best, position = block.args[-2:]
    choices = [_operands(x, "arith.select") for x in block.last_op.operands]
    if not all(choices) or not all(x.has_one_use() for x in (position, *block.last_op.operands)):
        return None
    (stays, kept, value), (also_stays, kept_position, own) = choices
    tests: list[Any] = [x.owner for x in _operands(stays, "arith.ori") if _operands(x, "arith.cmp")]
    if (also_stays, kept, kept_position) != (stays, best, position) or len(tests) != 2:
        return None
    comparison, is_nan = tests
    if (*comparison.operands, *is_nan.operands) != (value, best, best, best):
        return None
    is_plain = predicate_of(comparison) in ("ole", "oge", "sle", "sge", "ule", "uge")
    is_plain &= comparison.name == "arith.cmpi" or predicate_of(comparison).startswith("o")
    if not is_plain or predicate_of(is_nan) not in ("une", "ne") or best.uses.get_length() != 4:
        return None
    loops, extents, reduced = indexing.loop_index(op), indexing.extents(op), reduced_loops(op)
    number = ravel([loops[n] for n in reduced], [extents[n] for n in reduced])
    counts = [indexing.value(x) for x in _operands(own, "arith.index_cast")] == [number]
    first: Any = [producer(x) for x in _operands(op.outputs[1], "linalg.fill")[:1]]
    from_zero = first and getattr(first[0], "name", "") == "arith.constant"
    return Selection(comparison) if counts and from_zero and not first[0].value.value.data else None
