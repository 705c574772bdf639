"""Python's arithmetic on numbers that may be symbolic: integers, floats and truth values."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from torchloom.shape_lib import symbolic
from torchloom.shape_lib.symbolic import (
    Cond,
    Dim,
    Float,
    Real,
    Truth,
    all_of,
    at_most,
    equal,
    less,
    negate,
    real,
    trunc,
)


def is_float(*values: Any) -> bool:
    return any(isinstance(value, float | Real) for value in values)


def number(x: Any) -> Any:
    return symbolic.choose(x, 1, 0) if isinstance(x, bool | Cond) else x


def to_int(x: Any) -> Dim:
    return trunc(number(x))


def to_float(x: Any) -> Float:
    return real("float", number(x))


def _arithmetic(name: str, a: Any, b: Any) -> Any:
    a, b = number(a), number(b)
    return real(name, a, b) if is_float(a, b) else getattr(operator, name)(a, b)


add, sub, mul = (partial(_arithmetic, name) for name in ("add", "sub", "mul"))
neg = partial(mul, -1)


def truediv(a: Any, b: Any) -> Any:
    return real("div", number(a), number(b))


def floordiv(a: Any, b: Any) -> Any:
    return real("floor", real("div", a, b)) if is_float(a, b) else a // b


def mod(a: Any, b: Any) -> Any:
    return sub(a, mul(floordiv(a, b), b))


def same(a: Any, b: Any) -> Truth:
    if is_float(a, b):
        return all_of(at_most(a, b), at_most(b, a))
    return equal(number(a), number(b))


def truth(x: Any) -> Truth:
    return x if isinstance(x, bool | Cond) else negate(same(x, 0))


COMPARISONS: dict[str, Callable[[Any, Any], Truth]] = {
    "eq": same,
    "ne": lambda a, b: negate(same(a, b)),
    "lt": less,
    "gt": lambda a, b: less(b, a),
    "le": at_most,
    "ge": lambda a, b: at_most(b, a),
}


def rounded(name: str, x: Any, digits: int | None = None) -> Any:
    if digits is not None:
        return real("div", real(name, real("mul", x, 10.0**digits)), 10.0**digits)
    return trunc(real(name, x)) if is_float(x) else x


def _extreme(name: str, of_integers: Callable[[Any, Any], Any], *values: Any) -> Any:
    """As Python's `min` and `max`: the first value wins unless another beats it. NaN never does."""
    return reduce(lambda a, b: real(name, b, a) if is_float(a, b) else of_integers(a, b), values)


least = partial(_extreme, "min", symbolic.minimum)
greatest = partial(_extreme, "max", symbolic.maximum)


def absolute(x: Any) -> Any:
    return add(greatest(x, neg(x)), 0)  # The sum turns -0.0 into 0.0.


def power(base: Any, exponent: Any) -> Any:
    if exponent == 0.5:
        return real("sqrt", base)
    if not symbolic.symbols_of(base, exponent):
        return base**exponent
    if not isinstance(exponent, int) or exponent < 0:
        raise symbolic.NotConstantError(f"cannot raise a size to the power {exponent}")
    return reduce(mul, [base] * exponent, 1)
