"""A deformable convolution is a plain one over windows that have been sampled."""

from collections.abc import Sequence
from typing import Any

from torchloom.dialects.shorthands import Ops
from torchloom.passes.decompositions import decomposes
from torchloom.shape_lib.meta import TensorMeta
from torchloom.shape_lib.symbolic import Dim

Ints = Sequence[Dim]


def deformable_convolution(
    ops: Ops,
    x: TensorMeta,
    weight: TensorMeta,
    offset: TensorMeta,
    mask: TensorMeta | None,
    bias: TensorMeta | None,
    *,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: Dim,
    offset_groups: Dim,
) -> Any:
    kernel = list(weight.with_rank(len(stride) + 2, name="weight")[2:])
    options = kernel, stride, padding, dilation, offset_groups
    windows = ops("torchloom.deformed_windows", x, offset, mask, *options)
    return ops("convolution", windows, weight, bias, kernel, [0], [1], False, [0], groups)


@decomposes("torchvision.deform_conv2d", gpu_lacks=True)
def deform_conv2d(
    ops: Ops,
    x: TensorMeta,
    weight: TensorMeta,
    offset: TensorMeta,
    mask: TensorMeta,
    bias: TensorMeta,
    *options: Any,
) -> Any:
    *steps, groups, offset_groups, uses_mask = options
    return deformable_convolution(
        ops,
        x,
        weight,
        offset,
        mask if uses_mask else None,
        bias,
        stride=steps[0:2],
        padding=steps[2:4],
        dilation=steps[4:6],
        groups=groups,
        offset_groups=offset_groups,
    )
