"""Integers that are known only at run time: tensor sizes, and the indices that loop over them.

A `Dim` is an `int` or a `Sym`. Arithmetic on either gives a `Dim` in a normal form, a polynomial
over symbols, floor divisions, minima and maxima, so that the index maps of a chain of views cancel.
`x % n` is kept as `x - n * (x // n)`, which makes splitting an axis and merging it again free.

Nodes are interned: `==` tells whether two are the same expression, `equal` asks about the values.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import operator
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, reduce
from typing import Any, Self, TypeAlias, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_MOST_EXTREMES = 6  # minima and maxima in a sum, of which a proof tries every one

_serials = itertools.count()
_interned: WeakValueDictionary[object, Any] = WeakValueDictionary()
_interning = threading.RLock()  # Two threads must not each make the same node.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_interning.acquire,
        after_in_parent=_interning.release,
        after_in_child=_interning.release,
    )


class NotConstantError(TypeError):
    """Python needed a value that only the running program will know."""


class Node:
    """An operation on numbers and other nodes."""

    def __init__(self, op: str, args: tuple[Any, ...]) -> None:
        self.op, self.args, self.serial = op, args, next(_serials)

    @classmethod
    def make(cls, op: str, *args: Any) -> Self:
        with _interning:
            node: Self | None = _interned.get(key := (cls, op, args))
            if node is None:
                node = _interned[key] = cls(op, args)
        return node

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        if self.op == "sum":
            return tuple(factor for monomial, _ in self.args for factor in monomial)
        return tuple(arg for arg in self.args if isinstance(arg, Node))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(operand.symbols for operand in self.operands))

    def __bool__(self) -> bool:
        raise NotConstantError(f"'{self}' must be a constant, but is known only at run time")

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"


class Sym(Node):
    """An integer expression: a symbol, `sum`, `floordiv`, `min`, `max`, `choose` or `trunc`."""

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Sym):
            return NotImplemented
        return self if other == 0 else total((self, other))

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Sym):
            return NotImplemented
        if isinstance(other, int):
            scaled = {monomial: c * other for monomial, c in terms(self).items()}
            return self if other == 1 else from_terms(scaled)
        result: Terms = {}
        for (left, a), (right, b) in itertools.product(terms(self).items(), terms(other).items()):
            monomial = tuple(sorted(left + right, key=_serial))
            result[monomial] = result.get(monomial, 0) + a * b
        return from_terms(result)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __ge__(self, other: Dim) -> Truth:
        return _at_least_zero(self - other)

    def __le__(self, other: Dim) -> Truth:
        return _at_least_zero(other - self)

    def __gt__(self, other: Dim) -> Truth:
        return _at_least_zero(self - other - 1)

    def __lt__(self, other: Dim) -> Truth:
        return _at_least_zero(other - self - 1)

    @cached_property
    def interval(self) -> tuple[float, float]:
        return _interval(self)

    def __repr__(self) -> str:
        if self.op == "floordiv":
            return "({} // {})".format(*(f"({a})" if len(terms(a)) > 1 else a for a in self.args))
        if self.op == "trunc":
            return f"int{text}" if (text := repr(self.args[0]))[0] == "(" else f"int({text})"
        if self.op != "sum":
            return super().__repr__()
        parts = ["*".join(map(repr, m if c == 1 and m else (c, *m))) for m, c in self.args]
        return " + ".join(reversed(parts)).replace("+ -", "- ").replace("- 1*", "- ")


class Symbol(Sym):
    """An unknown integer from `low` to `high`, both included; None is no limit."""

    def __init__(self, name: str = "?", low: int | None = 0, high: Dim | None = None) -> None:
        super().__init__("symbol", ())
        self.name, self.low, self.high = name, low, high
        self.symbols = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class Cond(Node):
    """A truth value: `ge` or `eq` with zero, `less` or `at_most` of floats, `not` or `and`."""


class Real(Node):
    """A float64 expression, made by `real`. `symbol` holds a Symbol that stands for a float."""

    def __repr__(self) -> str:
        if sign := {"add": "+", "sub": "-", "mul": "*", "div": "/"}.get(self.op):
            return f"({self.args[0]} {sign} {self.args[1]})"
        is_plain = self.op in ("float", "symbol") and isinstance(self.args[0], Symbol)
        return repr(self.args[0]) if is_plain else super().__repr__()


Dim: TypeAlias = int | Sym
Truth: TypeAlias = bool | Cond
Float: TypeAlias = float | Real
Terms: TypeAlias = dict[tuple[Sym, ...], int]


def _serial(node: Node) -> int:
    return node.serial


def index_below(extent: Dim, name: str = "i") -> Dim:
    """A fresh index into an axis. An axis of one element has no index but zero."""
    return 0 if extent in (0, 1) else Symbol(name, 0, extent - 1)


def constant(x: Dim) -> int:
    """`x` as an int. If it is symbolic, `bool` raises `NotConstantError`."""
    return x if isinstance(x, int) else bool(x)


def symbols_of(*values: object) -> frozenset[Symbol]:
    return frozenset().union(*(value.symbols for value in values if isinstance(value, Node)))


def terms(x: Dim) -> Terms:
    """The coefficient of each product of factors in `x`; the empty product is the constant."""
    if isinstance(x, int):
        return {(): x} if x else {}
    return dict(x.args) if x.op == "sum" else {(x,): 1}


def from_terms(coefficients: Terms) -> Dim:
    kept = [(m, c) for m, c in coefficients.items() if c]
    match kept:
        case []:
            return 0
        case [((), number)]:
            return number
        case [((factor,), 1)]:
            return factor
    return Sym.make("sum", *sorted(kept, key=lambda term: [f.serial for f in term[0]]))


def total(values: Iterable[Dim]) -> Dim:
    result: Terms = {}
    for value in values:
        for monomial, coefficient in terms(value).items():
            result[monomial] = result.get(monomial, 0) + coefficient
    return from_terms(result)


def product(values: Iterable[Dim]) -> Dim:
    result: Dim = reduce(operator.mul, values, 1)
    return result


def split_multiple(x: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """`(q, remainder)` with `x == q * divisor + remainder`. q collects the terms that divide."""
    if len(terms(divisor)) != 1:
        return (1, 0) if x == divisor else (0, x)
    [(factors, scale)] = terms(divisor).items()
    quotient: Terms = {}
    remainder: Terms = {}
    for monomial, coefficient in terms(x).items():
        if coefficient % scale or any(monomial.count(f) < factors.count(f) for f in factors):
            remainder[monomial] = coefficient
            continue
        left = list(monomial)
        for factor in factors:
            left.remove(factor)
        quotient[tuple(left)] = coefficient // scale
    return from_terms(quotient), from_terms(remainder)


def _floordiv(x: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        return 0  # Only an empty tensor divides by zero, and it has no index to compute.
    whole, remainder = split_multiple(x, divisor)
    if remainder == 0 or surely(remainder >= 0, remainder < divisor):
        return whole
    if not isinstance(divisor, int):
        return whole + Sym.make("floordiv", remainder, divisor)
    if divisor < 0:
        return -x // -divisor
    carry = terms(remainder).get((), 0) // divisor
    return whole + carry + _divide_remainder(remainder - carry * divisor, divisor)


def _divide_remainder(x: Dim, divisor: int) -> Dim:
    low, high = bounds(x)
    if math.isfinite(high - low) and low // divisor == high // divisor:
        return int(low // divisor)
    coefficients = terms(x)
    offset = coefficients.pop((), 0)
    # (g*a + b) // (g*n) is (a + b // g) // n, which is simpler if b // g is a constant.
    for factor in sorted({math.gcd(c, divisor) for c in coefficients.values()} - {1})[::-1]:
        multiple, remainder = split_multiple(x, factor)
        if isinstance(carry := remainder // factor, int):
            return (multiple + carry) // (divisor // factor)
    inner = x - offset
    if isinstance(inner, Sym) and inner.op == "floordiv" and isinstance(inner.args[1], int):
        nested: Dim = (inner.args[0] + offset * inner.args[1]) // (inner.args[1] * divisor)
        return nested
    return Sym.make("floordiv", x, divisor)


def ceil_div(x: Dim, divisor: Dim) -> Dim:
    return (x + divisor - 1) // divisor


def minimum(a: Dim, b: Dim) -> Dim:
    return a if surely(a <= b) else b if surely(b <= a) else Sym.make("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return a if surely(a >= b) else b if surely(b >= a) else Sym.make("max", a, b)


def clamp(x: Dim, low: Dim, high: Dim) -> Dim:
    return maximum(minimum(x, high), low)


def choose(condition: Truth, a: Dim, b: Dim) -> Dim:
    if isinstance(condition, bool) or a == b:
        return b if condition is False else a
    return Sym.make("choose", condition, a, b)


# Conditions


def surely(*conditions: Truth) -> bool:
    """Whether the conditions are known to hold, whatever the symbols turn out to be."""
    return all(condition is True for condition in conditions)


def _at_least_zero(x: Dim) -> Truth:
    if _never_negative(x):
        return True
    return False if _never_negative(-x - 1) else Cond.make("ge", x)


def equal(a: Dim, b: Dim) -> Truth:
    if a == b or (a >= b) is False or (a <= b) is False:
        return a == b
    return Cond.make("eq", a - b)


def negate(condition: Truth) -> Truth:
    if isinstance(condition, bool):
        return not condition
    negated: Truth = Cond.make("not", condition)
    if condition.op in ("ge", "not"):
        negated = condition.args[0] < 0 if condition.op == "ge" else condition.args[0]
    return negated


def all_of(*conditions: Truth) -> Truth:
    if any(condition is False for condition in conditions):
        return False
    undecided = list(dict.fromkeys(c for c in conditions if isinstance(c, Cond)))
    return reduce(lambda a, b: Cond.make("and", a, b), undecided) if undecided else True


def any_of(*conditions: Truth) -> Truth:
    return negate(all_of(*map(negate, conditions)))


def within(index: Dim, extent: Dim) -> Truth:
    return all_of(index >= 0, index < extent)


# Floats, as sizes pass through them: `int(height * 0.5)`

_REAL_OPS: dict[str, Callable[..., float]] = {
    "float": float,
    "float32": lambda x: ctypes.c_float(x).value,  # The nearest float32, as a float64.
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a / b if b else math.nan,
    "min": lambda a, b: a if a < b else b,
    "max": lambda a, b: a if a > b else b,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "floor": lambda x: x // 1,
    "ceil": lambda x: -(-x // 1),
    "roundeven": lambda x: round(x, 0),
}


def real(op: str, *operands: Dim | Float) -> Float:
    """One float64 operation; integer operands are converted first."""
    if not symbols_of(*operands):
        return float(_REAL_OPS[op](*operands))
    if op == "float":
        return operands[0] if isinstance(operands[0], Real) else Real.make(op, *operands)
    return Real.make(op, *(real("float", operand) for operand in operands))


def trunc(x: Dim | Float) -> Dim:
    match x:
        case Real(op="float", args=[Sym() as whole]):
            return whole
        case Real(op="mul", args=[Real(op="float", args=[Sym() as size]), float(scale)]) if (
            surely(size >= 0) and 0 < scale < 256 and (scale * 256).is_integer()
        ):
            return size * int(scale * 256) // 256  # Scales like 2 and 0.5 involve no rounding.
        case Real():
            return Sym.make("trunc", x)
        case float():
            return int(x) if math.isfinite(x) else 0
    return x


def less(a: Dim | Float, b: Dim | Float) -> Truth:
    if isinstance(a, int | Sym) and isinstance(b, int | Sym):
        return a < b
    x, y = real("float", a), real("float", b)
    return x < y if isinstance(x, float) and isinstance(y, float) else Cond.make("less", x, y)


def at_most(a: Dim | Float, b: Dim | Float) -> Truth:
    """This is not the negation of `less(b, a)`: neither holds for NaN."""
    if isinstance(a, int | Sym) and isinstance(b, int | Sym):
        return a <= b
    x, y = real("float", a), real("float", b)
    return x <= y if isinstance(x, float) and isinstance(y, float) else Cond.make("at_most", x, y)


# Substitution

_REBUILD: dict[str, Callable[..., Any]] = {
    "floordiv": lambda x, divisor: x // divisor if divisor != 0 else 0,
    "min": minimum,
    "max": maximum,
    "choose": choose,
    "trunc": trunc,
    "ge": _at_least_zero,
    "eq": lambda x: equal(x, 0),
    "less": less,
    "at_most": at_most,
    "not": negate,
    "and": all_of,
}


def rebuild(node: Node, rewrite: Callable[[Any], Any]) -> Any:
    """`node`, simplified again, with `rewrite` applied to each of its operands."""
    if node.op == "symbol":
        return node
    if node.op == "sum":
        return total(c * product(map(rewrite, monomial)) for monomial, c in node.args)
    args = [rewrite(arg) if isinstance(arg, Node) else arg for arg in node.args]
    return real(node.op, *args) if isinstance(node, Real) else _REBUILD[node.op](*args)


def substitute(value: T, replacements: Mapping[Symbol, Dim]) -> T:
    done: dict[Node, Any] = dict(replacements.items())

    def rewrite(node: Any) -> Any:
        if not isinstance(node, Node) or node.symbols.isdisjoint(replacements):
            return node
        if node not in done:
            done[node] = rebuild(node, rewrite)
        return done[node]

    result: T = rewrite(value)
    return result


# Ranges


def bounds(x: Dim) -> tuple[float, float]:
    """The least and the greatest value that `x` can take; either may be infinite."""
    return (x, x) if isinstance(x, int) else x.interval


def _multiply(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _interval(x: Sym) -> tuple[float, float]:
    if isinstance(x, Symbol):
        low = -math.inf if x.low is None else x.low
        return low, math.inf if x.high is None else bounds(x.high)[1]
    if x.op == "sum":
        parts = [reduce(_multiply, map(bounds, m), (c, c)) for m, c in x.args]
        low, high = sum(part[0] for part in parts), sum(part[1] for part in parts)
        if (relaxed := _name_remainder(x)) is not x:
            return max(low, bounds(relaxed)[0]), min(high, bounds(relaxed)[1])
        return low, high
    if x.op == "trunc":
        return (0 if _real_never_negative(x.args[0]) else -math.inf), math.inf
    (low, high), (other_low, other_high) = bounds(x.args[-2]), bounds(x.args[-1])
    if x.op == "floordiv":
        if other_low < 0:
            return -math.inf, math.inf
        if other_low != other_high:
            return min(low, 0), max(high, 0)
        return (
            low // other_low if math.isfinite(low) else low,
            high // other_low if math.isfinite(high) else high,
        )
    lower, upper = {"min": (min, min), "max": (max, max), "choose": (min, max)}[x.op]
    return lower(low, other_low), upper(high, other_high)


def _real_never_negative(x: Float) -> bool:
    if not isinstance(x, Real):
        return x >= 0
    if x.op == "float":
        return _never_negative(x.args[0])
    return x.op not in ("sub", "symbol") and all(map(_real_never_negative, x.args))


def _name_remainder(x: Sym) -> Dim:
    """Replaces one expanded `a % n` in `x` by a symbol from 0 to n - 1.

    Without one, returns `x`.
    """
    coefficients = terms(x)
    for monomial, coefficient in reversed(coefficients.items()):
        for factor in monomial:
            if factor.op != "floordiv" or bounds(factor.args[1])[0] < 0:
                continue
            dividend, divisor = factor.args
            times, rest = split_multiple(from_terms({monomial: -coefficient}), divisor * factor)
            if rest != 0:
                continue
            others = x - times * (dividend - divisor * factor)
            if len(terms(others).keys() - {()}) < len(coefficients.keys() - {()}) - 1:
                named: Dim = others + times * Symbol("remainder", 0, divisor - 1)
                return named
    return x


@lru_cache(1 << 12)  # Neighbouring lanes and taps ask the same questions.
def _never_negative(x: Dim, depth: int = 3) -> bool:
    low, high = bounds(x)
    if low >= 0 or high < 0 or depth == 0 or not isinstance(x, Sym):
        return low >= 0
    if low == -math.inf and (relaxed := _name_remainder(x)) is not x:
        return _never_negative(relaxed, depth - 1)
    # An interval cannot say that an index is below a symbolic size, so substitute the worst case.
    factors = sorted({f for monomial in terms(x) for f in monomial}, key=_serial)[::-1]
    if sum(factor.op in ("min", "max") for factor in factors) > _MOST_EXTREMES:
        # As in the length of many selections joined. Trying all would take quartic time.
        factors = factors[:2]  # The newest, which are the indices.
    for factor in factors:
        if isinstance(factor, Symbol):
            limits = [factor.high] if isinstance(factor.high, Sym) else []
        elif factor.op == "floordiv":
            is_natural = bounds(factor.args[0])[0] >= 0 and bounds(factor.args[1])[0] >= 1
            limits = [factor.args[0]] if is_natural else []
        else:
            limits = list(factor.args) if factor.op in ("min", "max") else []
        if limits:
            slope, rest = split_multiple(x, factor)
            falls = bounds(slope)[0] >= 0 if factor.op == "max" else bounds(slope)[1] <= 0
            if falls and any(_never_negative(rest + slope * at, depth - 1) for at in limits):
                return True
    return False
