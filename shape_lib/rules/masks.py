"""Ops that find the nonzero elements of a tensor."""

from torchloom.shape_lib.dtypes import INT64
from torchloom.shape_lib.meta import TensorMeta, require_at_least, rule
from torchloom.shape_lib.symbolic import Dim


@rule("nonzero_static")
def nonzero_static(x: TensorMeta, size: Dim, fill: Dim) -> TensorMeta:
    require_at_least([size], 0, "size")
    return TensorMeta((size, x.rank), INT64)
