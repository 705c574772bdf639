"""Steers one trace through the model's branches on sizes.

The examples decide a branch on an input's size. A size that depends on data has no example, so
the trace is told an answer, and its graph gets a check of that answer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.torch_internals import current_tracer, insist_on, metadata_assertion
from torchloom.base.torch_number_hooks import answering_on_data
from torchloom.base.torch_numbers import (
    examples_of_symbols,
    expression_of,
    limits_of_symbol,
    shapes_behind,
)
from torchloom.frontend.pytorch.capture.guards import Recording
from torchloom.frontend.pytorch.capture.symbolic_pools import define_on_numbers
from torchloom.frontend.pytorch.operators import ANSWER, op_name_of
from torchloom.frontend.pytorch.size_search import Space
from torchloom.frontend.pytorch.terms import Place

_MOST_ANSWERS = 32
_USUAL_SIZE = 100  # The first trace takes the sides that a size of about this would.
_ENDLESS = (
    f"the model branches more than {_MOST_ANSWERS} times on sizes that depend on data; "
    "for a loop over them, use torch.while_loop"
)

define_on_numbers(ANSWER, "SymBool holds, int number")


class Answer(NamedTuple):
    """What a trace was told at a branch on a size that depends on data."""

    value: bool
    is_forced: bool  # Earlier answers leave no other.
    place: Place | None
    after: int  # how many guards the trace had by then


@dataclass
class Route:
    """Which way a trace is to go, and then which way it went."""

    given: Sequence[bool] = ()  # the first answers
    # If so, a branch such as `height == 640` leaves the size dynamic on both of its sides.
    is_generic: bool = False
    # new code for the functions with an `if` whose sides are to be joined
    joined: Mapping[FunctionType, CodeType] = field(default_factory=dict)
    answers: list[Answer] = field(default_factory=list)
    # Export's complaint that the trace does not hold for all that a `Dim` allows.
    violation: Exception | None = None

    def again(self) -> "Route":
        return Route([answer.value for answer in self.answers], self.is_generic, self.joined)


@contextmanager
def steering(
    route: Route, recording: Recording, line: Callable[[], Place | None]
) -> Iterator[None]:
    told: list[Any] = []
    route.answers.clear()

    def answer(question: torch.SymBool) -> bool | None:
        if recording.within:
            return None
        if not recording.is_models_turn():
            # A fact would change the sizes of earlier results, so only an op in need learns it.
            for fact in told:
                insist_on(fact)
            return None
        tree, shapes = expression_of(question), shapes_behind(question)
        if tree.free_symbols & _elements_read():
            return None
        if (number := len(told)) == _MOST_ANSWERS:
            raise CompileError(Diagnostic(_ENDLESS, *line() or ()))
        usual, is_forced = _usual_answer(tree, list(map(expression_of, told)), shapes)
        value = route.given[number] if number < len(route.given) else usual
        route.answers.append(Answer(value, is_forced, line(), len(recording.guards)))
        told.append(question if value else torch.sym_not(question))
        check = getattr(torch.ops.torchloom, ANSWER)(told[-1], number)
        metadata_assertion(check, dtype=check.dtype)
        return value

    with answering_on_data(answer):
        yield


def _elements_read() -> set[Any]:
    """The symbols that stand for elements of tensors, and not for sizes."""
    reads = ("item", "_local_scalar_dense")
    numbers = (x.meta["val"] for x in current_tracer().graph.nodes if op_name_of(x.target) in reads)
    symbolic = (x for x in numbers if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool))
    return {symbol for x in symbolic for symbol in expression_of(x).free_symbols}


def _usual_answer(question: Any, facts: Sequence[Any], shapes: Any) -> tuple[bool, bool]:
    """The answer for a usual size that fits the facts, and whether no size gives the other."""
    examples = examples_of_symbols(shapes)
    symbols = question.free_symbols.union(*(fact.free_symbols for fact in facts))
    limits = {symbol: limits_of_symbol(symbol, shapes) for symbol in symbols}
    usual = {symbol: min(max(_USUAL_SIZE, low), high) for symbol, (low, high) in limits.items()}
    start = {symbol: int(examples.get(symbol, usual[symbol])) for symbol in symbols}
    space = Space(start, limits, [*facts, question])
    answers = space.satisfying([question])[space.satisfying(facts)]
    if not len(answers) or not space.can_compute(question):
        return True, False
    return bool(answers[0]), bool((answers == answers[0]).all())
