"""How eager lays a tensor out in memory, read from the example that export recorded."""

from typing import Any

import sympy
import torch

from torchloom.base.errors import CompileError
from torchloom.base.torch_internals import (
    are_strides_like_channels_last_or_false,
    statically_known_true,
)
from torchloom.base.torch_numbers import (
    depends_on_data,
    example_of,
    examples_of_symbols,
    expression_of,
    shapes_behind,
)
from torchloom.shape_lib.indices import Order, strides_of

_LARGE = 1024


def hint(size: Any) -> int:
    """An integer's value for the example inputs; one that depends on data is taken to be large."""
    if isinstance(size, torch.Tensor):
        return _LARGE
    if not isinstance(size, torch.SymInt):
        return int(size)
    return int(for_large_counts(size) if depends_on_data(size) else example_of(size))


def for_large_counts(number: Any) -> Any:
    """A symbolic number's value for the example inputs, if each size from data is large."""
    expression = expression_of(number).xreplace(examples_of_symbols(shapes_behind(number)))
    return expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.Integer(_LARGE)))


def has_example(size: Any) -> bool:
    """False for a size that depends on data."""
    if not isinstance(size, torch.SymInt):
        return True
    return bool(expression_of(size).free_symbols <= examples_of_symbols(shapes_behind(size)).keys())


def hinted(x: torch.Tensor) -> tuple[list[int], list[int]]:
    """The sizes and the strides for the example inputs."""
    return list(map(hint, x.shape)), list(map(hint, x.stride()))


def channels_last(rank: int) -> Order:
    plain = tuple(range(rank))
    return (*plain[:1], *plain[2:], *plain[1:2])


def suggested_order(sizes: list[int], strides: list[int]) -> Order:
    """Eager's `suggest_memory_format`, which heeds even the stride of an axis of size 1."""
    if are_strides_like_channels_last_or_false(sizes, strides):
        return channels_last(len(sizes))
    return tuple(range(len(sizes)))


def memory_order(x: Any, only_dense: bool = False) -> Order:
    """The axes of a tensor from outermost to innermost, preferring PyTorch's named formats."""
    if not isinstance(x, torch.Tensor):
        return ()
    sizes, strides = hinted(x)
    plain = tuple(range(x.dim()))
    moving = sorted((axis for axis in plain if sizes[axis] > 1), key=lambda axis: -strides[axis])
    steps = [strides[axis] for axis in moving]
    is_dense = tuple(steps) == strides_of([sizes[axis] for axis in moving])
    if 0 in sizes or 0 in steps or (only_dense and not is_dense):
        return plain
    # If a dynamic size is 1 in the example, both orders fit it. Then go by that axis's stride.
    may_grow = any(isinstance(size, torch.SymInt) for size in x.shape[1:])
    preferred = suggested_order(sizes, strides) if may_grow else plain
    for order in (preferred, plain, channels_last(x.dim())):
        if [axis for axis in order if axis in moving] == moving:
            return order
    return (*(axis for axis in plain if axis not in moving), *moving)


def copy_in_order(x: torch.Tensor, order: Order) -> torch.Tensor:
    """A dense copy, with its axes in this order in memory."""
    dense = x.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.movedim(tuple(range(x.dim())), order)


def has_gaps(x: Any) -> bool:
    """Whether a tensor is a view such as a crop: its elements are adjacent, but not all of them."""
    if not isinstance(x, torch.Tensor):
        return False
    sizes, strides = hinted(x)
    moving = [axis for axis in memory_order(x) if sizes[axis] > 1]
    steps = tuple(strides[axis] for axis in moving)
    return (
        0 not in (*sizes, *steps) and 1 in steps and steps != strides_of([sizes[n] for n in moving])
    )


def dense_order(x: torch.Tensor) -> Order:
    """As `memory_order`, but raises unless the tensor is dense at every size."""
    order, step = memory_order(x), 1
    for axis in reversed(order if hint(x.numel()) else ()):
        size, stride = x.shape[axis], x.stride(axis)
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            raise CompileError(
                "cannot use the strides of a tensor with gaps or overlaps; call .contiguous() first"
            )
        step *= size
    return order
