"""What a trace records of dynamic floats: how each number is computed, and what it assumed.

These are not SymPy trees, because SymPy simplifies by rules that floats do not follow.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchloom.frontend.pytorch.terms import Place

ROUNDINGS = ("int", "floor", "ceil", "round")
_INEXACT = ("pow", "exp", "log", "sin", "cos", "tan")


class Formula(NamedTuple):
    """One of Python's operations on other formulas, or one of three kinds of leaf.

    An `argument` holds its position among export's leaves. A `constant` holds its `hex()`, which
    tells 0.0 from -0.0. A `size` holds a SymPy tree.
    """

    op: str
    operands: tuple[Any, ...]

    @classmethod
    def constant(cls, number: float) -> "Formula":
        return cls("constant", (float(number).hex(),))

    def parts(self) -> Iterator["Formula"]:
        yield self
        for operand in self.operands:
            if isinstance(operand, Formula):
                yield from operand.parts()

    def arguments(self) -> set[int]:
        return {part.operands[0] for part in self.parts() if part.op == "argument"}

    def is_exact(self) -> bool:
        """Whether a program gets Python's very bits. Math libraries differ in the last one."""
        return not any(part.op in _INEXACT for part in self.parts())

    def bound(self) -> float:
        """No call gives a greater magnitude. Infinity if the value may not be finite."""
        if self.op == "constant":
            return abs(float.fromhex(self.operands[0]))
        if self.op in ("argument", "size"):
            return sys.float_info.max if self.op == "argument" else math.inf
        bounds = [operand.bound() for operand in self.operands]
        if math.inf in bounds:
            return math.inf
        match self.op:
            case "neg" | "abs" | "min" | "max":
                return float(max(bounds))
            case "add" | "sub":
                return float(sum(bounds))
            case "mul":
                return float(math.prod(bounds))
            case "truediv" | "mod" if self.operands[1].op == "constant":
                return float(bounds[1] if self.op == "mod" else bounds[0] / bounds[1])
        return 1.0 if self.op in ("sin", "cos") else math.inf


@dataclass
class FloatFindings:
    arguments: tuple[int, ...] = ()  # the positions of the dynamic floats among export's leaves
    # Export gets one more argument for each of these. The program computes them instead.
    integers: tuple[Formula, ...] = ()
    # the conditions that a call must satisfy and the `integers` that were used, in order
    steps: dict[Formula, Place | None] = field(default_factory=dict)
    operands: dict[str, Formula] = field(default_factory=dict)  # by their names in the graph

    def covers(self, other: "FloatFindings") -> bool:
        """Whether a call that passes our checks passes those of another trace too."""
        return other.steps.keys() <= self.steps.keys()
