"""Unpooling: a scatter into zeros, one channel at a time."""

from collections.abc import Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.views import shaped
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, product


@lowers("max_unpool2d", "max_unpool3d")
def max_unpool(
    b: TensorBuilder, result: Ranked, x: Tensor, indices: Tensor, size: Sequence[Dim], *_: object
) -> Tensor:
    def by_channel(like: Ranked) -> Ranked:
        channels, sizes = x.shape[: -len(size)], like.shape[-len(size) :]
        return Ranked((product(channels), product(sizes)), like.dtype)

    updates, positions = (shaped(y, by_channel(x).shape) for y in (x, indices))
    zeros = b.full(by_channel(result), 0)
    return shaped(b.scatter("replace", zeros, updates, positions), result.shape)
