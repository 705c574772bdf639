"""PyTorch's own samples for the ops that resize, pool, sample and pad, and for some others.

A few ops have no `OpInfo`. They borrow the samples of their closest relative.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
EXACT_TYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]
COVERED = re.compile(
    r"interpolate\..*|_?upsample_.*|(adaptive_)?(avg|max)_pool\dd|max_unpool\dd|grid_sample.*"
    r"|pixel_.*shuffle|pad\..*|constant_pad_nd|unfold"
)
COPYING = re.compile("nearest|max_|shuffle|pad|unfold")
INFOS = {
    name: info
    for info in op_db
    if COVERED.fullmatch(name := info.full_name.removeprefix("nn.functional."))
    and info.full_name != "unfold"  # `Tensor.unfold` is a view, not `F.unfold`.
    and "inter-area" not in name  # New in PyTorch 2.16, and refused.
}


class Op(NamedTuple):
    function: Callable
    info: OpInfo
    adapt: Callable = lambda sample: sample  # from a sample of `info` to one of `function`

    @property
    def dtypes(self):
        taken = self.info.supported_dtypes("cpu")
        return FLOATS + [dtype for dtype in EXACT_TYPES if dtype in taken]

    def samples(self, dtype):
        return list(map(self.adapt, self.info.reference_inputs("cpu", dtype)))


class FloatOp(Op):
    dtypes = FLOATS


def to_fold(sample):
    patches = F.unfold(sample.input, *sample.args)
    return SampleInput(patches, sample.input.shape[-2:], *sample.args)


def to_affine_grid(sample):
    x, rank = sample.input, sample.input.ndim - 2
    theta = torch.testing.make_tensor(len(x), rank, rank + 1, dtype=x.dtype, device="cpu")
    return SampleInput(theta, list(x.shape), sample.kwargs.get("align_corners", True))


def to_lp_pool(sample):
    window = dict(zip(("kernel_size", "stride", "padding", "ceil_mode"), sample.args))
    window |= sample.kwargs
    kernel, stride = window["kernel_size"], window.get("stride") or None
    if isinstance(kernel, tuple) and len(kernel) == 1:  # `lp_pool1d` multiplies by it.
        [kernel] = kernel
    return SampleInput(sample.input, 2, kernel, stride, window.get("ceil_mode", False))


OPS = {
    **{name: Op(info.op, info) for name, info in INFOS.items()},
    **{
        name: Op(getattr(torch.ops.aten, name), INFOS["_upsample_bilinear2d_aa"])
        for name in ("_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
        if hasattr(torch.ops.aten, name)
    },
    **{
        f"lp_pool{n}d": FloatOp(getattr(F, f"lp_pool{n}d"), INFOS[f"avg_pool{n}d"], to_lp_pool)
        for n in (1, 2, 3)
    },
    "fold": FloatOp(F.fold, INFOS["unfold"], to_fold),
    "affine_grid": FloatOp(F.affine_grid, INFOS["grid_sample"], to_affine_grid),
}

OTHERS = re.compile(
    r"nn.functional.fractional_max_pool\dd|(nan)?(median|quantile)|kthvalue|unique(_consecutive)?"
    r"|bincount|histc|hypot|round.decimals.*|logcumsumexp|addbmm|tri[lu]_indices|logdet"
    r"|nn.functional.((mse|smooth_l1|huber|soft_margin|nll)_loss|binary_cross_entropy.*)"
    r"|linalg.((inv|solve|lu_factor)(_ex)?|lu_solve|solve_triangular|(slog)?det|lstsq)"
)


class OtherOp(Op):
    @property
    def dtypes(self):
        return [x for x in FLOATS + EXACT_TYPES if x in self.info.supported_dtypes("cpu")]


def with_random_samples(rank, sample):
    x = sample.input
    size = (len(x) if x.ndim == rank + 2 else 1, x.shape[-rank - 1], rank)
    given = {"_random_samples": torch.rand(size, dtype=x.dtype)}
    return SampleInput(x, args=sample.args, kwargs=given | sample.kwargs)


def kth_value(x, k, dim=-1, keepdim=False):
    """Of equal elements, eager may give any. So the index is replaced by what it points at."""
    values, indices = x.kthvalue(k, dim, True)
    return x.kthvalue(k, dim, keepdim).values, x.gather(dim, indices) == values


def least_squares(*args, **kwargs):
    return torch.linalg.lstsq(*args, **kwargs)[:3]  # We lack the singular values.


OTHER_OPS = {
    info.full_name.removeprefix("nn.functional."): OtherOp(info.op, info)
    for info in op_db
    if OTHERS.fullmatch(info.full_name)
}
for name, changes in {
    "kthvalue": {"function": kth_value},
    "linalg.lstsq": {"function": least_squares},
    **{
        f"fractional_max_pool{n}d": {
            "function": getattr(F, f"fractional_max_pool{n}d"),
            "adapt": partial(with_random_samples, n),
        }
        for n in (2, 3)
    },
}.items():
    OTHER_OPS[name] = OTHER_OPS[name]._replace(**changes)
