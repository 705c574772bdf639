"""`pow` and `fmod` of float32 in vector code. LLVM would call the C library for each lane."""

import math

from torchloom.lowering.builder.values import Value
from torchloom.lowering.loops.vector_math import SQRT_HALF_BITS, polynomial
from torchloom.shape_lib.dtypes import FLOAT32, FLOAT64, INT32, INT64

# log2((1 + s) / (1 - s)) / s in s**2, and 2**r in r. Both are Taylor series.
_LOG_2 = [2 / (2 * k + 1) / math.log(2) for k in range(6)]
_EXP_2 = [math.log(2) ** k / math.factorial(k) for k in range(9)]
# Adding it rounds a float64 to a whole number, and leaves that number's exponent field in the low
# bits.
_FLOAT64_ROUNDER = 1.5 * 2**52 + 1023
_BEYOND_FLOAT32 = 160  # an exponent


def _log2(x: Value) -> Value:
    """Of a float32 that is not negative, as a float64."""
    b, is_subnormal = x.builder, x < 2.0**-126
    bits = b.select(is_subnormal, x * 2.0**23, x).bitcast(INT32)
    exponent = bits - SQRT_HALF_BITS >> 23
    fraction = (bits - (exponent << 23)).bitcast(FLOAT32).to(FLOAT64)
    whole = b.select(is_subnormal, exponent - 23, exponent).to(FLOAT32)
    whole = b.select(x.eq(0), -math.inf, b.select(x < math.inf, whole, x))
    s = (fraction - 1) / (fraction + 1)
    return b.multiply_add(s, polynomial(s * s, _LOG_2), whole.to(FLOAT64))


def _exp2(x: Value) -> Value:
    b, limit = x.builder, _BEYOND_FLOAT32
    x = b.select(x > limit, limit, x)
    x = b.select(x < -limit, -limit, x)
    shifted = x + _FLOAT64_ROUNDER
    scale = (shifted.bitcast(INT64) << 52).bitcast(FLOAT64)
    return polynomial(x - (shifted - _FLOAT64_ROUNDER), _EXP_2) * scale


def power(x: Value, y: Value) -> Value:
    """It is computed in float64, so all but a few results in a thousand are correctly rounded."""
    b, size = x.builder, abs(x)
    result = _exp2(y.to(FLOAT64) * _log2(size)).to(FLOAT32)
    result = b.select(y.eq(0) | x.eq(1) | (size.eq(1) & abs(y).eq(math.inf)), 1, result)
    is_whole, half = y.math("floor").eq(y), y * 0.5
    result = b.select(is_whole & half.math("floor").ne(half), result.math("copysign", x), result)
    return b.select(~is_whole & (x < 0) & (size < math.inf), math.nan, result)


def remainder_of_power_of_two(x: Value, divisor: float) -> Value:
    """C's `fmod`. Every step is exact, if `divisor` is a power of two and at least 1."""
    return (x - (x * (1 / divisor)).math("trunc") * divisor).math("copysign", x)
