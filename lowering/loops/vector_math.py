"""Elementary functions of float32 as polynomials. LLVM would call the C library for each lane.

Each is within 3 units in the last place, of its result or else of 1 plus that (`ADDED_TO_ONE`).
Coefficients are minimax fits, lowest power first.
"""

import math
from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from torchloom.dialects.precision import ADDED_TO_ONE, AT_MOST_ZERO
from torchloom.lowering.builder.values import Value
from torchloom.shape_lib.dtypes import FLOAT32, INT32

# (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2
_EXP = (0.49999997, 0.16666543, 0.0416672, 0.008366538, 0.0013882515)
# (log(1 + f) - f) / f**2 for 1 + f from sqrt(1/2) to sqrt(2)
_LOG = (
    -0.49999988,
    0.33333325,
    -0.25001585,
    0.20001985,
    -0.16609056,
    0.14181635,
    -0.13242981,
    0.12905502,
    -0.07623061,
)
# erf(x) / x - 1 in x**2, for x up to 1
_ERF = (0.12837917, -0.37612626, 0.112836, -0.026854444, 0.005189535, -0.0008020841, 7.889119e-05)
# log(erfc(x)) in x - 1, for x from 1 to 4
_LOG_ERFC = (
    -1.8496056,
    -2.6389656,
    -0.84313494,
    -0.04142624,
    0.0097520035,
    -0.0017152696,
    0.00015453668,
)
# log2(erfc(x)) / x for x up to 4, fitted for the absolute error of erfc
_LOG2_ERFC = (
    -1.6279137,
    -0.91832864,
    -0.14896366,
    0.0294525,
    -0.0023022285,
    -0.00046157578,
    0.000100221325,
)
# 2**r for |r| <= 1/2
_EXP2 = (1, 0.693147, 0.24022242, 0.055507336, 0.009671517, 0.0013264739)

# The first part is so short that its product with any exponent is exact.
_LOG_2_HIGH = 355 / 512
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
_ROUNDER = 1.5 * 2**_FRACTION_BITS  # A sum with it is a whole number, which its low bits hold.
SQRT_HALF_BITS = 0x3F3504F3


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.builder.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = x.builder.multiply_add(result, x, coefficient)
    return result


def _at_most(x: Value, limit: float) -> Value:
    """Keeps NaN as `minimum` does, but in one instruction on x86."""
    return x.builder.select(x > limit, limit, x)


def _power_of_two(exponent: Value) -> Value:
    return (exponent + _EXPONENT_BIAS << _FRACTION_BITS).bitcast(FLOAT32)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """The float `q` and the integer `n` for which `exp(x)` is `(1 + q) * 2**n`."""
    fma = x.builder.multiply_add
    n = (x * (1 / math.log(2))).math("roundeven")
    r = fma(n, -_LOG_2_LOW, fma(n, -_LOG_2_HIGH, x))
    return fma(r * r, polynomial(r, _EXP), r), n.to(INT32)


def exp(x: Value) -> Value:
    # A result of zero is chosen rather than computed, because underflow is slow.
    b, vanishes = x.builder, x < -104
    q, n = _split_exp(b.select(vanishes, 0, _at_most(x, 89)))
    # Two factors reach the subnormal numbers and infinity, which one alone cannot.
    half = n >> 1
    return b.select(vanishes, 0, (q + 1) * _power_of_two(half) * _power_of_two(n - half))


def expm1(x: Value) -> Value:
    b = x.builder
    q, n = _split_exp(b.select(x < -20, -20, _at_most(x, 89)))
    half = _power_of_two(n - 1)  # All of it may be beyond float32.
    return b.select(n.eq(0), q, b.multiply_add(q, half, half - 0.5) * 2).math("copysign", x)


def tanh(x: Value) -> Value:
    q, n = _split_exp(_at_most(abs(x), 10) * 2)
    grown = x.builder.multiply_add(q, _power_of_two(n), _power_of_two(n) - 1)
    return (grown / (grown + 2)).math("copysign", x)


def erf(x: Value) -> Value:
    b, size = x.builder, _at_most(abs(x), 4)
    near = b.multiply_add(size, polynomial(size * size, _ERF), size)
    q, n = _split_exp(polynomial(size - 1, _LOG_ERFC))
    far = b.multiply_add(-1 - q, _power_of_two(n), 1)
    return b.select(size < 1, near, far).math("copysign", x)


def log(x: Value) -> Value:
    b, fma, is_subnormal = x.builder, x.builder.multiply_add, x < 2.0 ** (1 - _EXPONENT_BIAS)
    bits = b.select(is_subnormal, x * 2.0**_FRACTION_BITS, x).bitcast(INT32)
    exponent = bits - SQRT_HALF_BITS >> _FRACTION_BITS
    f = (bits - (exponent << _FRACTION_BITS)).bitcast(FLOAT32) - 1
    n = b.select(is_subnormal, exponent - _FRACTION_BITS, exponent).to(FLOAT32)
    ordinary = fma(n, _LOG_2_HIGH, fma(f * f, polynomial(f, _LOG), n * _LOG_2_LOW) + f)
    special = b.select(x.eq(0), -math.inf, b.select(x < 0, math.nan, x))
    return b.select((x > 0) & (x < math.inf), ordinary, special)


def log1p(x: Value) -> Value:
    """Corrects `log(1 + x)` for what the sum lost in rounding."""
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + x.builder.select(correction.is_nan(), 0, correction)


def _exp_beside_one(x: Value) -> Value:
    # Half of the power is taken, because all of it may be beyond float32.
    return _exp_with_one_power(_at_most(x.builder.select(x < -30, -30, x), 89), -1)


def _exp_below_one(x: Value) -> Value:
    # The power is raised until it is normal for the least subnormal result. Below that it is zero.
    vanishing = -(_EXPONENT_BIAS + _FRACTION_BITS + 1) * math.log(2)
    return _exp_with_one_power(x.builder.select(x < vanishing, vanishing, x), _FRACTION_BITS + 1)


def _exp_with_one_power(x: Value, raised: int) -> Value:
    """As a polynomial times a power of two, whose exponent is `raised` to keep it in range."""
    fma, shifter = x.builder.multiply_add, _ROUNDER + _EXPONENT_BIAS + raised
    shifted = fma(x, 1 / math.log(2), shifter)
    r = fma(n := shifted - shifter, -_LOG_2_LOW, fma(n, -_LOG_2_HIGH, x))
    return polynomial(r, [c / 2**raised for c in (1, 1, *_EXP)]) * _low_bits_as_exponent(shifted)


def _erf_beside_one(x: Value) -> Value:
    size, shifter = _at_most(abs(x), 4), _ROUNDER + _EXPONENT_BIAS
    power = size * polynomial(size, _LOG2_ERFC)
    shifted = power + shifter
    fraction = polynomial(power - (shifted - shifter), [-c for c in _EXP2])
    return x.builder.multiply_add(fraction, _low_bits_as_exponent(shifted), 1).math("copysign", x)


def _low_bits_as_exponent(x: Value) -> Value:
    return (x.bitcast(INT32) << _FRACTION_BITS).bitcast(FLOAT32)


_APPROXIMATIONS = {f"math.{f.__name__}": f for f in (exp, expm1, tanh, erf, log, log1p)}
_BESIDE_ONE = _APPROXIMATIONS | {"math.exp": _exp_beside_one, "math.erf": _erf_beside_one}


def approximation_of(op: Operation) -> Callable[[Value], Value] | None:
    """What replaces `op` on float32 in loops, if anything does."""
    if op.name == "math.exp" and AT_MOST_ZERO in op.attributes:
        return _exp_below_one
    return (_BESIDE_ONE if ADDED_TO_ONE in op.attributes else _APPROXIMATIONS).get(op.name)
