"""Where a tensor is not zero: a stable sort of the mask puts those positions first."""

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.views import shaped
from torchloom.shape_lib.dtypes import BOOL, INT64
from torchloom.shape_lib.indices import unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, equal, maximum, minimum, product


@lowers("nonzero_static")
def nonzero_static(b: TensorBuilder, result: Ranked, x: Tensor, size: Dim, fill: Dim) -> Tensor:
    if 0 in x.shape:
        return b.full(result, fill)
    count = product(x.shape)
    is_set, listed = shaped(x.to(BOOL), (1, count)), minimum(size, count)
    positions = b.sort(is_set, listed)

    def coordinate(row: Dim, axis: Dim) -> Value:
        position, value = b.index(positions[0, row], 0, count - 1), b.constant(0, INT64)
        for n, i in enumerate(unravel(position, [maximum(n, 1) for n in x.shape])):
            value = b.select(equal(axis, n), i, value)
        return b.select(is_set[0, position], value, fill)

    def element(row: Dim, axis: Dim) -> Value:
        return b.when(row < listed, lambda: coordinate(row, axis), lambda: b.value(fill, INT64))

    return b.tabulate(result, element)
