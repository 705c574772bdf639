"""Elementwise ops: broadcasting, and PyTorch's choice of the result type."""

from functools import reduce
from itertools import zip_longest
from typing import TypeAlias

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import BOOL, FLOAT32, INT64, KIND_ORDER, DType
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import TensorMeta, dtype_argument, require, rule, same_size
from torchloom.shape_lib.symbolic import Cond, Dim, Float, Real, Truth

Scalar: TypeAlias = Dim | Float | Truth
Operand: TypeAlias = TensorMeta | Scalar | None


def broadcast(*operands: Operand) -> Shape | None:
    """The common shape of the tensors among `operands`. A dynamic size never broadcasts."""
    tensors = [x for x in operands if isinstance(x, TensorMeta)]
    if any(x.shape is None for x in tensors):
        return None
    misfit = f"shapes {' and '.join(str(list(x.dims)) for x in tensors)} do not broadcast"

    def common(a: Dim, b: Dim) -> Dim:
        return b if a == 1 else a if b == 1 else same_size(a, b, misfit)

    axes = zip_longest(*(reversed(x.dims) for x in tensors), fillvalue=1)
    return tuple(reduce(common, sizes) for sizes in axes)[::-1]


def scalar_dtype(x: Scalar) -> DType:
    if isinstance(x, bool | Cond):
        return BOOL
    return FLOAT32 if isinstance(x, float | Real) else INT64


def result_dtype(*operands: Operand) -> DType | None:
    """As `torch.result_type`: 0-d tensors, and then numbers, count only if of a higher kind."""
    tiers: list[list[DType]] = [[], [], []]
    for x in operands:
        if isinstance(x, TensorMeta):
            if x.dtype is None:
                return None
            tiers[x.shape == ()].append(x.dtype)
        elif x is not None:
            tiers[2].append(scalar_dtype(x))
    candidates = [reduce(dtypes.promote, tier) for tier in tiers if tier]
    result = max(candidates, key=lambda dtype: KIND_ORDER[dtype.kind])
    # A tensor of unknown rank may be in either of the first two tiers.
    unranked = any(isinstance(x, TensorMeta) and x.shape is None for x in operands)
    rivals = {dtype for dtype in tiers[0] + tiers[1] if dtype.kind == result.kind}
    return None if unranked and len(rivals) > 1 else result


@rule("mul.Tensor", "mul.Scalar", "maximum", "minimum", "round", "abs", "neg", "relu")
def promoted(*operands: Operand) -> TensorMeta:
    return TensorMeta(broadcast(*operands), result_dtype(*operands))


@rule("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar")
def scaled_sum(x: TensorMeta, other: Operand, alpha: Scalar) -> TensorMeta:
    result = promoted(x, other)
    fits = result.dtype is None or result.dtype.is_float or not scalar_dtype(alpha).is_float
    require(fits, f"alpha must be an integer for integer tensors, but is {alpha}")
    return result


@rule("div.Tensor", "div.Scalar")
def floating(*operands: Operand) -> TensorMeta:
    dtype = result_dtype(*operands)
    return TensorMeta(broadcast(*operands), dtype if dtype is None or dtype.is_float else FLOAT32)


@rule("clamp")
def clamp(x: TensorMeta, low: Operand, high: Operand) -> TensorMeta:
    require(low is not None or high is not None, "min and max must not both be None")
    return promoted(x, low, high)


@rule("_to_copy")
def to_copy(x: TensorMeta, dtype: Dim | None, *placement: object) -> TensorMeta:
    return TensorMeta(x.shape, dtype_argument(dtype, x.dtype))
