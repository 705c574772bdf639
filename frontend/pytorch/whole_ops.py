"""Kernels for a trace below autograd. They keep our ops whole, and their sizes dynamic."""

import itertools
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import sym_max

from torchloom.base.torch_autograd import has_symbolic_fake_kernel
from torchloom.base.torch_internals import schema_of, statically_known_true
from torchloom.dialects.schemas import SCHEMAS
from torchloom.frontend.pytorch.capture.eager_layouts import (
    EagerLayouts,
    eager_order,
    in_eager_layout,
)
from torchloom.frontend.pytorch.capture.symbolic_pools import empty_in_order, inferred_sizes
from torchloom.frontend.pytorch.capture.twin_gradients import whole_affine_grid_backward
from torchloom.frontend.pytorch.operators import functions_where, op_name_of

_ATEN = torch.ops.aten

Kernels = dict[tuple[Any, str], Any]  # by op and dispatch key; None removes PyTorch's own


def kernels_for_cells() -> Kernels:
    """On a GPU, a recurrent cell calls a fused op, which may not even take fake tensors."""
    cells = {_ATEN._thnn_fused_lstm_cell: _lstm_cell, _ATEN._thnn_fused_gru_cell: _gru_cell}
    return {(op.default, key): cells[op] for op in cells for key in ("AutogradCUDA", "Meta")}


@cache
def kernels_for_recorded_ops() -> Kernels:
    """PyTorch's turn a resize into indexing that picks other pixels, or fix a gradient's sizes."""
    kernels: Kernels = {(resize.default, key): None for resize, key in _resizes()}
    for name, schema in SCHEMAS.items():
        function, _, overload = name.partition(".")
        op = getattr(getattr(_ATEN, function, None), overload or "default", None)
        is_gradient = op and "_backward" in name and schema.results == ("Tensor",)
        if is_gradient and not has_symbolic_fake_kernel(op):
            kernels[op, "Meta"] = partial(_fake_gradient, op)
    return kernels | kernels_for_cells()


@cache
def kernels_that_keep_ops_whole() -> Kernels:
    """Those, and kernels for the overloads that Python calls."""
    overloads: Kernels = {
        (resize.vec, key): partial(_resize, resize.default) for resize, key in _resizes()
    }
    for rank in (2, 3):
        pool = getattr(_ATEN, f"adaptive_avg_pool{rank}d").default
        overloads[pool, "CompositeImplicitAutograd"] = _adaptive_average_pool
    overloads[_ATEN._pad_circular.default, "CompositeImplicitAutograd"] = _circular_pad
    warps = {
        (_ATEN.affine_grid_generator_backward.default, "AutogradCPU"): whole_affine_grid_backward,
        (_ATEN.affine_grid_generator_backward.default, "AutogradCUDA"): whole_affine_grid_backward,
        (_ATEN.grid_sampler.default, "AutogradCUDA"): _grid_sample,
    }
    overloads[_ATEN._fused_rms_norm.default, "AutogradCUDA"] = _rms_norm
    overloads[_ATEN._weight_norm.default, "CompositeImplicitAutograd"] = _weight_norm
    return kernels_for_recorded_ops() | overloads | warps


def _grid_sample(x: torch.Tensor, *args: Any) -> Any:
    """PyTorch may pick cuDNN's op, whose gradient differs from run to run."""
    return (_ATEN.grid_sampler_3d if x.dim() == 5 else _ATEN.grid_sampler_2d).default(x, *args)


def _rms_norm(x: torch.Tensor, shape: Any, weight: Any, eps: float | None) -> Any:
    """In plain ops, as on the CPU. CUDA's kernel has a backward op of its own."""
    wide = _widened(x)
    mean = wide.square().mean([*range(-len(shape), 0)], keepdim=True)
    reciprocal = torch.rsqrt(mean + (torch.finfo(wide.dtype).eps if eps is None else eps))
    y = wide * reciprocal
    return (y if weight is None else y * weight).to(x.dtype).contiguous(), reciprocal


def _weight_norm(direction: torch.Tensor, length: torch.Tensor, axis: int = 0) -> Any:
    """In plain ops. Eager's kernel for the first or last axis has a backward op of its own."""
    if axis not in (0, direction.dim() - 1) or direction.dtype is not length.dtype:
        return direction * (length / torch.norm_except_dim(direction, 2, axis))
    wide = _widened(direction)
    norms = torch.norm_except_dim(wide, 2, axis)
    return (wide * (length.reshape(norms.shape) / norms)).to(direction.dtype).contiguous()


def _lstm_cell(x: Any, hidden: Any, cell: Any, x_bias: Any = None, bias: Any = None) -> Any:
    """In plain ops, as on the CPU. Only CUDA's own backward op would read the last result."""
    gates = _biased(x, x_bias) + _biased(hidden, bias)
    keep, forget, new, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return (output.sigmoid() * cell.tanh()).to(x.dtype), cell.to(x.dtype), gates


def _gru_cell(x: Any, hidden: Any, state: Any, x_bias: Any = None, bias: Any = None) -> Any:
    """Likewise."""
    reset, update, new = zip(_biased(x, x_bias).chunk(3, 1), _biased(hidden, bias).chunk(3, 1))
    candidate = (new[0] + torch.add(*reset).sigmoid() * new[1]).tanh()
    return (candidate + torch.add(*update).sigmoid() * (state - candidate)).to(x.dtype), candidate


def _biased(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return _widened(x) if bias is None else _widened(x) + bias


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def plain_resizes() -> set[Any]:
    """The overloads that `kernels_for_recorded_ops` leaves without a composite kernel."""
    return {resize.default for resize, _ in _resizes()}


def _resizes() -> list[tuple[Any, str]]:
    names = functions_where(lambda op: op.is_resize)
    resizes = [getattr(_ATEN, name) for name in names if hasattr(_ATEN, name)]  # by the release
    return list(itertools.product(resizes, ("Autograd", "CompositeImplicitAutograd")))


def _fake_gradient(op: Any, gradient: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A tensor of the sizes that the op's shape rule gives."""
    name, omitted = op_name_of(op), schema_of(op).arguments[1 + len(args) :]
    args = (gradient, *args, *(kwargs.get(p.name, p.default_value) for p in omitted))
    [sizes] = inferred_sizes(name, *args)
    return empty_in_order(gradient, sizes, eager_order(name.partition(".")[0], *args))


def _adaptive_average_pool(x: torch.Tensor, sizes: Any) -> Any:
    """Eager keeps a mean's channels last by `as_strided_`, whose gradient addresses the storage."""
    if not all(statically_known_true(size == 1) for size in sizes):
        return getattr(_ATEN, f"_adaptive_avg_pool{len(sizes)}d")(x, sizes)
    mean = x.mean([*range(-len(sizes), 0)], keepdim=True)
    return in_eager_layout(F.adaptive_avg_pool2d, mean, (x, sizes), {})


def _circular_pad(x: torch.Tensor, pad: Any) -> torch.Tensor:
    """Eager writes slices of its result, whose gradient cannot be traced with dynamic sizes."""
    inferred_sizes("_pad_circular", x, pad)  # It checks the arguments.
    for axis, before, after in zip(itertools.count(-1, -1), pad[::2], pad[1::2]):
        (left, start), (right, end) = ((sym_max(n, 0), sym_max(-n, 0)) for n in (before, after))
        x = x.narrow(axis, start, size := x.shape[axis] - start - end)
        x = torch.cat([x.narrow(axis, size - left, left), x, x.narrow(axis, 0, right)], axis)
    return x.clone(memory_format=torch.contiguous_format)


def _resize(op: Any, x: torch.Tensor, sizes: Any, *options: Any) -> Any:
    """A resize's `vec` overload, as a call of its plain one."""
    *align_corners, scales = options
    if sizes is None:
        sizes = [
            size * int(scale) if int(scale) == scale else torch.sym_int(size * scale)
            for size, scale in zip(x.shape[2:], scales)
        ]
    with EagerLayouts():
        return op(x, sizes, *align_corners, *scales or ())
