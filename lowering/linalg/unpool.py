"""Unpooling: a scatter into zeros, one channel at a time."""

from collections.abc import Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.views import shaped
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.symbolic import Dim, product


def scattered(combiner: str, result: Ranked, x: Tensor, indices: Tensor, rank: int) -> Tensor:
    """`indices` are offsets within the last `rank` axes of the result."""

    def by_channel(like: Ranked) -> Ranked:
        return Ranked((product(x.shape[:-rank]), product(like.shape[-rank:])), like.dtype)

    updates, positions = (shaped(y, by_channel(x).shape) for y in (x, indices))
    zeros = x.builder.full(by_channel(result), 0)
    return shaped(x.builder.scatter(combiner, zeros, updates, positions), result.shape)


@lowers("max_unpool2d", "max_unpool3d")
def max_unpool(
    b: TensorBuilder, result: Ranked, x: Tensor, indices: Tensor, size: Sequence[Dim], *_: object
) -> Tensor:
    return scattered("replace", result, x, indices, len(size))
