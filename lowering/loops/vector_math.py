"""Elementary functions of float32 as polynomials. LLVM would call the C library for each lane.

Each is within 3 units in the last place. Coefficients are minimax fits, lowest power first.
"""

import math
from collections.abc import Callable, Sequence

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

# The first part is so short that its product with any exponent is exact.
_LOG_2_HIGH = 355 / 512
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.builder.constant(coefficients[-1], FLOAT32)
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
    return fma(r * r, _polynomial(r, _EXP), r), n.to(INT32)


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
    near = b.multiply_add(size, _polynomial(size * size, _ERF), size)
    q, n = _split_exp(_polynomial(size - 1, _LOG_ERFC))
    far = b.multiply_add(-1 - q, _power_of_two(n), 1)
    return b.select(size < 1, near, far).math("copysign", x)


def log(x: Value) -> Value:
    b, fma, is_subnormal = x.builder, x.builder.multiply_add, x < 2.0 ** (1 - _EXPONENT_BIAS)
    bits = b.select(is_subnormal, x * 2.0**_FRACTION_BITS, x).bitcast(INT32)
    exponent = bits - _SQRT_HALF_BITS >> _FRACTION_BITS
    f = (bits - (exponent << _FRACTION_BITS)).bitcast(FLOAT32) - 1
    n = b.select(is_subnormal, exponent - _FRACTION_BITS, exponent).to(FLOAT32)
    ordinary = fma(n, _LOG_2_HIGH, fma(f * f, _polynomial(f, _LOG), n * _LOG_2_LOW) + f)
    special = b.select(x.eq(0), -math.inf, b.select(x < 0, math.nan, x))
    return b.select((x > 0) & (x < math.inf), ordinary, special)


def log1p(x: Value) -> Value:
    """Corrects `log(1 + x)` for what the sum lost in rounding."""
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + x.builder.select(correction.is_nan(), 0, correction)


APPROXIMATIONS: dict[str, Callable[..., Value]] = {
    f"math.{function.__name__}": function for function in (exp, expm1, tanh, erf, log, log1p)
}
"""By the name of the op that each replaces in loops."""
