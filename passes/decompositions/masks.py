"""Selection by a mask. `item` reads the number of set elements, which becomes a dynamic size."""

from typing import Any

from torchloom.dialects.shorthands import Ops, converted
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.dtypes import BOOL
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.operands import at_least_1d
from torchloom.shape_lib.rules.elementwise import predicate
from torchloom.shape_lib.symbolic import maximum, minimum, product


@decomposes("nonzero")
def nonzero(ops: Ops, x: TensorMeta) -> Any:
    mask = converted(ops, x, BOOL)
    count = ops("item", ops("sum", mask, None))
    # The clamp changes nothing, but gives the symbolic size a known range.
    return ops("nonzero_static", mask, maximum(minimum(count, product(x.dims)), 0), -1)


@decomposes("nonzero_numpy", "where")
def nonzero_by_axis(ops: Ops, x: TensorMeta) -> Any:
    return ops("unbind.int", nonzero(ops, ops("view", x, list(at_least_1d(x)))), 1)


@decomposes("masked_select")
def masked_select(ops: Ops, x: TensorMeta, mask: TensorMeta) -> Any:
    mask.require_dtype(BOOL, name="mask")
    shape = list(predicate(x, mask).dims)
    x, mask = (ops("flatten.using_ints", ops("expand", y, shape, False), 0, -1) for y in (x, mask))
    return ops("index_select", x, 0, *nonzero_by_axis(ops, mask))
