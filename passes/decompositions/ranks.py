"""The median of a whole tensor."""

import math
from functools import partial
from typing import Any

from torchloom.dialects.shorthands import Ops
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.operands import known_dtype
from torchloom.shape_lib.symbolic import maximum, product


def median_of_all(target: str, ops: Ops, x: TensorMeta) -> Any:
    """An empty tensor gives NaN, or the integer that x86-64 makes of it."""
    dtype, count = known_dtype(x), product(x.dims)
    nan = math.nan if dtype.is_float else dtype.lowest if dtype.bits >= 32 else 0
    padded = ops("constant_pad_nd", ops("view", x, [count]), [0, maximum(1 - count, 0)], nan)
    return ops(target, padded, 0, False)[0]


for _name in ("median", "nanmedian"):
    decomposes(_name)(partial(median_of_all, f"{_name}.dim"))
