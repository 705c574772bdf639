"""Traces both sides of a simple `if` on the inputs' sizes, and joins the variables that they set.

So a network with many such branches needs one trace, where it has thousands of paths. Whatever
is in doubt raises `NotJoinedError`. The branch then gets a trace for each side, like any other.
"""

import dis
import math
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import reduce
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import fx

from torchloom.base.torch_internals import current_shapes, current_tracer
from torchloom.base.torch_number_hooks import answering_branches
from torchloom.base.torch_numbers import depends_on_data, examples_of_symbols, expression_of
from torchloom.frontend.pytorch.aliases import storages, storages_in, written_by
from torchloom.frontend.pytorch.capture.conversions import functions_with
from torchloom.frontend.pytorch.capture.guards import Guard, Recording
from torchloom.frontend.pytorch.capture.joined_values import NotJoinedError, Sides
from torchloom.frontend.pytorch.capture.simple_ifs import with_hook
from torchloom.frontend.pytorch.capture.stand_ins import is_python_subclass
from torchloom.frontend.pytorch.operators import BRANCHING
from torchloom.frontend.pytorch.size_search import Space
from torchloom.frontend.pytorch.terms import Place

_MOST_OUTCOMES = 16  # of one test, such as `a > 0 or b > 0`
_WITHOUT_TENSORS = ("numpy", "mpmath")  # We call these ourselves during a trace.
_SIZES = torch.SymInt, torch.SymFloat, torch.Size, int, float


class Joins:
    """Those of one trace. `codes` has the rewritten code for each function."""

    def __init__(self, codes: Mapping[FunctionType, CodeType]) -> None:
        self._codes, self._thread = codes, threading.get_ident()
        self.recording: Recording | None = None
        self.open: list[Join] = []
        # For each that had two sides: its place, its first node, and the memory that it touched.
        self.made: list[tuple[Place, fx.Node, set[Any]]] = []

    @contextmanager
    def in_place(self) -> Iterator[None]:
        saved = {function: function.__code__ for function in self._codes}
        try:
            for function, code in self._codes.items():
                function.__code__ = with_hook(code, self)
            yield
        finally:
            for function, code in saved.items():
                function.__code__ = code

    @contextmanager
    def joining(self, recording: Recording, ran: Mapping[CodeType, Any]) -> Iterator[None]:
        """For while the model runs. Afterwards, `ran` has its functions."""
        self.recording, graph = recording, current_tracer().graph
        try:
            with answering_branches(self._answer) if self._codes else nullcontext():
                yield
        finally:
            self.recording = None
        if self.open:
            raise NotJoinedError("the model caught an error")
        if self.made and compare_identity(ran):
            raise NotJoinedError("the model may ask whether it got its own tensor back")
        for place, first, memory in self.made:
            # A side may give a view or a copy, and a write would tell them apart.
            if any(storages(*written_by(x)) & memory for x in graph.nodes if x > first):
                self.open.append(Join(self, place))
                raise NotJoinedError("the model writes to its tensors")

    def _answer(self, question: torch.SymBool) -> bool | None:
        return self.open[-1].answer(question) if self.open else None

    def begin(self, place: Place) -> "Join":
        """Other threads run the same code, and so may a subgraph. They take one side as usual."""
        recording = self.recording if threading.get_ident() == self._thread else None
        if not (recording and recording.is_models_turn() and current_shapes()):
            return Join(None, place)
        self.open.append(Join(self, place))
        return self.open[-1]

    def space(self, condition: Any) -> tuple[Space, Any]:
        """Sizes to try, and which of them a call may have so far."""
        assert self.recording
        facts = [x.fact | x.unless for x in self.recording.guards]
        start = {x: int(n) for x, n in examples_of_symbols(current_shapes()).items()}
        space = Space(start, dict.fromkeys(start, (1, math.inf)), [condition])
        return space, space.satisfying([*facts, *self.recording.within])


class Join:
    """One run of a rewritten `if`. `simple_ifs.py` shows how it is called."""

    def __init__(self, joins: Joins | None, place: Place) -> None:
        self._joins, self.place = joins, place
        self.values: dict[str, Any] = {}
        self._names: Sequence[str] = ()
        self._kept: list[dict[str, Any]] = []
        # The test runs once for each way to answer its questions.
        self._untried: list[list[bool]] = [[]]
        self._answers: list[bool] | None = None
        self._facts: list[Any] = []
        self._outcomes: list[tuple[bool, list[Any]]] = []
        self._is_repeated = joins is not None

    def is_asking(self) -> bool:
        if len(self._outcomes) > _MOST_OUTCOMES:
            raise NotJoinedError("the test has too many parts")
        self._answers, self._facts = self._untried.pop() if self._untried else None, []
        return self._answers is not None

    def answer(self, question: torch.SymBool) -> bool | None:
        assert self._joins and self._joins.recording
        if self._answers is None or not self._joins.recording.is_models_turn():
            return None
        if depends_on_data(question):
            raise NotJoinedError("the test depends on data")
        if len(self._facts) == len(self._answers):
            self._untried.append([*self._answers, False])
            self._answers.append(True)
        value = self._answers[len(self._facts)]
        self._facts.append(question if value else torch.sym_not(question))
        return value

    def tell(self, outcome: bool) -> None:
        self._outcomes.append((outcome, self._facts))

    def pure(self, function: Any) -> Any:
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        is_op = isinstance(function, BuiltinFunctionType) and hasattr(torch.ops.aten, name)
        modules = (F, math, torch) if is_op or name.startswith("sym_") else (F, math)
        is_known = any(getattr(module, name, None) is function for module in modules)
        is_method = isinstance(owner, torch.Tensor) and not is_python_subclass(type(owner))
        if self._is_repeated and not (is_known or is_method or isinstance(owner, _SIZES)):
            raise NotJoinedError("it calls a function that may have effects")
        return function

    def keep(self, variables: Mapping[str, Any]) -> None:
        self._kept.append({name: variables[name] for name in self._names if name in variables})

    def sides(
        self, variables: Mapping[str, Any], names: Sequence[str], needed: Sequence[str]
    ) -> Iterator[bool]:
        """The sides set the `names`. Those that are `needed` may be read afterwards."""
        self._names = names
        self.keep(variables)
        self.values = self._kept.pop()
        outcomes = {outcome for outcome, _ in self._outcomes}
        if len(outcomes) == 1:
            self._is_repeated = bool(self._joins and self._joins.recording.within)  # type: ignore[union-attr]
            yield outcomes.pop()
            self.values = self._kept.pop()
        else:
            yield from self._both_sides()
            if not self.values.keys() >= set(needed):
                raise NotJoinedError("its sides give a variable values of different kinds")
        if self._joins:
            self._joins.open.pop()

    def _both_sides(self) -> Iterator[bool]:
        assert self._joins and self._joins.recording
        recording = self._joins.recording
        paths = (reduce(operator.and_, facts) for outcome, facts in self._outcomes if outcome)
        condition = reduce(operator.or_, paths)
        tree, graph = expression_of(condition), current_tracer().graph
        first, known = _last_node(graph), len(recording.guards)
        space, is_possible = self._joins.space(tree)
        mark = getattr(torch.ops.torchloom, BRANCHING)(condition)
        nodes: list[list[fx.Node]] = []
        divisions = len(recording.divisors)
        for side in (True, False):
            start = _last_node(graph)
            recording.within.append(tree if side else ~tree)
            yield side
            recording.within.pop()
            nodes.append(list(_nodes_after(start)))

        if len(recording.divisors) > divisions:  # Numbers are computed whichever side is taken.
            raise NotJoinedError("a side divides by a size")

        def assume(fact: Any) -> None:
            if (fact := recording.conditional(fact)) != sympy.true:
                recording.guards.append(Guard(fact, self.place, is_proof=True))

        sides = Sides(condition, mark, space, is_possible, nodes, assume)
        sides.require(guard.fact for guard in recording.guards[known:])
        self.values = sides.joined(*self._kept)
        touched = [x for side in nodes for node in side for x in (node, *node.all_input_nodes)]
        memory = storages(*touched) | storages_in([self._kept, self.values])
        self._joins.made.append((self.place, first, memory))


def compare_identity(functions: Mapping[CodeType, Any]) -> bool:
    """Whether one may ask if two tensors are the same. `functions` gives the globals of each.

    A joined tensor is a new one, even where its side left it alone.
    """
    return any(
        _has_identity_test(code, variables)
        for code, variables in list(functions.items())
        if variables.get("__name__", "").partition(".")[0] not in _WITHOUT_TENSORS
    )


def _has_identity_test(code: CodeType, variables: Any) -> bool:
    """`id`, or an `is` whose right side is no constant, no global and no enclosed function."""
    if code.co_filename == "<string>" and code.co_name.startswith("__"):
        return False  # a method that `dataclass` wrote
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    if any((x.opname, x.argval) == ("LOAD_GLOBAL", "id") for x in steps):
        return True
    operands = (
        x for x, y in pairwise(x for x in steps if x.opname != "LOAD_ATTR") if y.opname == "IS_OP"
    )
    return not all(
        x.opname in ("LOAD_CONST", "LOAD_GLOBAL")
        or (x.opname == "LOAD_DEREF" and _encloses_function(code, variables, x.argval))
        for x in operands
    )


def _encloses_function(code: CodeType, variables: Any, name: str) -> bool:
    if name not in code.co_freevars:
        return False
    closures = [x.__closure__ or () for x in functions_with(code, variables)]
    with suppress(ValueError):  # A cell is empty.
        values = [cells[code.co_freevars.index(name)].cell_contents for cells in closures]
        return bool(values) and all(isinstance(x, FunctionType | type) for x in values)
    return False


def _last_node(graph: fx.Graph) -> fx.Node:
    last: fx.Node = next(iter(reversed(graph.nodes)))
    return last


def _nodes_after(node: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next).op != "root":
        yield node
