"""Numbers that are read out of tensors."""

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.dtypes import FLOAT64, INT64
from torchloom.shape_lib.symbolic import Node


@lowers("item")
def item(b: TensorBuilder, result: Node, x: Tensor) -> Node:
    [symbol] = result.symbols
    b.bind(symbol, x[(0,) * x.rank].to(FLOAT64 if x.dtype.is_float else INT64))
    return result
