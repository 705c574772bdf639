"""Computes the formulas of dynamic floats in the program, and checks what the trace assumed."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torchloom.base.errors import CompileError, Diagnostic
from torchloom.dialects.torch_builder import TorchBuilder
from torchloom.dialects.torch_types import FLOAT
from torchloom.dialects.torch_values import any_value_of, type_of
from torchloom.frontend.pytorch.capture.float_formulas import ROUNDINGS, FloatFindings, Formula
from torchloom.frontend.pytorch.size_expressions import Term, UnknownTermError, combined, from_sympy
from torchloom.runtime.check_messages import ASSUMING
from torchloom.shape_lib import numbers
from torchloom.shape_lib.dtypes import FLOAT64
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.symbolic import Symbol, Truth, all_of, any_of, less, real

_TERMS = {
    **{"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "neg": "USub"},
    **{"floordiv": "FloorDiv", "mod": "Mod", "pow": "Pow"},
    **{"lt": "Lt", "le": "LtE", "gt": "Gt", "ge": "GtE", "eq": "Eq", "ne": "NotEq", "is": "Eq"},
    **{name: name for name in ("abs", "min", "max", "sqrt", *ROUNDINGS)},
}
# The IR has no exact form of these for numbers, but it has one for tensors.
_TENSOR_OPS = {
    **{"floordiv": "floor_divide", "mod": "remainder.Tensor", "pow": "pow.Tensor_Tensor"},
    **{name: name for name in ("exp", "log", "sin", "cos", "tan")},
}
_LARGEST_INTEGER = 2.0**53


def _is_number(x: Any) -> Truth:
    """False for NaN."""
    return any_of(less(x, math.inf), less(-math.inf, x))


class FloatImporter:
    """`arguments` has each float by its position, and `symbols` what export's symbols stand for."""

    def __init__(
        self, b: TorchBuilder, findings: FloatFindings, arguments: Mapping[int, Any]
    ) -> None:
        self._b, self._findings, self._arguments = b, findings, arguments
        self.symbols: Mapping[Any, Any] = {}
        self.integers = {x: Symbol() for x in findings.integers if x in findings.steps}
        self._terms: dict[Formula, Term] = {}

    def operand(self, name: str) -> Any:
        return self._term(self._findings.operands[name]).value

    def take(self, step: Formula) -> None:
        """Checks a condition, or computes one of the integers."""
        term = self._term(step)
        if step in self.integers:
            in_range = all_of(self._holds(step), term.value >= 0)
            self._b.check(in_range, f"{ASSUMING}0 <= {term.text} < 2 ** 53")
            self.integers[step].name = term.text
            self._b.offer(self.integers[step], self._b.operand(term.value))
        else:
            self._b.check(all_of(self._holds(step), term.value), ASSUMING + term.text)

    def pinned(self) -> Iterator[str]:
        for step, place in self._findings.steps.items():
            if step.op in ("is", "eq") and len(positions := step.arguments()) == 1:
                name, assumption = self._arguments[min(positions)], self._term(step).text
                warning = f"{name} can hardly vary, though asked to be dynamic: "
                yield Diagnostic(warning + ASSUMING + assumption, *place or ()).shown_as("warning")

    def _holds(self, step: Formula) -> Truth:
        """What the term of a step takes for granted."""
        values = [self._term(x).value for x in step.operands]
        if step.op in ROUNDINGS:
            return less(numbers.absolute(values[0]), _LARGEST_INTEGER)
        if step.operands[0].op in ROUNDINGS:
            return self._holds(step.operands[0])
        if step.op == "is" and values[1] == 0:  # Only a division tells 0.0 from -0.0.
            return less(0.0, real("div", math.copysign(1.0, values[1]), values[0]))
        return all_of(*map(_is_number, values))

    def _term(self, formula: Formula) -> Term:
        if formula not in self._terms:
            self._terms[formula] = self._new_term(*formula)
        return self._terms[formula]

    def _new_term(self, op: str, operands: tuple[Any, ...]) -> Term:
        if op in ("argument", "constant"):
            x = self._arguments[operands[0]] if op == "argument" else float.fromhex(operands[0])
            return Term(x, str(x))
        if op == "size":
            try:
                term = from_sympy(operands[0], self.symbols)
            except UnknownTermError as error:
                raise CompileError(f"cannot compute a float that involves {error}") from error
            return term._replace(value=numbers.to_float(term.value))
        terms = list(map(self._term, operands))
        if op == "isfinite":
            return Term(
                less(numbers.absolute(terms[0].value), math.inf), f"isfinite({terms[0].text})"
            )
        if op not in _TENSOR_OPS:
            return combined(_TERMS[op], *terms)
        value = self._by_tensors(op, [x.value for x in terms])
        if op not in _TERMS:
            return Term(value, f"{op}({terms[0].text})")
        return combined(_TERMS[op], *(x._replace(value=1) for x in terms))._replace(value=value)

    def _by_tensors(self, op: str, values: list[Any]) -> Any:
        b, results = self._b, [type_of(TensorMeta((), FLOAT64))]
        options = FLOAT64, None, None, None
        tensors = [b.call("scalar_tensor", x, *options, results=results)[0] for x in values]
        [result] = b.call(_TENSOR_OPS[op], *tensors, results=results)
        if op == "mod":  # In Python, a remainder of zero has the divisor's sign too.
            [result] = b.call("copysign.Tensor", result, tensors[1], results=results)
        [number] = b.call("item", result, results=[FLOAT])
        return b.traced(any_value_of(FLOAT, op), number)
