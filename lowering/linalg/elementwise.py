"""Elementwise ops: each is a function of values, applied after broadcasting and promotion."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torchloom.dialects.schemas import SCHEMAS
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT64, DType
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.operands import largest_finite, result_dtype
from torchloom.shape_lib.rules.elementwise import TRIGONOMETRIC
from torchloom.shape_lib.symbolic import Dim, Real, constant, product

Function = Callable[..., Value]


def _element(b: TensorBuilder, operand: Any, index: Shape, dtype: DType) -> Any:
    if isinstance(operand, Tensor):
        return operand.broadcast_at(index).to(dtype).to(dtype.widened)
    is_option = operand is None or isinstance(operand, str)
    return operand if is_option else b.value(operand, dtype.widened)


def pointwise(
    function: Function, b: TensorBuilder, result: Ranked, *operands: Any, dtype: DType | None = None
) -> Tensor:
    """Applies `function` in the result's type, or in float32 for a 16-bit one, and rounds once."""
    return b.tabulate(
        result, lambda *i: function(*(_element(b, x, i, dtype or result.dtype) for x in operands))
    )


def in_common_type(function: Function, b: TensorBuilder, result: Ranked, *operands: Any) -> Tensor:
    """As `pointwise`, with a number first rounded to the tensors' type: a bfloat16 0.1 == 0.1."""
    dtype = result_dtype(*operands)
    assert dtype is not None
    rounded = (x if isinstance(x, Tensor) else b.value(x, dtype) for x in operands)
    return pointwise(function, b, result, *rounded, dtype=dtype)


def scaled_sum(sign: Function, b: TensorBuilder, result: Ranked, *operands: Any) -> Tensor:
    """Eager rounds numbers to the result's type first, and fuses the product into the sum."""
    x, other, alpha = (n if isinstance(n, Tensor) else b.value(n, result.dtype) for n in operands)
    if operands[-1] == 1:
        return pointwise(sign, b, result, x, other)

    def fused(p: Value, q: Value, scale: Value) -> Value:
        return b.multiply_add(q, scale if sign is operator.add else -scale, p)

    return pointwise(fused, b, result, x, other, alpha)


def scaling(function: Function, b: TensorBuilder, result: Ranked, x: Tensor, by: Any) -> Tensor:
    """As `pointwise`, but a factor or a divisor of one element is not rounded to 16 bits."""
    if isinstance(by, Tensor) and product(by.shape) == 1 and by.dtype is not result.dtype:
        return pointwise(function, b, result, x.to(result.dtype), by, dtype=result.dtype.widened)
    return pointwise(function, b, result, x, by)


def register(lowering: Callable[..., Tensor], functions: dict[str, Function]) -> None:
    """A row serves the op of its name, and that op's `Tensor` and `Scalar` overloads."""
    for name, function in functions.items():
        overloads = SCHEMAS.keys() & {name, f"{name}.Tensor", f"{name}.Scalar"}
        targets = (target for target in overloads if SCHEMAS[target].results == ("Tensor",))
        lowers(*targets)(partial(lowering, function))


def select(condition: Value, a: Value | float, b: Value | float) -> Value:
    return condition.builder.select(condition, a, b)


def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


def _whole(rounding: str, x: Value) -> Value:
    return x.math(rounding) if x.dtype.is_float else x


def _sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) if x.dtype.is_unsigned else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf) if x.dtype.is_float else x.builder.constant(False, BOOL)


def _ignoring_nan(extreme: Function, a: Value, b: Value) -> Value:
    return select(a.is_nan(), b, select(b.is_nan(), a, extreme(a, b)))


def lerp(start: Value, end: Value, weight: Value) -> Value:
    """Goes from the nearer end, so that both are met exactly."""
    is_near = abs(weight) < 0.5
    origin, share = select(is_near, start, end), select(is_near, weight, weight - 1)
    return start.builder.multiply_add(share, end - start, origin)


def _hypotenuse(a: Value, b: Value) -> Value:
    """The squares must not overflow. An infinite side outweighs a NaN."""
    if a.dtype is FLOAT64:
        longer = abs(a).maximum(abs(b))
        ratio = select(longer.eq(0), 0, abs(a).minimum(abs(b)) / longer)
        length = longer * (ratio * ratio + 1).math("sqrt")
    else:
        p, q = a.to(FLOAT64), b.to(FLOAT64)
        length = (p * p + q * q).math("sqrt").to(a.dtype)
    return select(_is_infinite(a) | _is_infinite(b), math.inf, length)


def _shifted(shift: Function, x: Value, count: Value) -> Value:
    """A count that is negative or too large shifts every bit out."""
    last = x.dtype.bits - 1
    return select((count < 0) | (count > last), shift(shift(x, last), 1), shift(x, count & last))


# Division


def _divisor(x: Value) -> Value:
    if not x.dtype.is_float:
        cast(TensorBuilder, x.builder).check(x.ne(0), "integer division by zero")
    return x


def _rounds_up(rest: Value, divisor: Value) -> Value:
    """Whether a division toward zero that left `rest` gave more than the exact quotient."""
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


def _remainder(x: Value, divisor: Value) -> Value:
    rest = x.remainder(_divisor(divisor))
    return select(_rounds_up(rest, divisor), rest + divisor, rest)


def floor_divide(x: Value, divisor: Value) -> Value:
    """Python's `//`. For floats that is not `floor(x / divisor)`: 1 // 0.1 is 9."""
    rest = x.remainder(_divisor(divisor))
    quotient = (x - rest) / divisor - _rounds_up(rest, divisor).to(x.dtype)
    if not x.dtype.is_float:
        return quotient
    below = quotient.math("floor")
    nearest = select(quotient - below > 0.5, below + 1, below)
    return select(divisor.eq(0), x / divisor, nearest.math("copysign", x / divisor))


@lowers("div.Tensor_mode", "div.Scalar_mode")
def divide(b: TensorBuilder, result: Ranked, x: Tensor, other: Any, mode: str | None) -> Tensor:
    def truncated(p: Value, q: Value) -> Value:
        exact = p / _divisor(q)
        # Between tensors, eager rounds the quotient to a 16-bit type before it truncates.
        is_tensor = isinstance(other, Tensor) and other.rank > 0
        return _whole("trunc", exact.to(result.dtype) if is_tensor else exact)

    modes: dict[str | None, Function] = {"trunc": truncated, "floor": floor_divide}
    return scaling(modes.get(mode, operator.truediv), b, result, x, other)


# Powers


def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.is_float:
        return base.math("powf", exponent)
    result, square = base.builder.constant(1, base.dtype), base
    for bit in range(base.dtype.bits):
        result = select((exponent >> bit & 1).ne(0), result * square, result)
        square = square * square
    return select((exponent < 0) & abs(base).ne(1), 0, result)


def _natural_power(base: Value, exponent: int) -> Value:
    if exponent < 2:
        return base if exponent else base.builder.constant(1, base.dtype)
    root = _natural_power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


_PLAIN_POWERS: dict[float, Function] = {
    **{n: partial(_natural_power, exponent=n) for n in range(5)},
    0.5: lambda x: x.math("sqrt"),
    -0.5: lambda x: x.math("rsqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def power(base: Value, exponent: Any) -> Value:
    """`base ** exponent` for an exponent that is a number, without a library call if possible."""
    if not base.dtype.is_float and isinstance(exponent, int):
        return _natural_power(base, exponent)
    if exponent in _PLAIN_POWERS:
        return _PLAIN_POWERS[exponent](base)
    return _power(base, base.builder.value(exponent, base.dtype))


@lowers("pow.Tensor_Scalar", has_exact_form=True)
def power_of_number(
    b: TensorBuilder, result: Ranked, x: Tensor, exponent: Any, *, is_rounded: bool
) -> Tensor:
    dtype = result.dtype

    def as_eager(base: Value) -> Value:
        """Its shortcuts end at the cube, and in bfloat16 they round each step."""
        if exponent in _PLAIN_POWERS and exponent < 4:
            return power(base.to(dtype) if dtype is BFLOAT16 else base, exponent)
        return _power(base, b.value(exponent, dtype).to(base.dtype))

    def at_run_time(base: Value) -> Value:
        """The shortcuts also change the result for minus infinity. Float16 has none."""
        chosen = as_eager(base)
        for n in () if dtype is FLOAT16 else (0.5, -0.5, 2, -2, 3):
            shortcut = power(base.to(dtype) if dtype is BFLOAT16 else base, n).to(base.dtype)
            chosen = select(b.value(exponent, FLOAT64).eq(n), shortcut, chosen)
        return chosen

    if isinstance(exponent, Real):
        return pointwise(at_run_time, b, result, x)
    is_exact = is_rounded and dtype.is_float
    return pointwise(as_eager if is_exact else partial(power, exponent=exponent), b, result, x)


# The rest

_MATH = ["sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf"]


register(
    pointwise,
    {
        **{name: partial(Value.math, function=name) for name in _MATH + TRIGONOMETRIC},
        **{name: partial(_whole, name) for name in ("floor", "ceil", "trunc")},
        "round": partial(_whole, "roundeven"),
        "frac": lambda x: x - x.math("trunc"),
        "reciprocal": lambda x: 1 / x,
        "neg": operator.neg,
        "abs": abs,
        "sign": _sign,
        "sgn": _sign,
        "copysign": lambda x, sign: x.math("copysign", sign),
        "atan2": lambda y, x: y.math("atan2", x),
        "hypot": _hypotenuse,
        "pow.Tensor_Tensor": _power,
        "maximum": Value.maximum,
        "minimum": Value.minimum,
        "fmax": partial(_ignoring_nan, Value.maximum),
        "fmin": partial(_ignoring_nan, Value.minimum),
        "clamp": clamp,
        "lerp": lerp,
        "addcmul": lambda x, p, q, scale: x.builder.multiply_add(scale * p, q, x),
        "bitwise_and": operator.and_,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "bitwise_not": operator.invert,
        "bitwise_left_shift": partial(_shifted, operator.lshift),
        "bitwise_left_shift.Tensor_Scalar": partial(_shifted, operator.lshift),
        "bitwise_right_shift": partial(_shifted, operator.rshift),
        "bitwise_right_shift.Tensor_Scalar": partial(_shifted, operator.rshift),
    },
)
register(
    in_common_type,
    {
        **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
        "eq": Value.eq,
        "ne": Value.ne,
        "isnan": Value.is_nan,
        "isinf": _is_infinite,
        "isfinite": lambda x: ~(x.is_nan() | _is_infinite(x)),
        "logical_and": lambda p, q: p.to(BOOL) & q.to(BOOL),
        "logical_or": lambda p, q: p.to(BOOL) | q.to(BOOL),
        "logical_xor": lambda p, q: p.to(BOOL) ^ q.to(BOOL),
        "logical_not": lambda x: x.eq(0),
        "pow.Scalar": _power,
        "remainder": _remainder,
        "remainder.Scalar_Tensor": _remainder,
        "fmod": lambda x, divisor: x.remainder(_divisor(divisor)),
    },
)
register(scaling, {"mul": operator.mul, "div": operator.truediv, "floor_divide": floor_divide})
register(scaled_sum, {"add": operator.add, "sub": operator.sub})


@lowers("rsub.Tensor", "rsub.Scalar")
def reversed_difference(
    b: TensorBuilder, result: Ranked, x: Tensor, other: Any, alpha: Any
) -> Tensor:
    return scaled_sum(operator.sub, b, result, other, x, alpha)


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(b: TensorBuilder, result: Ranked, condition: Tensor, *sides: Any) -> Tensor:
    def element(*index: Any) -> Value:
        values = (x.broadcast_at(index) if isinstance(x, Tensor) else x for x in sides)
        return select(condition.broadcast_at(index), *(b.value(x, result.dtype) for x in values))

    return b.tabulate(result, element)


@lowers("round.decimals")
def round_to_decimals(b: TensorBuilder, result: Ranked, x: Tensor, decimals: Dim) -> Tensor:
    digits = constant(decimals)
    scale = float(f"1e{abs(digits)}")
    there, back = (operator.mul, operator.truediv)[:: -1 if digits < 0 else 1]
    return pointwise(lambda v: back(there(v, scale).math("roundeven"), scale), b, result, x)


@lowers("nan_to_num")
def nan_to_num(b: TensorBuilder, result: Ranked, x: Tensor, *given: Any) -> Tensor:
    if not x.dtype.is_float:
        return x
    largest = largest_finite(x.dtype)
    nan, high, low = (d if n is None else n for n, d in zip(given, (0.0, largest, -largest)))

    def finite(v: Value) -> Value:
        bounded = select(v.eq(math.inf), high, select(v.eq(-math.inf), low, v))
        return select(v.is_nan(), nan, bounded)

    return x.map(finite)


@lowers("_to_copy")
def to_copy(b: TensorBuilder, result: Ranked, x: Tensor, *options: object) -> Tensor:
    return x.to(result.dtype)
