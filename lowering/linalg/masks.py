"""Where a tensor is not zero: a running count gives each such element its row."""

from torchloom.lowering.builder.arithmetic import integer_type_for
from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.elementwise import select
from torchloom.lowering.linalg.reductions import SUM, running
from torchloom.lowering.linalg.views import shaped
from torchloom.shape_lib.dtypes import BOOL, INT64
from torchloom.shape_lib.indices import unravel
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, equal, maximum, product


@lowers("nonzero_static")
def nonzero_static(b: TensorBuilder, result: Ranked, x: Tensor, size: Dim, fill: Dim) -> Tensor:
    if 0 in x.shape:
        return b.full(result, fill)
    flat = Ranked((1, product(x.shape)), integer_type_for(product(x.shape), size))
    is_set = shaped(x.to(BOOL), flat.shape)
    counts = running(SUM, is_set.to(flat.dtype), 1)
    # Counts start at one, which leaves place zero for all that is not wanted.
    places = b.tabulate(
        Ranked(flat.shape, INT64), lambda *i: select(is_set[i] & (counts[i] <= size), counts[i], 0)
    )
    missing = b.full(Ranked((1, size + 1), flat.dtype), -1)
    found = b.scatter("replace", missing, b.tabulate(flat, lambda _, n: n), places)

    def coordinate(row: Dim, axis: Dim) -> Value:
        position, value = found[0, row + 1], b.constant(0, INT64)
        index = unravel(b.index(position.maximum(0), 0), [maximum(n, 1) for n in x.shape])
        for n, i in enumerate(index):
            value = b.select(equal(axis, n), i, value)
        return b.select(position < 0, fill, value)

    return b.tabulate(result, coordinate)
