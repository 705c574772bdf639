"""The gradients of pads: each element also takes those of its copies in the margins."""

from collections.abc import Callable, Sequence
from functools import partial

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.meta import Ranked
from torchloom.shape_lib.rules.padding import margins
from torchloom.shape_lib.symbolic import Dim, Truth, all_of, equal, maximum, within

Copies = tuple[Truth, Dim, Dim]
"""Whether an element has copies in a margin, how far out the nearest is, and how many there are."""


def _replicas(from_edge: Dim, margin: Dim) -> Copies:
    return equal(from_edge, 0), 1, maximum(margin, 0)


def _reflections(from_edge: Dim, margin: Dim) -> Copies:
    return all_of(from_edge >= 1, from_edge <= margin), from_edge, 1


def pad_backward(
    copies: Callable[[Dim, Dim], Copies],
    b: TensorBuilder,
    result: Ranked,
    gradient: Tensor,
    _: Tensor,
    padding: Sequence[Dim],
) -> Tensor:
    dtype, widths = result.dtype.widened, margins(result.rank, padding)

    def zero() -> Value:
        return b.value(0, dtype)

    def total(axis: int, index: Shape) -> Value:
        """`index` is in the padded tensor before `axis`, and in the result from there on."""
        if axis == result.rank:
            return gradient[index].to(dtype)
        (before, after), i, last = widths[axis], index[axis], result.shape[axis] - 1

        def at(position: Dim) -> Value:
            is_kept = within(before + position, gradient.shape[axis])  # A negative margin crops.
            moved = replaced(index, axis, before + position)
            return b.when(is_kept, lambda: total(axis + 1, moved), zero)

        def with_margin(sum_: Value, width: Dim, edge: Dim, outwards: int) -> Value:
            exist, nearest, count = copies((edge - i) * outwards, width)

            def add(n: Dim, so_far: Value) -> list[Value]:
                return [so_far + at(edge + (nearest + n) * outwards)]

            return b.when(
                all_of(exist, width > 0), lambda: b.fold(count, [sum_], add)[0], lambda: sum_
            )

        return with_margin(with_margin(at(i), before, 0, -1), after, last, 1)

    return b.tabulate(result, lambda *index: total(0, index))


for _rank in (1, 2, 3):
    lowers(f"replication_pad{_rank}d_backward")(partial(pad_backward, _replicas))
    lowers(f"reflection_pad{_rank}d_backward")(partial(pad_backward, _reflections))
