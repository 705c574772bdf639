"""The backward ops of the pads that repeat elements."""

from collections.abc import Callable, Sequence
from functools import partial

from torchloom.shape_lib.meta import TensorMeta, rule
from torchloom.shape_lib.operands import require_gradient_of
from torchloom.shape_lib.rules.padding import reflection_pad, replication_pad
from torchloom.shape_lib.symbolic import Dim


def pad_backward(
    pad: Callable[..., TensorMeta], gradient: TensorMeta, x: TensorMeta, padding: Sequence[Dim]
) -> TensorMeta:
    require_gradient_of(pad(x, padding), gradient)
    return x


for _rank in (1, 2, 3):
    for _mode, _pad in (("replication", replication_pad), ("reflection", reflection_pad)):
        rule(f"{_mode}_pad{_rank}d_backward", reads_sizes_of=(1,))(
            partial(pad_backward, partial(_pad, _rank))
        )
