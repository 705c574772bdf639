"""How PyTorch brings tensors and numbers together: broadcasting, and the choice of a dtype."""

import math
from functools import reduce
from itertools import zip_longest
from typing import TypeAlias

import numpy as np

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.dtypes import BFLOAT16, BOOL, FLOAT32, INT64, KIND_ORDER, DType
from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import (
    TensorMeta,
    UnknownRankError,
    require,
    require_shape,
    same_size,
)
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


def known_dtype(x: TensorMeta) -> DType:
    """The dtype. Like `x.dims`, it raises if that is unknown, and the rule then infers nothing."""
    if x.dtype is None:
        raise UnknownRankError
    return x.dtype


def largest_finite(dtype: DType) -> float:
    return (2 - 2**-7) * 2.0**127 if dtype is BFLOAT16 else float(np.finfo(dtype.numpy).max)


def epsilon(dtype: DType) -> float:
    """The step from 1 to the next float."""
    return 2.0**-7 if dtype is BFLOAT16 else float(np.finfo(dtype.numpy).eps)


def require_fits(number: Operand, dtype: DType | None, name: str) -> None:
    """Rejects a number that overflows `dtype`. Negative ones may wrap into an unsigned type."""
    if dtype is None or dtype is BOOL or not isinstance(number, int | float):
        return
    if dtype.is_float:
        fits = not math.isfinite(number) or abs(number) <= largest_finite(dtype)
    else:
        wraps = dtype.is_unsigned and isinstance(number, int)
        fits = (-dtype.highest if wraps else dtype.lowest) <= number <= dtype.highest
    require(fits, f"{name} does not fit {dtype}: it is {number}")


def require_same_dtype(x: TensorMeta, other: TensorMeta, name: str) -> None:
    if x.dtype is not None:
        other.require_dtype(x.dtype, name=name)


def at_least_1d(x: TensorMeta) -> Shape:
    return x.dims or (1,)


def require_gradient_of(result: TensorMeta, gradient: TensorMeta) -> None:
    """`result` is what the forward op gives."""
    gradient.require_dtype(*dtypes.FLOATS, name="grad_output")
    require_same_dtype(result, gradient, "grad_output")
    if result.shape is not None and gradient.shape is not None:
        require_shape(gradient.shape, result.shape, "grad_output")
