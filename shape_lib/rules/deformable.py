"""The windows of a deformable convolution, each of whose taps is moved by an offset of its own."""

from collections.abc import Sequence

from torchloom.shape_lib import dtypes
from torchloom.shape_lib.meta import TensorMeta, require, require_shape, rule
from torchloom.shape_lib.symbolic import Dim, any_of, constant, equal, product
from torchloom.shape_lib.windows import pooled_sizes, read_windows

Ints = Sequence[Dim]


@rule("torchloom.deformed_windows")
def deformed_windows(
    x: TensorMeta,
    offset: TensorMeta,
    mask: TensorMeta | None,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    offset_groups: Dim,
) -> TensorMeta:
    """The windows lie side by side, so a convolution that strides by their size finishes them."""
    rank = len(kernel_size)
    x.require_dtype(*dtypes.FLOATS)
    batch, channels, *sizes = shape = x.with_rank(rank + 2)
    is_filled = any_of(equal(batch, 0), product(sizes) >= 1)
    require(is_filled, f"the input has no pixels, but has shape {list(shape)}")
    require(constant(offset_groups) >= 1, f"there must be an offset group, not {offset_groups}")
    misfit = f"{offset_groups} offset groups do not divide {channels} channels"
    require(equal(channels % offset_groups, 0), misfit)
    windows = read_windows(rank, kernel_size, stride, padding, dilation)
    counts, taps = pooled_sizes(tuple(sizes), windows), offset_groups * product(kernel_size)
    for name, own, depth in (("offset", offset, taps * rank), ("mask", mask, taps)):
        if own is not None:
            own.require_dtype(*([x.dtype] if x.dtype else dtypes.FLOATS), name=name)
            require_shape(own.with_rank(rank + 2, name=name), [batch, depth, *counts], name)
    return TensorMeta((batch, channels, *(n * k for n, k in zip(counts, kernel_size))), x.dtype)
