"""Padding."""

from collections.abc import Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Number, Value
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.padding import margins
from torchloom.shape_lib.symbolic import Dim, all_of, within


def read_padded(x: Tensor, index: Sequence[Dim], fill: Number = 0) -> Value:
    """The element at `index`, or `fill` where that is outside."""
    inside = all_of(*map(within, index, x.shape))
    return x.builder.when(inside, lambda: x[index], lambda: x.builder.value(fill, x.dtype))


@lowers("constant_pad_nd")
def constant_pad(
    b: TensorBuilder, result: Ranked, x: Tensor, pad: Sequence[Dim], value: Number
) -> Tensor:
    shifts = [before for before, _ in margins(x.rank, pad)]
    return b.tabulate(result, lambda *i: read_padded(x, [n - s for n, s in zip(i, shifts)], value))
