"""Views that step through their input backwards, more than once, or by given strides."""

from collections.abc import Sequence

from torchloom.shape_lib.indices import Shape, replaced
from torchloom.shape_lib.meta import (
    TensorMeta,
    axis_of,
    require,
    require_at_least,
    rule,
    shape_rule,
)
from torchloom.shape_lib.operands import require_gradient_of
from torchloom.shape_lib.symbolic import Dim, any_of, equal, product, total


@shape_rule("flip", is_cheap_to_repeat=True)
def flip(shape: Shape, dims: Sequence[Dim]) -> Shape:
    axes = {axis_of(dim, len(shape), "dims") for dim in dims}
    require(len(axes) == len(dims), f"dims must not repeat, but is {list(dims)}")
    return shape


@shape_rule("unfold")
def unfold(shape: Shape, dimension: Dim, size: Dim, step: Dim) -> Shape:
    axis = axis_of(dimension, len(shape), "dimension")
    length = shape[axis] if shape else 1
    require(size >= 0, f"size must not be negative, but is {size}")
    require(size <= length, f"size must be at most {length}, that of the dimension, but is {size}")
    require(step > 0, f"step must be positive, but is {step}")
    return (*replaced(shape, axis, (length - size) // step + 1), size) if shape else (size,)


@rule("unfold_backward")
def unfold_backward(gradient: TensorMeta, input_sizes: Sequence[Dim], *window: Dim) -> TensorMeta:
    require_at_least(input_sizes, 0, "input_sizes")
    shape = tuple(input_sizes)
    require_gradient_of(TensorMeta(unfold(shape, *window), gradient.dtype), gradient)
    return TensorMeta(shape, gradient.dtype)


@rule("as_strided", depends_on_layout=True)
def as_strided(
    x: TensorMeta, size: Sequence[Dim], stride: Sequence[Dim], storage_offset: Dim | None
) -> TensorMeta:
    """A tensor is a value here: its storage is its own elements, and nothing around them."""
    offset = 0 if storage_offset is None else storage_offset
    require(len(size) == len(stride), f"size {list(size)} and stride {list(stride)} must pair up")
    for values, name in ((size, "size"), (stride, "stride"), ([offset], "storage_offset")):
        require_at_least(values, 0, name)
    if x.shape is not None:
        last = offset + total((extent - 1) * step for extent, step in zip(size, stride))
        require(
            any_of(equal(product(size), 0), last < product(x.shape)),
            f"size {list(size)}, stride {list(stride)} and storage_offset {offset}"
            f" reach outside an input of shape {list(x.shape)}",
        )
    return TensorMeta(tuple(size), x.dtype)
