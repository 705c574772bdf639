"""Elementwise ops, grouped by the dtypes that they take and give."""

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, FLOATS, INTEGERS
from torchloom.shape_lib.meta import (
    TensorMeta,
    dtype_argument,
    require,
    rule,
)
from torchloom.shape_lib.operands import (
    Operand,
    Scalar,
    broadcast,
    require_fits,
    require_same_dtype,
    result_dtype,
    scalar_dtype,
)
from torchloom.shape_lib.ops import always, declare
from torchloom.shape_lib.symbolic import Dim, Float

TRIGONOMETRIC = [f"{a}{f}{h}" for f in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")]


def _either(*names: str) -> list[str]:
    """For each op, its `.Tensor` and `.Scalar` overloads."""
    return [f"{name}.{overload}" for name in names for overload in ("Tensor", "Scalar")]


@rule(*_either("mul"), "maximum", "minimum", "fmax", "fmin", "sign", "sgn")
def promoted(*operands: Operand) -> TensorMeta:
    return TensorMeta(broadcast(*operands), result_dtype(*operands))


@rule("round", "floor", "ceil", "trunc", "floor_divide", "floor_divide.Scalar", rounds=True)
@rule("abs", "neg", "relu", *_either("remainder", "fmod"), "remainder.Scalar_Tensor")
@rule("pow.Tensor_Tensor", "pow.Scalar")
def numeric(*operands: Operand) -> TensorMeta:
    (result := promoted(*operands)).require_dtype(*INTEGERS, *FLOATS)
    return result


@rule(*_either("bitwise_and", "bitwise_or", "bitwise_xor"), "bitwise_not")
def bitwise(*operands: Operand) -> TensorMeta:
    (result := promoted(*operands)).require_dtype(BOOL, *INTEGERS)
    return result


@rule("bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar")
@rule("bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar")
def integral(*operands: Operand) -> TensorMeta:
    (result := promoted(*operands)).require_dtype(*INTEGERS)
    return result


@rule(*_either("div", "copysign"), "reciprocal", "sqrt", "rsqrt", "erf", "sigmoid", "atan2")
@rule("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", *TRIGONOMETRIC)
def floating(*operands: Operand) -> TensorMeta:
    dtype = result_dtype(*operands)
    return TensorMeta(broadcast(*operands), dtype if dtype is None or dtype.is_float else FLOAT32)


declare("mul.Scalar", "div.Scalar", is_identity=lambda number: number == 1)


@rule(*_either("eq", "ne", "lt", "le", "gt", "ge"), "isnan", "isinf", "isfinite")
@rule("logical_and", "logical_or", "logical_xor", "logical_not")
def predicate(*operands: Operand) -> TensorMeta:
    return TensorMeta(broadcast(*operands), BOOL)


@rule("silu", "mish", "hardswish", "hardsigmoid", "leaky_relu", "elu", "softplus", "log_sigmoid")
@rule("hardshrink", "frac")
def of_floats(x: TensorMeta, *parameters: object) -> TensorMeta:
    x.require_dtype(*FLOATS)
    return TensorMeta(x.shape, x.dtype)


rule("round.decimals", rounds=True)(of_floats)


@rule("hypot")
def hypotenuse(a: TensorMeta, b: TensorMeta) -> TensorMeta:
    return of_floats(promoted(a, b))


@rule("gelu")
def gelu(x: TensorMeta, approximate: str) -> TensorMeta:
    known = approximate in ("none", "tanh")
    require(known, f"approximate must be 'none' or 'tanh', but is '{approximate}'")
    return of_floats(x)


@rule("_prelu_kernel")
def prelu(x: TensorMeta, weight: TensorMeta) -> TensorMeta:
    require_same_dtype(x, weight, "weight")
    return of_floats(promoted(x, weight))


@rule("threshold")
def with_levels(x: TensorMeta, *levels: Scalar) -> TensorMeta:
    for level in levels:
        require_fits(level, x.dtype and x.dtype.widened, "a level")
    return numeric(x)


@rule("hardtanh")
def hardtanh(x: TensorMeta, low: Scalar, high: Scalar) -> TensorMeta:
    wraps = x.dtype in (dtypes.UINT8, dtypes.UINT16) and any(
        isinstance(n, int | float) and n < 0 for n in (low, high)
    )
    require(not wraps, f"the limits of a {x.dtype} must not be negative, but are {low} and {high}")
    return with_levels(x, low, high)


@rule("nan_to_num")
def nan_to_num(x: TensorMeta, *replacements: Float | None) -> TensorMeta:
    return promoted(x)


@rule(*_either("add"))
def scaled_sum(x: TensorMeta, other: Operand, alpha: Scalar) -> TensorMeta:
    result = promoted(x, other)
    fits = result.dtype is None or result.dtype.is_float or not scalar_dtype(alpha).is_float
    require(fits, f"alpha must be an integer for integer tensors, but is {alpha}")
    return result


@rule(*_either("sub", "rsub"))
def scaled_difference(x: TensorMeta, other: Operand, alpha: Scalar) -> TensorMeta:
    has_bool = BOOL in (result_dtype(x), result_dtype(other))
    require(not has_bool, "bools cannot be subtracted; use ^ or ~")
    return scaled_sum(x, other, alpha)


@rule("addcmul")
def add_product(x: TensorMeta, a: TensorMeta, b: TensorMeta, value: Scalar) -> TensorMeta:
    return numeric(x, a, b)


@rule("div.Tensor_mode", "div.Scalar_mode", rounds=True)
def rounded_quotient(x: TensorMeta, other: Operand, mode: str | None) -> TensorMeta:
    known = mode in (None, "trunc", "floor")
    require(known, f"rounding_mode must be None, 'trunc' or 'floor', but is '{mode}'")
    return floating(x, other) if mode is None else numeric(x, other)


@rule("pow.Tensor_Scalar")
def power(x: TensorMeta, exponent: Scalar) -> TensorMeta:
    result = promoted(x, exponent)
    if result.dtype in INTEGERS and isinstance(exponent, Dim):
        require(exponent >= 0, f"an integer's exponent must not be negative, but is {exponent}")
    return result


@rule(*_either("lerp"))
def lerp(x: TensorMeta, end: TensorMeta, weight: Operand) -> TensorMeta:
    require_same_dtype(x, end, "end")
    if isinstance(weight, TensorMeta) and weight.shape != ():
        require_same_dtype(x, weight, "weight")
    return of_floats(TensorMeta(broadcast(x, end, weight), x.dtype))


@rule("clamp", "clamp.Tensor")
def clamp(x: TensorMeta, low: Operand, high: Operand) -> TensorMeta:
    require(low is not None or high is not None, "min and max must not both be None")
    result = numeric(x, low, high)
    require_fits(low, result.dtype, "min")
    require_fits(high, result.dtype, "max")
    return result


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(condition: TensorMeta, a: Operand, b: Operand) -> TensorMeta:
    condition.require_dtype(BOOL, dtypes.UINT8, name="condition")
    return TensorMeta(broadcast(condition, a, b), result_dtype(a, b))


@rule("_to_copy", is_cast=True, is_identity=always, is_cheap_to_repeat=True)
def to_copy(x: TensorMeta, dtype: Dim | None, *placement: object) -> TensorMeta:
    return TensorMeta(x.shape, dtype_argument(dtype, x.dtype))
