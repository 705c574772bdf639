"""Ops that pad a tensor's last dimensions."""

from collections.abc import Sequence

from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import require, shape_rule
from torchloom.shape_lib.symbolic import Dim


def margins(rank: int, pad: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """The padding before and after each axis. PyTorch lists the last axis first."""
    require(
        len(pad) % 2 == 0 and len(pad) <= 2 * rank,
        f"pad must have a pair of entries for at most {rank} dimensions, but is {list(pad)}",
    )
    untouched: list[tuple[Dim, Dim]] = [(0, 0)] * (rank - len(pad) // 2)
    return untouched + list(zip(pad[::2], pad[1::2]))[::-1]


@shape_rule("constant_pad_nd")
def constant_pad(shape: Shape, pad: Sequence[Dim], value: object) -> Shape:
    padded = tuple(size + a + b for size, (a, b) in zip(shape, margins(len(shape), pad)))
    for size in padded:
        require(size >= 0, f"pad {list(pad)} removes more than all of shape {list(shape)}")
    return padded
