"""Traces a model again for the other side of each branch on sizes, as far as a budget allows.

The traces form a tree. Each is a whole program with all its checks, so it gives eager's answer or
refuses. Which of them a call runs therefore cannot make an answer wrong.
"""

import dis
import heapq
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from torchloom.base.errors import CompileError
from torchloom.base.torch_internals import python_assertion, pytree
from torchloom.base.torch_numbers import dynamic_range, replaced_symbols
from torchloom.frontend.pytorch.capture.arguments import Arguments
from torchloom.frontend.pytorch.capture.conversions import functions_with
from torchloom.frontend.pytorch.capture.failures import explain
from torchloom.frontend.pytorch.capture.findings import Findings
from torchloom.frontend.pytorch.capture.guards import is_about_small_sizes
from torchloom.frontend.pytorch.capture.joins import compare_identity
from torchloom.frontend.pytorch.capture.other_examples import OtherExamples
from torchloom.frontend.pytorch.capture.routes import Route
from torchloom.frontend.pytorch.capture.simple_ifs import joined_code
from torchloom.frontend.pytorch.capture.tracing import Trace, is_models_own
from torchloom.frontend.pytorch.terms import Place

Export = Callable[[Arguments, Trace], ExportedProgram]

# The further traces may have this many nodes in all, within these limits on their number.
_NODES, _FEWEST_TRACES, _MOST_TRACES = 10_000, 4, 64
_FEWEST_ON_DATA = 32  # A caller cannot avoid those sides.
_MOST_TURNS = 4  # at one line. A `while` on sizes has no last side, and its formulas keep growing.
_TOO_MANY = "the model has too many paths to trace them all"


class _Side(NamedTuple):
    """The side of a branch that `program` did not take, and how to get there."""

    program: ExportedProgram
    number: int  # among the program's branches
    arguments: Arguments
    answers: list[bool]
    is_small: bool = False
    distance: float = 0  # of its sizes from those of the user's examples
    turns: tuple[Place | None, ...] = ()  # the branches on the inputs' sizes that were flipped


def with_other_sides(export: Export, arguments: Arguments, trace: Trace) -> ExportedProgram:
    """The trace for the examples. Its findings lead to the others."""
    first, failure = None, None
    try:
        first = _avoiding_errors(export, arguments, trace)
        failure = trace.route.violation
    except Exception as error:
        failure = trace.route.violation or error
        if not (trace.is_finished and _fixes_sizes(trace)):
            raise failure from None
    root, like = _joined(export, arguments, trace) or (first, trace)
    if like is trace and _fixes_sizes(trace):
        try:
            root = _quietly(export, arguments, _like(trace, trace.route.again().given))
        except Exception:
            root = None
    if root is not None:
        _Explorer(export, root, arguments, like).run()
        if Findings.of(root).other_sides or like is not trace:
            return root
    if failure or first is None:
        raise failure or AssertionError
    if root is not None and root is not first:
        _copy_omissions(Findings.of(root), Findings.of(first))
    return first


def _joined(
    export: Export, arguments: Arguments, first: Trace
) -> tuple[ExportedProgram, Trace] | None:
    """A trace that runs both sides of the simple `if`s, if there are any."""
    guards = [x for x in first.findings.guards if x.is_branch and not is_about_small_sizes(x.fact)]
    places = {x.place for x in guards if x.place}
    if places and (arguments.has_autograd or compare_identity(first.codes)):
        return None  # A choice between two sides has no gradient.
    while codes := _rewritten(first, places):
        trace = _like(first, [])
        trace.route.joined = codes
        try:
            program = _quietly(export, arguments, trace)
            return (program, trace) if trace.joins.made else None
        except Exception:
            if not trace.joins.open or trace.joins.open[-1].place not in places:
                break
            places.remove(trace.joins.open[-1].place)
    return None


def _rewritten(trace: Trace, places: set[Place]) -> dict[FunctionType, CodeType]:
    if not places:
        return {}

    def lines_in(code: CodeType) -> set[int]:
        lines = {line for file, line in places if file == code.co_filename}
        return lines and lines.intersection(line for _, _, line in code.co_lines())

    # A function that converts sizes ran with other code than it has now.
    originals = {x.__code__: x.__globals__ for x in trace.plan.functions}
    return {
        function: new
        for code, variables in {**trace.codes, **originals}.items()
        if (lines := lines_in(code)) and (new := joined_code(code, variables, lines))
        for function in functions_with(code, variables)
    }


def _like(trace: Trace, answers: Sequence[bool]) -> Trace:
    return Trace(trace.names, route=Route(answers, True, trace.route.joined), plan=trace.plan)


def _fixes_sizes(trace: Trace) -> bool:
    """Whether a branch such as `height == width` made the trace forget one of its sizes."""
    equations = [x.fact for x in trace.findings.guards if x.is_branch and x.fact.is_Equality]
    return any(fact.free_symbols & replaced_symbols(trace.shapes) for fact in equations)


def _copy_omissions(source: Findings, target: Findings) -> None:
    facts = {source.guards[x.number].fact: x for x in source.omitted if not x.is_on_data}
    for branch in target.branches:
        same = branch if branch.is_on_data else facts.get(target.guards[branch.number].fact)
        if same in source.omitted:
            target.omitted[branch] = source.omitted[same]


def _is_raised_by_model(error: BaseException) -> bool:
    """Whether it comes from a `raise` or an assertion, so that eager would fail there too."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or isinstance(error, CompileError):
        return False
    code = last.tb_frame.f_code
    is_raise = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and (is_models_own(code.co_filename) or code is python_assertion.__code__)


def _avoiding_errors(export: Export, arguments: Arguments, trace: Trace) -> ExportedProgram:
    """Takes back the last answer if the model raises after it, as in `assert len(boxes) < 10`."""
    while True:
        try:
            return export(arguments, trace)
        except Exception as error:
            route = trace.route
            free = [n for n, x in enumerate(route.answers) if not x.is_forced]
            if not (free and free[-1] >= len(route.given) and _is_raised_by_model(error)):
                raise
            *earlier, last = (x.value for x in route.answers[: free[-1] + 1])
            trace.route = replace(route, given=[*earlier, not last])


def _quietly(export: Export, arguments: Arguments, trace: Trace) -> ExportedProgram:
    """A trace for one side of a branch, which may well fix a size that is meant to be dynamic."""

    def relaxed(dim: Any) -> Any:
        limits = dynamic_range(dim)
        return torch.export.Dim.AUTO(*limits) if limits else dim

    shapes = pytree.tree_map(relaxed, arguments.dynamic_shapes)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _avoiding_errors(export, arguments._replace(dynamic_shapes=shapes), trace)
    except Exception as error:
        if isinstance(error, CompileError) or _is_raised_by_model(error):
            raise
        raise CompileError(explain(error, trace)) from error


class _Explorer:
    def __init__(
        self, export: Export, root: ExportedProgram, arguments: Arguments, trace: Trace
    ) -> None:
        self._export, self._trace = export, trace
        self._budget = max(_NODES // len(root.graph.nodes), _FEWEST_TRACES)
        self._traces = 0
        self._waiting: list[tuple[int, float, int, _Side]] = []
        self._serials = itertools.count()
        self._add_sides(root, _Side(root, -1, arguments, []))

    def run(self) -> None:
        while self._waiting:
            side = heapq.heappop(self._waiting)[-1]
            findings = Findings.of(side.program)
            branch = findings.branches[side.number]
            trace = _like(self._trace, side.answers)
            budget = max(self._budget, _FEWEST_ON_DATA * branch.is_on_data)
            try:
                is_endless = side.turns.count(branch.place) > _MOST_TURNS
                if is_endless or self._traces >= min(budget, _MOST_TRACES):
                    raise CompileError(_TOO_MANY)
                self._traces += 1
                other = self._traced(side, trace)
            except CompileError as error:
                if not side.is_small:
                    findings.omitted[branch] = error.diagnostics[0].message
                continue
            if other is not None:
                findings.other_sides[branch], Findings.of(other).is_small = other, side.is_small
                self._add_sides(other, side)

    def _traced(self, side: _Side, trace: Trace) -> ExportedProgram | None:
        """None if eager fails too: the model raises, or an op before the branch does."""
        try:
            other = _quietly(self._export, side.arguments, trace)
        except CompileError:
            passed = sum(x.is_branch for x in trace.findings.guards) + len(trace.route.answers)
            if passed > side.number or trace.joins.open:
                raise
            return None
        except Exception:
            return None
        ours, theirs = (Findings.of(x).branches[: side.number + 1] for x in (side.program, other))
        if [(x.is_on_data, x.place) for x in ours] != [(x.is_on_data, x.place) for x in theirs]:
            raise CompileError("no example was found that leads there")
        return other

    def _add_sides(self, program: ExportedProgram, origin: _Side) -> None:
        """Those on data come first, and then those of the sizes nearest to the user's examples."""
        findings, examples = Findings.of(program), None
        branches, start = findings.branches, origin.number + 1
        for number, branch in enumerate(branches[start:], start):
            earlier = (findings.answers[x.number] for x in branches[:number] if x.is_on_data)
            answers = [x.value for x in earlier]
            side = origin._replace(program=program, number=number, answers=answers)
            if branch.is_on_data:
                if (answer := findings.answers[branch.number]).is_forced:
                    continue
                answers.append(not answer.value)
            else:
                examples = examples or OtherExamples(program, origin.arguments)
                try:
                    example = examples.flipping(branch.number)
                except CompileError as error:
                    example, findings.omitted[branch] = None, error.diagnostics[0].message
                if example is None:
                    continue
                side = side._replace(
                    arguments=example.arguments,
                    is_small=origin.is_small or example.is_small,
                    distance=origin.distance + example.distance,
                    turns=(*origin.turns, branch.place),
                )
            urgency = 2 * side.is_small + (not branch.is_on_data)
            heapq.heappush(self._waiting, (urgency, side.distance, next(self._serials), side))
