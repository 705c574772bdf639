"""The floats that a model gets for its dynamic ones. Export has no such arguments.

Each knows its value for the examples, and its formula. A comparison gives a plain answer and
records a check. Whatever else needs the value asks for a trace with that argument pinned.
"""

import inspect
import math
import operator
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from torchloom.base.torch_numbers import depends_on_data, example_of, expression_of
from torchloom.frontend.pytorch.capture.conversions import converts, functions_with
from torchloom.frontend.pytorch.capture.float_formulas import FloatFindings, Formula
from torchloom.frontend.pytorch.terms import Place

EXACT_INTEGERS = 2**53
_LONGEST_FORMULA = 1000
_OPPOSITES = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "eq": "ne", "ne": "eq"}
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = tuple(_OPPOSITES)
MATH = ("sqrt", "exp", "log", "sin", "cos", "tan")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*ARITHMETIC, *COMPARISONS, "neg", "abs")},
    **{name: getattr(math, name) for name in (*MATH, "floor", "ceil")},
    **{function.__name__: function for function in (min, max, int, round)},
}
# Where Python raises an error for these, their result in a program is not finite.
_PARTIAL = ("truediv", "floordiv", "mod", "pow", *MATH)
_JUMPING = ("floordiv", "mod", *COMPARISONS)  # An operand's last bit can change their result.


@dataclass
class Plan:
    """How to trace a model's dynamic floats, as far as earlier traces have shown."""

    pinned: dict[int, Place | None] = field(default_factory=dict)  # by the argument's position
    integers: dict[Formula, int] = field(default_factory=dict)  # with their examples
    fixes_integers: bool = False
    fixes_sizes: bool = False  # whether `float`, `int` and `len` give plain numbers for sizes too
    converts_data: bool = False  # One of those sizes depends on data, and so cannot be fixed.
    # the code that may call those on a dynamic number, and the functions that have it
    converting: dict[CodeType, list[FunctionType]] = field(default_factory=dict)

    @property
    def functions(self) -> list[FunctionType]:
        return [function for functions in self.converting.values() for function in functions]

    @property
    def is_empty(self) -> bool:
        return not (self.pinned or self.integers or self.converting)


class Floats:
    """The dynamic floats of one trace, which is valid only if nothing is `lacking` in its plan."""

    def __init__(
        self, plan: Plan, line: Callable[[], Place | None], is_users: Callable[[str], bool]
    ) -> None:
        self.plan, self.lacking, self.findings = plan, Plan(), FloatFindings()
        self._line, self._is_users = line, is_users
        self._integers: dict[Formula, Any] = {}
        self.has_followed = False  # A size has stayed dynamic through a conversion.

    def among(self, leaves: Sequence[Any], ranges: dict[int, tuple[Any, Any]]) -> list[Any]:
        """The leaves of export's arguments, with the dynamic floats traced."""
        self.findings.arguments, self.findings.integers = tuple(ranges), tuple(self.plan.integers)
        self._integers = dict(zip(reversed(self.plan.integers), reversed(leaves)))
        traced = list(leaves)
        for position, (low, high) in ranges.items():
            x = TracedFloat(self, Formula("argument", (position,)), leaves[position])
            if position in self.plan.pinned:
                pin = Formula("is", (x.formula, Formula.constant(x.example)))
                self.findings.steps[pin] = self.plan.pinned[position]
                continue
            traced[position] = x
            self.assume("isfinite", x.formula)
            for op, limit in (("ge", low), ("le", high)):
                if limit is not None:
                    self.assume(op, x.formula, Formula.constant(limit))
        return traced

    def assume(self, op: str, *operands: Formula) -> None:
        self.findings.steps.setdefault(Formula(op, operands), self._line())

    def pinned(self, x: Any) -> Any:
        """The plain value, for a trace that will be repeated."""
        if type(x) is not TracedFloat:
            return x
        for position in x.formula.arguments():
            self.lacking.pinned.setdefault(position, self._line())
        return x.example

    def apply(self, op: str, *operands: Any) -> Any:
        """An operation with a traced float among its operands."""
        formulas, examples = zip(*map(_parts_of, operands))
        formula, result = Formula(op, formulas), None
        if None not in formulas and (op not in _JUMPING or formula.is_exact()):
            with suppress(ArithmeticError, ValueError):  # The model may catch it, as a branch.
                result = _FUNCTIONS[op](*examples)
        if type(result) is bool:
            self.assume(op if result else _OPPOSITES[op], *formulas)
            return result
        is_short = not any(islice(formula.parts(), _LONGEST_FORMULA, None))
        if not (type(result) is float and math.isfinite(result) and is_short):
            return _FUNCTIONS[op](*map(self.pinned, operands))
        if op in _PARTIAL and formula.bound() == math.inf:
            self.assume("isfinite", formula)
        return TracedFloat(self, formula, result)

    def rounded(self, op: str, x: "TracedFloat") -> Any:
        """An integer. Like a size, a dynamic one is never negative."""
        formula, example = Formula(op, (x.formula,)), _FUNCTIONS[op](x.example)
        if abs(example) >= EXACT_INTEGERS or not formula.is_exact():
            return _FUNCTIONS[op](self.pinned(x))
        self.notice_conversions()
        if example < 0 or self.plan.fixes_integers:
            self.assume("eq", formula, Formula.constant(example))
        elif formula in self._integers:
            self.findings.steps.setdefault(formula, self._line())
            return self._integers[formula]
        else:
            self.lacking.integers[formula] = example
        return example

    def notice_conversions(self) -> None:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if (code := frame.f_code).co_filename == inspect.getfile(torch.export):
                break  # The rest called the compiler.
            is_new = code not in self.plan.converting and code not in self.lacking.converting
            if is_new and self._is_users(code.co_filename) and converts(code):
                self.lacking.converting[code] = functions_with(code, frame.f_globals)

    def as_float(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of `float`."""
        x = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is TracedFloat:
            return x
        return torch.sym_float(x) if self._follows(x) else float(*args, **kwargs)

    def as_int(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of `int`, for `int(h * f)` and for `int(round(h * f))`."""
        x = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is TracedFloat:
            return self.rounded("int", x)
        if isinstance(x, torch.SymInt):
            symbols = expression_of(x).free_symbols
            if any(symbols & expression_of(n).free_symbols for n in self._integers.values()):
                return x
        return torch.sym_int(x) if self._follows(x) else int(*args, **kwargs)

    def as_length(self, x: Any) -> Any:
        """Takes the place of `len`."""
        is_plain = isinstance(x, torch.Tensor) and type(x).__len__ is torch.Tensor.__len__
        is_followed = is_plain and x.dim() and self._follows(x.shape[0])
        return x.shape[0] if is_followed else len(x)

    def _follows(self, x: Any) -> bool:
        """A float that is read from a tensor may be NaN, for which `int` raises an error."""
        if self.plan.fixes_sizes or not isinstance(x, torch.SymInt | torch.SymFloat):
            return False
        follows = not depends_on_data(x) or all(n.is_integer for n in expression_of(x).free_symbols)
        self.has_followed |= follows
        return follows


def _parts_of(x: Any) -> tuple[Any, Any]:
    """A number's formula and its example. The formula is None if a program cannot follow it."""
    if type(x) is TracedFloat:
        return x.formula, x.example
    if isinstance(x, torch.SymInt | torch.SymFloat) and not depends_on_data(x):
        return Formula("size", (expression_of(x),)), example_of(x)
    # A NumPy float would pass its class on, which decides the dtype of `torch.tensor`.
    if (type(x) is float and not math.isnan(x)) or (
        isinstance(x, int) and abs(x) <= EXACT_INTEGERS
    ):
        return Formula.constant(x), float(x)
    return None, x


class TracedFloat(torch.SymFloat):
    """Torch's functions accept it as a `SymFloat`, and `isinstance` takes it for a float.

    It is no subclass of `float`, because C functions would read the value of one unnoticed.
    """

    def __init__(self, floats: Floats, formula: Formula, example: float) -> None:
        self.floats, self.formula, self.example = floats, formula, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    @property
    def node(self) -> Any:  # type: ignore[override]
        """Every method of `SymFloat` that is not replaced here ends up at this."""
        self.floats.pinned(self)
        raise TypeError("a dynamic float cannot be used here")

    def __getattr__(self, name: str) -> Any:
        if not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute '{name}'")
        return getattr(self.floats.pinned(self), name)

    def __float__(self) -> float:
        self.floats.notice_conversions()
        return float(self.floats.pinned(self))

    def __int__(self) -> int:
        self.floats.rounded("int", self)
        return int(self.floats.pinned(self))

    def __round__(self, ndigits: Any = None) -> Any:
        if ndigits is None:
            return self.floats.rounded("round", self)
        return round(self.floats.pinned(self), ndigits)

    def __bool__(self) -> bool:
        return bool(self.floats.apply("ne", self, 0.0))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.floats.pinned(self), dtype)


def _binary(op: str, is_reflected: bool) -> Callable[[TracedFloat, Any], Any]:
    def method(x: TracedFloat, other: Any) -> Any:
        if other is None or isinstance(other, torch.Tensor | str):
            return NotImplemented
        return x.floats.apply(op, *((other, x) if is_reflected else (x, other)))

    return method


_METHODS: dict[str, Callable[..., Any]] = {
    **{op: _binary(op, is_reflected=False) for op in (*ARITHMETIC, *COMPARISONS)},
    **{f"r{op}": _binary(op, is_reflected=True) for op in ARITHMETIC},
    **dict.fromkeys(("pos", "copy", "deepcopy"), lambda x, *_: x),
    "neg": lambda x: x.floats.apply("neg", x),
    "abs": lambda x: x.floats.apply("abs", x),
    "trunc": lambda x: x.floats.rounded("int", x),
    "floor": lambda x: x.floats.rounded("floor", x),
    "ceil": lambda x: x.floats.rounded("ceil", x),
    "divmod": lambda x, other: (x // other, x % other),
    "rdivmod": lambda x, other: (other // x, other % x),
    "hash": lambda x: hash(x.floats.pinned(x)),
    "repr": lambda x: repr(x.floats.pinned(x)),
    "format": lambda x, spec: format(x.floats.pinned(x), spec),
    "reduce_ex": lambda x, protocol: (float, (x.floats.pinned(x),)),
}
for _name, _method in _METHODS.items():
    setattr(TracedFloat, f"__{_name}__", _method)
