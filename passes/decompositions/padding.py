"""`F.pad`: one op for every mode."""

from collections.abc import Sequence
from typing import Any

from torchloom.dialects.shorthands import Ops
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta, require
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.symbolic import Dim, Float

_OPS = {
    "constant": "constant_pad_nd",
    "reflect": "reflection_pad{}d",
    "replicate": "replication_pad{}d",
    "circular": "_pad_circular",
}


@decomposes("pad", layout=Layout.PAD)
def pad_by_mode(ops: Ops, x: TensorMeta, pad: Sequence[Dim], mode: str, value: Float | None) -> Any:
    require(mode in _OPS, f"mode must be one of {', '.join(_OPS)}, but is '{mode}'")
    if mode == "constant":
        return ops(_OPS[mode], x, pad, 0 if value is None else value)
    require(value in (None, 0), f"mode '{mode}' takes no value, but it is {value}")
    require(len(pad) in (2, 4, 6), f"pad must have 2, 4 or 6 entries, but is {list(pad)}")
    return ops(_OPS[mode].format(len(pad) // 2), x, pad)
