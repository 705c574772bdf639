"""Sorting, as a `topk` of all elements. It is always stable."""

from typing import Any

from torchloom.dialects.shorthands import Ops
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta, axis_of
from torchloom.shape_lib.operands import at_least_1d
from torchloom.shape_lib.symbolic import Dim


@decomposes("sort")
def sort(ops: Ops, x: TensorMeta, dim: Dim, descending: bool) -> Any:
    return ops("topk", x, at_least_1d(x)[axis_of(dim, x.rank)], dim, descending, True)


decomposes.each(
    {
        "sort.stable": lambda ops, x, stable, *options: sort(ops, x, *options),
        "argsort": lambda *arguments: sort(*arguments)[1],
    }
)
