"""Padding."""

from collections.abc import Callable, Sequence
from functools import partial

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Number, Value
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.padding import kept_size, margins
from torchloom.shape_lib.symbolic import Dim, all_of, choose, clamp, maximum, minimum, within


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


def _replicated(i: Dim, size: Dim, before: Dim, after: Dim) -> Dim:
    return clamp(i - before, 0, size - 1)


def _reflected(i: Dim, size: Dim, before: Dim, after: Dim) -> Dim:
    distance = maximum(i - before, before - i)
    return minimum(distance, 2 * (size - 1) - distance)


def _wrapped(i: Dim, size: Dim, before: Dim, after: Dim) -> Dim:
    period, at = kept_size(size, before, after), i - before
    return at + choose(at < 0, period, choose(at >= size, -period, 0))


def pad_from_inside(
    source: Callable[..., Dim], b: TensorBuilder, result: Ranked, x: Tensor, pad: Sequence[Dim]
) -> Tensor:
    """Pads with the elements that `source` picks along each axis."""
    befores, afters = zip(*margins(x.rank, pad))

    def element(*index: Dim) -> Value:
        shifted = [i - before for i, before in zip(index, befores)]
        picked = list(map(source, index, x.shape, befores, afters))
        # A row's inner elements are adjacent in the input, which `source` would hide.
        in_row = within(shifted[-1], x.shape[-1])
        return b.when(in_row, lambda: x[*picked[:-1], shifted[-1]], lambda: x[picked])

    return b.tabulate(result, element)


lowers("_pad_circular")(partial(pad_from_inside, _wrapped))
for _rank in (1, 2, 3):
    lowers(f"replication_pad{_rank}d")(partial(pad_from_inside, _replicated))
    lowers(f"reflection_pad{_rank}d")(partial(pad_from_inside, _reflected))
