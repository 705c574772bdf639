"""Ops that pad a tensor's last dimensions."""

from collections.abc import Sequence
from functools import partial

from torchloom.shape_lib.indices import Shape
from torchloom.shape_lib.meta import (
    TensorMeta,
    require,
    require_entries,
    require_filled,
    rule,
    shape_rule,
)
from torchloom.shape_lib.ops import Layout
from torchloom.shape_lib.symbolic import Dim, all_of, minimum


def margins(rank: int, pad: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """The padding before and after each axis. PyTorch lists the last axis first."""
    require(
        len(pad) % 2 == 0 and len(pad) <= 2 * rank,
        f"pad must have a pair of entries for at most {rank} dimensions, but is {list(pad)}",
    )
    untouched: list[tuple[Dim, Dim]] = [(0, 0)] * (rank - len(pad) // 2)
    return untouched + list(zip(pad[::2], pad[1::2]))[::-1]


def kept_size(size: Dim, before: Dim, after: Dim) -> Dim:
    """What is left of an axis once negative padding has cropped it."""
    return size + minimum(before, 0) + minimum(after, 0)


def _padded(shape: Shape, pad: Sequence[Dim]) -> Shape:
    return tuple(size + a + b for size, (a, b) in zip(shape, margins(len(shape), pad)))


def _pads_nothing(pad: Sequence[Dim], value: object) -> bool:
    return all(margin == 0 for margin in pad)


@shape_rule(
    "constant_pad_nd",
    layout=Layout.CONSTANT_PAD,
    is_identity=_pads_nothing,
    is_cheap_to_repeat=True,
)
def constant_pad(shape: Shape, pad: Sequence[Dim], value: object) -> Shape:
    for size, margin in zip(shape, margins(len(shape), pad)):
        too_much = f"pad {list(pad)} removes more than all of shape {list(shape)}"
        require(kept_size(size, *margin) >= 0, too_much)
    return _padded(shape, pad)


@shape_rule("_pad_circular")
def circular_pad(shape: Shape, pad: Sequence[Dim]) -> Shape:
    require(
        len(shape) - len(pad) // 2 in (1, 2),
        f"pad {list(pad)} must leave out the first 1 or 2 dimensions of shape {list(shape)}",
    )
    for size, (before, after) in zip(shape, margins(len(shape), pad)):
        kept = kept_size(size, before, after)
        twice = f"pad {list(pad)} wraps around shape {list(shape)} more than once"
        require(all_of(before <= kept, after <= kept), twice)
    return constant_pad(shape, pad, 0)


def replication_pad(rank: int, x: TensorMeta, padding: Sequence[Dim]) -> TensorMeta:
    require_entries(padding, 2 * rank, "padding")
    if x.shape is None:
        return x
    shape = x.with_rank(rank + 1, rank + 2)
    require_filled(shape[-rank - 1 :], shape)
    padded = _padded(shape, padding)
    for size in padded[-rank:]:
        require(size >= 1, f"padding {list(padding)} leaves nothing of shape {list(shape)}")
    return TensorMeta(padded, x.dtype)


def reflection_pad(rank: int, x: TensorMeta, padding: Sequence[Dim]) -> TensorMeta:
    result = replication_pad(rank, x, padding)
    for size, (before, after) in zip((x.shape or ())[-rank:], margins(rank, padding)):
        too_wide = f"padding {list(padding)} must be less than the padded dimension's size {size}"
        require(all_of(before < size, after < size), too_wide)
    return result


for _rank in (1, 2, 3):
    rule.each(
        {
            f"replication_pad{_rank}d": partial(replication_pad, _rank),
            f"reflection_pad{_rank}d": partial(reflection_pad, _rank),
        },
        layout=Layout.LIKE_INPUT,
        is_cheap_to_repeat=True,
    )
