"""Elementwise ops that are other ones with some arguments filled in, and dropout."""

from typing import Any

from torchloom.dialects.shorthands import Ops, converted, filled, same_as
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import BOOL, FLOATS
from torchloom.shape_lib.meta import TensorMeta, axis_of, require
from torchloom.shape_lib.operands import Scalar, known_dtype
from torchloom.shape_lib.symbolic import Dim, Float, equal, real

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_SYNONYMS = {
    **{
        f"__{name}__.{overload}": f"bitwise_{name}.{overload}"
        for name in ("and", "or", "xor")
        for overload in ("Tensor", "Scalar")
    },
    "__lshift__.Tensor": "bitwise_left_shift.Tensor",
    "__lshift__.Scalar": "bitwise_left_shift.Tensor_Scalar",
    "__rshift__.Tensor": "bitwise_right_shift.Tensor",
    "__rshift__.Scalar": "bitwise_right_shift.Tensor_Scalar",
    "clip": "clamp",
    "clip.Tensor": "clamp.Tensor",
    "max.other": "maximum",
    "min.other": "minimum",
}


decomposes.each({name: same_as(target) for name, target in _SYNONYMS.items()})
decomposes.each(
    {
        "square": same_as("pow.Tensor_Scalar", 2),
        "relu6": same_as("hardtanh", 0, 6),
        "selu": same_as("elu", _SELU_ALPHA, _SELU_SCALE, 1),
        "celu": lambda ops, x, alpha: ops("elu", x, alpha, 1, real("div", 1, alpha)),
        "clamp_min": same_as("clamp", None),
        "clamp_min.Tensor": same_as("clamp.Tensor", None),
        "clamp_max": lambda ops, x, high: ops("clamp", x, None, high),
        "clamp_max.Tensor": lambda ops, x, high: ops("clamp.Tensor", x, None, high),
    }
)


@decomposes("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(ops: Ops, x: TensorMeta, mask: TensorMeta, value: TensorMeta | Scalar) -> Any:
    mask.require_dtype(BOOL, name="mask")
    if not isinstance(value, TensorMeta):
        return ops("where.self", mask, filled(ops, [], value, known_dtype(x)), x)
    value.with_rank(0, name="value")
    return ops("where.self", mask, converted(ops, value, known_dtype(x)), x)


@decomposes("prelu")
def prelu(ops: Ops, x: TensorMeta, weight: TensorMeta) -> Any:
    count = (*weight.with_rank(0, 1, name="weight"), 1)[0]
    channels = x.dims[1] if x.rank > 1 else 1
    fits = count == 1 or equal(count, channels)
    require(fits, f"weight must have 1 or {channels} elements, but has {count}")
    shape = [count, *[1] * (x.rank - 2)] if x.rank > 1 else []
    return ops("_prelu_kernel", x, ops("view", weight, shape))


def halves(ops: Ops, x: TensorMeta, dim: Dim) -> list[Any]:
    """The values and the gates of a gated linear unit, in the type that arithmetic runs in."""
    x.require_dtype(*FLOATS)
    require(x.rank > 0, "a tensor without dimensions cannot be halved")
    size, wide = x.dims[axis_of(dim, x.rank)], converted(ops, x, known_dtype(x).widened)
    require(equal(size % 2, 0), f"dimension {dim} must have an even size, but has {size}")
    return [ops("narrow", wide, dim, start, size // 2) for start in (0, size // 2)]


@decomposes("glu")
def gated_linear_unit(ops: Ops, x: TensorMeta, dim: Dim) -> Any:
    value, gate = halves(ops, x, dim)
    return converted(ops, ops("mul.Tensor", value, ops("sigmoid", gate)), x.dtype)


@decomposes("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(ops: Ops, x: TensorMeta, p: Float, train: bool) -> TensorMeta:
    require(not isinstance(p, float) or 0 <= p <= 1, f"p must be from 0 to 1, but is {p}")
    require(not train or p == 0, "dropout in training mode is random: call .eval() on the model")
    return x


@decomposes("native_dropout")
def dropout_with_mask(ops: Ops, x: TensorMeta, p: Float, train: bool | None) -> Any:
    return dropout(ops, x, p, train is not False), filled(ops, x.dims, True, BOOL)


@decomposes("_assert_async", "_assert_async.msg")
def assertion(ops: Ops, x: TensorMeta, message: str = "the value must not be zero") -> tuple[()]:
    require(ops("item", converted(ops, x, BOOL)), message)
    return ()
