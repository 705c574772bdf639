"""Imports a trace together with those of the other sides of its branches, as one function."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import Block, Operation

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.dialects.context import LoomContext
from torchloom.dialects.functions import entry_function, nested_ops, own_blocks, returned
from torchloom.dialects.locations import short_place
from torchloom.dialects.torch_ops import AssertOp
from torchloom.frontend.pytorch.capture.findings import Branch, Findings
from torchloom.frontend.pytorch.importer.exported import Imported, import_trace
from torchloom.frontend.pytorch.importer.merging import are_same_kind, merge
from torchloom.frontend.pytorch.terms import Place
from torchloom.passes.contract import CheckContract
from torchloom.passes.dead_code import EliminateDeadCode
from torchloom.passes.decompose import Decompose
from torchloom.passes.idioms import RewriteIdioms
from torchloom.passes.refine_shapes import RefineShapes
from torchloom.runtime.calling import Calling
from torchloom.runtime.check_messages import ASSUMING, RECORDED_SIZE, REQUIRES, as_assumption

_BRANCH = "torchloom.branch"  # marks a check with the number of its branch, while traces are merged
_NESTED = "it lies within torch.cond or torch.while_loop; use torch.cond for it too"
_MOST_SHOWN = 3  # conditions in the warning for one line


def import_exported(program: ExportedProgram) -> tuple[ModuleOp, Calling]:
    tree = _Tree(program)
    module, calling, *_ = tree.merged(program, 0, ())
    function = entry_function(module)
    checks = tuple(tree.conditional_checks(function.body.block, ()))
    for op in nested_ops(function) if Findings.of(program).branches else ():
        op.attributes.pop(_BRANCH, None)
    advice = (*calling.advice, *tree.pin_warnings(calling.advice), *tree.warnings())
    return module, replace(calling, checks=checks, advice=advice)


def _all_traces(program: ExportedProgram) -> Iterator[ExportedProgram]:
    yield program
    for other in Findings.of(program).other_sides.values():
        yield from _all_traces(other)


def _varying_results(program: ExportedProgram) -> dict[int, Any]:
    """The results that are not the same constant in all traces, as `import_trace` takes them."""
    alike = (
        x for x in _all_traces(program) if Findings.of(x).result == Findings.of(program).result
    )
    outputs: Any = [x.graph.output_node().args[0] for x in alike]
    varying: dict[int, Any] = {}
    for n, values in enumerate(zip(*outputs) if len(outputs) > 1 else ()):
        examples = [x.meta.get("val") for x in values if isinstance(x, fx.Node)]
        tensors = [x for x in examples if isinstance(x, torch.Tensor)]
        if tensors and None in values and len(tensors) + values.count(None) == len(values):
            varying[n] = tensors[0]
        elif examples or len(set(map(repr, values))) > 1:
            varying[n] = None
    return varying


def _condition_in(check: AssertOp) -> str:
    return as_assumption(check.attribute_arguments()[0])


def _if(text: str, path: Sequence[str]) -> str:
    return f"{text} (if {' and '.join(path)})" if path else text


def _refusal(conditions: Collection[str], reason: str, place: Place | None) -> str:
    shown, more = list(conditions)[:_MOST_SHOWN], len(conditions) - _MOST_SHOWN
    listed = ", and ".join(shown) + f", and {more} more such hold" * (more > 0)
    return Diagnostic(f"calls are refused unless {listed}; {reason}", *place or ()).shown_as(
        "warning"
    )


class _Tree:
    """A `path` is the conditions, as text, of the branches with two sides that lead somewhere."""

    def __init__(self, root: ExportedProgram) -> None:
        self._varying = _varying_results(root)
        self._conditions: dict[Operation, tuple[int, str]] = {}  # for each `prim.If` that is ours
        self._omitted: dict[tuple[Place | None, str], dict[str, None]] = {}
        self._pins: dict[Place | None, dict[str, None]] = {}  # the conditions for each line

    def merged(self, program: ExportedProgram, start: int, path: Sequence[str]) -> Imported:
        """With the other sides of its branches from number `start` on."""
        findings, ours = Findings.of(program), import_trace(program, self._varying)
        if start:
            _verify(ours.module)
        for place, pin in () if findings.is_small else ours.pins:
            self._pins.setdefault(place, {})[_condition_in(pin)] = None
        checks = {n: ours.checks[x] for n, x in enumerate(findings.branches) if x in ours.checks}
        for n, check in checks.items():
            check.attributes[_BRANCH] = IntAttr(n)
        tests = {n: (x.operands[0], _condition_in(x)) for n, x in checks.items()}
        branches, others = findings.branches, {}
        for n in (n for n in tests if n >= start):
            other_path = (*path, f"not ({tests[n][1]})")
            if checks[n].parent_op() is not entry_function(ours.module):
                self._omitted.setdefault((branches[n].place, _NESTED), {})[tests[n][1]] = None
            elif other := self._other_side(ours, findings, branches[n], n, tests[n][1], path):
                others[n], path = other, (*other_path[:-1], tests[n][1])
        function = entry_function(ours.module)
        for n, other in reversed(others.items()):
            early = [condition for m, (condition, _) in tests.items() if m <= n]
            blocks = function.body.block, entry_function(other.module).body.block
            for branch in merge(*blocks, tests[n][0], early):
                self._conditions[branch] = n, tests[n][1]
            function.update_function_type()
            ours = ours._replace(calling=_for_both(ours.calling, other.calling))
        return ours

    def _other_side(
        self,
        ours: Imported,
        findings: Findings,
        branch: Branch,
        number: int,
        condition: str,
        path: Sequence[str],
    ) -> Imported | None:
        reason, omitted = findings.omitted.get(branch), self._omitted
        if (program := findings.other_sides.get(branch)) is not None:
            self._omitted = {key: dict(texts) for key, texts in omitted.items()}
            try:
                other = self.merged(program, number + 1, (*path, f"not ({condition})"))
                _require_same_signature(ours, other)
                return other
            except CompileError as error:
                reason = error.diagnostics[0].message
            except Exception as error:
                reason = f"internal error: {error!r}"
            self._omitted = omitted
            reason = None if Findings.of(program).is_small else reason
        if reason:
            omitted.setdefault((branch.place, reason), {})[_if(condition, path)] = None
        return None

    def warnings(self) -> Iterator[str]:
        for (place, reason), conditions in self._omitted.items():
            yield _refusal(
                conditions, f"the other side of this branch is left out: {reason}", place
            )

    def pin_warnings(self, given: Sequence[str]) -> Iterator[str]:
        """For the numbers that are fixed, unless one of the `given` warnings has told of it."""
        for place, conditions in self._pins.items():
            if not any(text.endswith(tuple(conditions)) for text in given):
                yield _refusal(conditions, "this line needs a plain number", place)

    def conditional_checks(self, block: Block, path: Sequence[tuple[int, str]]) -> Iterator[str]:
        """The assumptions of one side only, but not that it is the side which a call takes."""
        for op in block.ops:
            if op in self._conditions:
                number, text = self._conditions[op]
                for side, condition in zip(own_blocks(op), (text, f"not ({text})")):
                    yield from self.conditional_checks(side, (*path, (number, condition)))
            elif path and isinstance(op, AssertOp) and (place := short_place(op)):
                mark, message = op.attributes.get(_BRANCH), op.attribute_arguments()[0]
                is_settled = isinstance(mark, IntAttr) and mark.data in dict(path)
                is_models = message.startswith((ASSUMING, REQUIRES))
                if is_models and not is_settled and not message.startswith(RECORDED_SIZE):
                    yield f"{_if(_condition_in(op), [text for _, text in path])}, at {place}"


def _verify(module: ModuleOp) -> None:
    """A side that cannot be compiled must not stop the one that the examples take."""
    copy = module.clone()
    for step in (RewriteIdioms, RefineShapes, Decompose, EliminateDeadCode, CheckContract):
        step().apply(LoomContext(), copy)


def _require_same_signature(ours: Imported, theirs: Imported) -> None:
    a, b = ours.calling, theirs.calling
    f, g = (entry_function(x.module) for x in (ours, theirs))
    if (a.result, a.other_result) != (b.result, b.other_result):
        raise CompileError("its result has another structure")
    for x, y in zip(returned(f), returned(g)):
        if not are_same_kind(x.type, y.type):
            raise CompileError("it gives a result of another rank or type")
    takes_the_same = (a.parameters, f.function_type.inputs) == (
        b.parameters,
        g.function_type.inputs,
    )
    if not takes_the_same or not set(b.laid_out) <= set(a.laid_out):
        raise CompileError("it depends on the class or the layout of an argument")


def _for_both(a: Calling, b: Calling) -> Calling:
    """A size that one side pins can vary on the other."""
    advice = (x for x in a.advice if x in b.advice or ASSUMING not in x)
    return replace(a, ordered=tuple(dict.fromkeys(a.ordered + b.ordered)), advice=tuple(advice))
