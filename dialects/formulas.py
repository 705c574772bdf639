"""Formulas over a kernel's sizes, such as `max(4096 // size3, 8)`. They are Python expressions.

A plan needs them where sizes are dynamic. `Formula` writes one, and `evaluate` reads it.
"""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torchloom.base.errors import CompileError
from torchloom.shape_lib import symbolic
from torchloom.shape_lib.symbolic import Cond, Dim, Truth


def round_up(x: Dim, multiple: Dim) -> Dim:
    return symbolic.ceil_div(x, multiple) * multiple


_ON_INTEGERS: dict[Any, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda x, divisor: x // divisor if divisor != 0 else 0,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: symbolic.equal,
    ast.NotEq: lambda x, y: symbolic.negate(symbolic.equal(x, y)),
    "min": symbolic.minimum,
    "max": symbolic.maximum,
    "ceil_div": lambda x, divisor: symbolic.ceil_div(x, divisor) if divisor != 0 else 0,
    "round_up": lambda x, multiple: round_up(x, multiple) if multiple != 0 else 0,
}


@dataclass(frozen=True, eq=False)
class Formula:
    """An integer or a condition: its value in the `Dim` algebra, and the expression for it."""

    value: Any
    tree: ast.expr

    @classmethod
    def of(cls, x: "Formula | int") -> "Formula":
        return x if isinstance(x, Formula) else cls(x, ast.Constant(x))

    @classmethod
    def named(cls, name: str, value: Dim) -> "Formula":
        return _simplest(value, ast.Name(name))

    @property
    def written(self) -> Any:
        """As a plan holds it: a number or a truth if it is constant, and otherwise text."""
        return self.value if isinstance(self.value, int) else ast.unparse(self.tree)

    def __bool__(self) -> bool:
        raise TypeError("a formula has no truth until the program runs")

    def __add__(self, other: "Operand") -> "Formula":
        return _apply(ast.Add, self, other)

    def __sub__(self, other: "Operand") -> "Formula":
        return _apply(ast.Sub, self, other)

    def __mul__(self, other: "Operand") -> "Formula":
        return _apply(ast.Mult, self, other)

    def __rmul__(self, other: int) -> "Formula":
        return _apply(ast.Mult, other, self)

    def __floordiv__(self, other: "Operand") -> "Formula":
        return _apply(ast.FloorDiv, self, other)

    def __rfloordiv__(self, other: int) -> "Formula":
        return _apply(ast.FloorDiv, other, self)

    def __le__(self, other: "Operand") -> "Formula":
        return _apply(ast.LtE, self, other)

    def __ge__(self, other: "Operand") -> "Formula":
        return _apply(ast.GtE, self, other)

    def differs_from(self, other: "Operand") -> "Formula":
        return _apply(ast.NotEq, self, other)


Operand = Formula | int


def _simplest(value: Any, tree: ast.expr, *operands: Formula) -> Formula:
    if isinstance(value, int):
        return Formula.of(value)
    return next((x for x in operands if x.value is value), Formula(value, tree))


def _apply(op: Any, left: Operand, right: Operand) -> Formula:
    x, y = Formula.of(left), Formula.of(right)
    tree: ast.expr
    if isinstance(op, str):
        tree = ast.Call(ast.Name(op), [x.tree, y.tree], [])
    elif issubclass(op, ast.cmpop):
        tree = ast.Compare(x.tree, [op()], [y.tree])
    else:
        tree = ast.BinOp(x.tree, op(), y.tree)
    return _simplest(_ON_INTEGERS[op](x.value, y.value), tree, x, y)


def least(x: Operand, y: Operand) -> Formula:
    return _apply("min", x, y)


def greatest(x: Operand, y: Operand) -> Formula:
    return _apply("max", x, y)


def ceil_divided(x: Operand, divisor: Operand) -> Formula:
    return _apply("ceil_div", x, divisor)


def rounded_up(x: Operand, multiple: Operand) -> Formula:
    return _apply("round_up", x, multiple)


def multiplied(factors: Iterable[Operand]) -> Formula:
    return reduce(operator.mul, factors, Formula.of(1))


def either(condition: Formula, x: Formula, y: Formula) -> Formula:
    value = symbolic.choose(condition.value, x.value, y.value)
    return _simplest(value, ast.IfExp(condition.tree, x.tree, y.tree), x, y)


def conjunction(conditions: Iterable[Formula | bool]) -> Formula:
    open_ = [x for x in map(Formula.of, conditions) if x.value is not True]
    value = symbolic.all_of(*(x.value for x in open_))
    return _simplest(value, ast.BoolOp(ast.And(), [x.tree for x in open_]), *open_)


def parse(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise CompileError(f'"{text}" is not a formula') from None


def evaluate(formula: int | str, sizes: Mapping[str, Dim]) -> Dim:
    return formula if isinstance(formula, int) else _integer(parse(formula), sizes)


def evaluate_condition(formula: bool | str, sizes: Mapping[str, Dim]) -> Truth:
    return formula if isinstance(formula, bool) else _truth(parse(formula), sizes)


def _integer(tree: ast.expr, sizes: Mapping[str, Dim]) -> Any:
    match tree:
        case ast.Constant(value=int(number)) if abs(number) < 2**31:
            return int(number)
        case ast.Name(id=name):
            if name not in sizes:
                raise CompileError(f"there is no size '{name}', but only {', '.join(sizes)}")
            return sizes[name]
        case ast.UnaryOp(op=ast.USub(), operand=x):
            return -_integer(x, sizes)
        case ast.BinOp(right=ast.Constant(0), op=ast.FloorDiv()):
            raise CompileError(f'"{ast.unparse(tree)}" divides by 0')
        case ast.BinOp(left=x, op=op, right=y):
            if type(op) not in _ON_INTEGERS:
                raise CompileError(f'"{ast.unparse(tree)}" needs one of the operators +, -, *, //')
            return _ON_INTEGERS[type(op)](_integer(x, sizes), _integer(y, sizes))
        case ast.Call(func=ast.Name(id=name), args=[x, y], keywords=[]) if name in _ON_INTEGERS:
            return _ON_INTEGERS[name](_integer(x, sizes), _integer(y, sizes))
        case ast.IfExp(test=test, body=x, orelse=y):
            return symbolic.choose(_truth(test, sizes), _integer(x, sizes), _integer(y, sizes))
    raise CompileError(f'"{ast.unparse(tree)}" is not a formula for a 32-bit integer')


def _truth(tree: ast.expr, sizes: Mapping[str, Dim]) -> Any:
    match tree:
        case ast.Compare(left=x, ops=[op], comparators=[y]) if type(op) in _ON_INTEGERS:
            return _ON_INTEGERS[type(op)](_integer(x, sizes), _integer(y, sizes))
        case ast.BoolOp(op=op, values=parts):
            join = symbolic.all_of if isinstance(op, ast.And) else symbolic.any_of
            return join(*(_truth(part, sizes) for part in parts))
    raise CompileError(f'"{ast.unparse(tree)}" is not a comparison of two integers')


def implies(known: Truth, condition: Truth) -> bool:
    """Whether one of the parts that `known` joins with `and` is at least as strict."""
    if condition is True or condition is known:
        return True
    if not isinstance(known, Cond) or not isinstance(condition, Cond):
        return False
    if condition.op == "and":
        return all(implies(known, part) for part in condition.args)
    if known.op == "and":
        return any(implies(part, condition) for part in known.args)
    return known.op == condition.op == "ge" and symbolic.surely(condition.args[0] >= known.args[0])
