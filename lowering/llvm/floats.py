"""Conversions to and from 16-bit floats, in integer ops where LLVM would call a missing library."""

from torchloom.base.target import Target
from torchloom.lowering.llvm.writer import FunctionWriter, Operand, literal
from torchloom.shape_lib.dtypes import BFLOAT16, DType

_SIGNLESS = 0x7FFFFFFF


def widen(w: FunctionWriter, x: Operand, dtype: DType, target: Target) -> Operand:
    """A 16-bit float as a float32."""
    if dtype is not BFLOAT16 and target.converts_float16:
        return w.cast("fpext", w.cast("bitcast", x, "half"), "float")
    bits = w.cast("zext", x, "i32")
    if dtype is BFLOAT16:
        return w.cast("bitcast", w.binary("shl", bits, 16), "float")
    # In a float32's fields the number is 2**112 too small, subnormal or not.
    fields = w.binary("shl", w.binary("and", bits, 0x7FFF), 13)
    finite = w.cast(
        "bitcast", w.binary("fmul", w.cast("bitcast", fields, "float"), 2.0**112), "i32"
    )
    magnitude = w.select(
        w.binary("icmp uge", fields, 0x7C00 << 13), w.binary("or", fields, 0xFF << 23), finite
    )
    sign = w.binary("shl", w.binary("and", bits, 0x8000), 16)
    return w.cast("bitcast", w.binary("or", magnitude, sign), "float")


def narrow(w: FunctionWriter, x: Operand, dtype: DType, target: Target) -> Operand:
    """A float32 as the nearest 16-bit float; ties go to the even one."""
    if dtype is not BFLOAT16 and target.converts_float16:
        return w.cast("bitcast", w.cast("fptrunc", x, "half"), "i16")
    bits, is_nan = w.cast("bitcast", x, "i32"), w.binary("fcmp uno", x, x)
    if dtype is BFLOAT16:
        return w.cast(
            "trunc", w.select(is_nan, literal(bits.type, 0x7FC0), _rounded(w, bits, 16)), "i16"
        )
    magnitude = w.binary("and", bits, _SIGNLESS)
    normal = w.intrinsic(
        "umin", _rounded(w, w.binary("sub", magnitude, 112 << 23), 13), literal(bits.type, 0x7C00)
    )
    # Adding a half makes the processor round to a subnormal's last place.
    shifted = w.binary("fadd", w.cast("bitcast", magnitude, "float"), 0.5)
    subnormal = w.binary("sub", w.cast("bitcast", shifted, "i32"), 126 << 23)
    result = w.select(w.binary("icmp ult", magnitude, 113 << 23), subnormal, normal)
    result = w.select(is_nan, literal(bits.type, 0x7E00), result)
    sign = w.binary("and", w.binary("lshr", bits, 16), 0x8000)
    return w.cast("trunc", w.binary("or", result, sign), "i16")


def _rounded(w: FunctionWriter, bits: Operand, dropped: int) -> Operand:
    is_odd = w.binary("and", w.binary("lshr", bits, dropped), 1)
    return w.binary(
        "lshr", w.binary("add", w.binary("add", bits, (1 << dropped - 1) - 1), is_odd), dropped
    )
