"""Unpooling: a scatter into zeros, one channel at a time."""

from collections.abc import Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.views import reshape
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, product


@lowers("max_unpool2d", "max_unpool3d")
def max_unpool(
    b: TensorBuilder, result: Ranked, x: Tensor, indices: Tensor, size: Sequence[Dim], *_: object
) -> Tensor:
    def by_channel(like: Ranked) -> Ranked:
        channels, sizes = x.shape[: -len(size)], like.shape[-len(size) :]
        return Ranked((product(channels), product(sizes)), like.dtype)

    updates = reshape(b, by_channel(x), x)
    positions = reshape(b, Ranked(updates.shape, indices.dtype), indices)
    return reshape(
        b, result, b.scatter("replace", b.full(by_channel(result), 0), updates, positions)
    )
