"""What a call's sizes must satisfy, in the user's names: export's ranges, and the guards."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import sympy
from torch.export import ExportedProgram

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.base.torch_numbers import expression_of, symbol_of
from torchloom.frontend.pytorch.capture.findings import Findings
from torchloom.frontend.pytorch.capture.guards import may_be_zero
from torchloom.frontend.pytorch.layouts import hint
from torchloom.frontend.pytorch.size_expressions import (
    UnknownTermError,
    combined,
    from_python,
    from_sympy,
)
from torchloom.frontend.pytorch.terms import Place
from torchloom.runtime.check_messages import ASSUMING, RECORDED_SIZE
from torchloom.shape_lib.symbolic import (
    Cond,
    Dim,
    NotConstantError,
    Symbol,
    Truth,
    all_of,
    any_of,
    equal,
    negate,
    substitute,
    symbols_of,
)


class InputSize(NamedTuple):
    """A dynamic size of an argument, or an argument that is a dynamic integer."""

    argument: str
    size: Dim
    example: Any  # export's `SymInt`


class Assumption(NamedTuple):
    condition: Truth
    message: str
    place: Place | None = None
    guard: int | None = None  # its number, if it is one


class Assumptions:
    """`symbols` maps export's symbols to the inputs' sizes, which may have a form like `2*k`."""

    def __init__(self, program: ExportedProgram, sizes: Sequence[InputSize]) -> None:
        self._program, self._sizes = program, sizes
        self._branches: list[Assumption] = []
        self.waiver: Truth = False
        self._roots: dict[Any, Dim] = {}
        forms = [(x.size, expression_of(x.example)) for x in sizes]
        for size, form in sorted(forms, key=lambda pair: not pair[1].is_Symbol):
            if len(form.free_symbols) == 1 and form.is_polynomial():
                [root], (scale, *constants) = form.free_symbols, sympy.Poly(form).all_coeffs()
                if len(constants) == 1:
                    self._roots.setdefault(root, (size - int(constants[0])) // int(scale))
        own = {symbol_of(x.example): x.size for x in sizes}
        self.symbols = {s: size for s, size in own.items() if s.is_Symbol} | self._roots
        self.symbols |= {may_be_zero(symbol): size for symbol, size in self.symbols.items()}

    def add_guards(self, findings: Findings, inputs: Mapping[str, Any]) -> None:
        """`inputs` has the arguments by the names that a file's guards have for them."""
        with suppress(UnknownTermError, NotConstantError):
            term = from_sympy(findings.waiver, self.symbols)
            self.waiver = all_of(term.value, term.is_defined)
        waived = set()
        for fact in findings.layout_questions:
            with suppress(UnknownTermError):
                waived |= _spellings(from_sympy(fact, self.symbols).value)
        forms = ((x.size, expression_of(x.example)) for x in self._sizes if waived)
        tied = {
            n: from_sympy(form, self.symbols).value for n, form in forms if isinstance(n, Symbol)
        }
        for number, (fact, place, unless, _, is_proof, _) in enumerate(findings.guards):
            try:
                is_text = isinstance(fact, ast.expr)
                term = from_python(fact, inputs) if is_text else from_sympy(fact, self.symbols)
                if unless != sympy.false:
                    term = combined("Or", term, from_sympy(unless, self.symbols))
            except (UnknownTermError, NotConstantError) as error:
                message = (
                    f"cannot check what the model assumes of its sizes, which involves {error}"
                )
                raise CompileError(Diagnostic(message, *place or ())) from error
            if not (is_text and substitute(term.value, tied) in waived):
                condition = any_of(all_of(term.value, term.is_defined), self.waiver)
                start = f"{RECORDED_SIZE}a branch has " if is_proof else ASSUMING
                self._branches.append(Assumption(condition, start + term.text, place, number))

    def __iter__(self) -> Iterator[Assumption]:
        """Each assumption once. Branches come before the ranges they imply, as they have a line."""
        seen: set[Truth] = {True}
        for assumption in (*self._branches, *self._ranges()):
            if (condition := assumption.condition) not in seen:
                yield assumption
                seen |= _spellings(condition)

    def _ranges(self) -> Iterator[Assumption]:
        """Each size's range, and its relation to others."""
        for _, size, example in self._sizes:
            form = expression_of(example)
            if (limits := self._program.range_constraints.get(form)) is not None:
                # Export gives 2 as the least size only because it never looks at 0 and 1.
                if limits.lower.is_Integer and limits.lower > 2:
                    yield Assumption(
                        size >= int(limits.lower), f"{size} must be at least {limits.lower}"
                    )
                if limits.upper.is_Integer:
                    yield Assumption(
                        size <= int(limits.upper), f"{size} must be at most {limits.upper}"
                    )
            expected = from_sympy(form, self.symbols).value
            rule = f"equal {expected}"
            if size in symbols_of(expected):
                general = from_sympy(form, dict.fromkeys(form.free_symbols, Symbol("k")))
                rule = f"be {general.text} for some k"
            yield Assumption(equal(size, expected), f"{size} must {rule}")

    def pinned(self) -> Iterator[str]:
        """A warning for each branch that keeps sizes within a tenth of the example's."""
        examples = {x.size: hint(x.example) for x in self._sizes if isinstance(x.size, Symbol)}
        culprits: dict[Assumption, list[str]] = {}
        for argument, size, example in self._sizes:
            if not isinstance(size, Symbol):
                continue
            # Sizes of other arguments, such as their batch, may be bound to change along with it.
            shared = expression_of(example).free_symbols
            tied = [x for x in self._sizes if x.argument != argument]
            tied = [x for x in tied if expression_of(x.example).free_symbols & shared]
            branches = [branch for branch in self._branches if size in symbols_of(branch.condition)]
            calls = (
                examples | {size: n} | {x.size: n for x in tied if isinstance(x.size, Symbol)}
                for n in _other_sizes(examples[size])
            )
            failures = []
            for call in calls if branches else ():
                failed = [b for b in branches if substitute(b.condition, call) is not True]
                if not failed:
                    break
                failures += failed
            else:
                if failures:
                    culprits.setdefault(max(branches, key=failures.count), []).append(str(size))
        for (_, message, place, _), names in culprits.items():
            warning = (
                f"{' and '.join(names)} can hardly vary, though asked to be dynamic: {message}"
            )
            yield Diagnostic(warning, *place or ()).shown_as("warning")


def _spellings(condition: Truth) -> set[Truth]:
    """The equivalent forms of a condition: an equation may be written either way round."""
    if isinstance(condition, Cond) and condition.op == "not":
        return set(map(negate, _spellings(condition.args[0])))
    is_equation = isinstance(condition, Cond) and condition.op == "eq"
    return {condition, equal(0, condition.args[0]) if is_equation else condition}  # type: ignore[union-attr]


def _other_sizes(example: int) -> list[int]:
    """Sizes to try: multiples, and runs of 128 that meet any usual condition on a remainder."""
    above, below = example + example // 10 + 1, example - example // 10 - 1
    multiples = [example * n for n in (2, 3, 4) if example]
    return [*multiples, *range(above, above + 128), *range(below, max(below - 128, 0), -1)]
