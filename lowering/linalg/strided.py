"""The index maps of `flip`, `unfold` and `as_strided`."""

from collections.abc import Sequence

from torchloom.lowering.builder.tensors import Tensor, TensorBuilder
from torchloom.lowering.builder.values import Value
from torchloom.lowering.linalg import lowers
from torchloom.lowering.linalg.transposed import sum_over_windows
from torchloom.shape_lib.indices import Order, Shape, replaced, unravel
from torchloom.shape_lib.meta import Ranked, axis_of
from torchloom.shape_lib.symbolic import Dim, total
from torchloom.shape_lib.windows import Window


@lowers("flip")
def flip(b: TensorBuilder, result: Ranked, x: Tensor, dims: Sequence[Dim]) -> Tensor:
    axes = {axis_of(dim, x.rank) for dim in dims}

    def element(*index: Dim) -> Value:
        return x[[x.shape[axis] - 1 - i if axis in axes else i for axis, i in enumerate(index)]]

    return b.tabulate(result, element)


@lowers("unfold")
def unfold(b: TensorBuilder, result: Ranked, x: Tensor, dim: Dim, size: Dim, step: Dim) -> Tensor:
    if x.rank == 0:
        return b.tabulate(result, lambda _: x[()])
    axis = axis_of(dim, x.rank)
    return b.tabulate(result, lambda *i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])])


@lowers("unfold_backward")
def unfold_backward(
    b: TensorBuilder, result: Ranked, gradient: Tensor, _: object, dim: Dim, size: Dim, step: Dim
) -> Tensor:
    if result.rank == 0:
        return b.sum(result, gradient.shape, lambda _, tap: gradient[tap])
    axis = axis_of(dim, result.rank)

    def share(index: Shape, window: Shape, tap: Shape) -> Value:
        return gradient[*replaced(index, axis, *window), *tap]

    windows, counts = [Window(size, step)], (gradient.shape[axis],)
    return sum_over_windows(b, result, [axis], windows, counts, share)


@lowers("as_strided")
def as_strided(
    b: TensorBuilder,
    result: Ranked,
    x: Tensor,
    size: Sequence[Dim],
    stride: Sequence[Dim],
    offset: Dim | None,
    *,
    input_order: Order,
) -> Tensor:
    def element(*index: Dim) -> Value:
        position = total(i * step for i, step in zip(index, stride))
        position += 0 if offset is None else offset
        stored = unravel(position, [x.shape[axis] for axis in input_order])
        return x[[stored[input_order.index(axis)] for axis in range(x.rank)]]

    return b.tabulate(result, element)
