"""Where eager PyTorch cannot be the reference as it is, why, and what stands in for it.

In `corrected(function)` each such op runs as its row of `FAULTS` says. Every stand-in is
eager too, on a dtype or a layout that it gets right.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

HALVES = (torch.float16, torch.bfloat16)
ANTIALIASED = ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
FILTERS = ("upsample_bilinear2d", "upsample_bicubic2d", *ANTIALIASED)


def converted(values, source, target):
    return tree_map_only(torch.Tensor, lambda x: x.to(target) if x.dtype == source else x, values)


def in_float32(op, x, *args):
    return converted(op(*converted((x, *args), x.dtype, torch.float32)), torch.float32, x.dtype)


def in_int32(op, x, *args):
    values, indices = op(x.int(), *args)
    return values.clamp(min=torch.iinfo(x.dtype).min).to(x.dtype), indices


def interleaved(op, x, *args):
    """On two copies of the channels, stored last. The result keeps the layout that `x` gets."""
    doubled = torch.cat([x, x], 1).contiguous(memory_format=torch.channels_last)
    can_run = x.dtype == torch.uint8 and max(args[0]) > 1
    return (
        op(x if can_run else x.float(), *args)
        .to(x.dtype)
        .copy_(op(doubled, *args)[:, : x.shape[1]])
    )


def planar(op, x, *args):
    return tuple(like.copy_(y) for like, y in zip(op(x, *args), op(x.contiguous(), *args)))


def ignored_scales(gradient, output_size, input_size, align_corners, *scales):
    """For each axis of a resize's backward op, whether it has a scale but keeps its size."""
    return [s not in (None, 1) and a == b for s, a, b in zip(scales, output_size, input_size[2:])]


def without_ignored_scales(op, *args):
    return op(*args[:4], *(None if x else s for x, s in zip(ignored_scales(*args), args[4:])))


def with_a_spare_row(op, gradient, output_size, input_size, *options):
    """An output of another size, whose further row has no gradient."""
    padded = torch.nn.functional.pad(gradient, (0, 0, 0, 1))
    return op(padded, padded.shape[2:], input_size, *options)


def is_half(x, *_):
    return x.dtype in HALVES


def has_one_column(x, size, *_):
    return size[1] == 1 and x.numel() > 0


class Fault(NamedTuple):
    reason: str
    ops: tuple[str, ...]
    applies: Callable
    stand_in: Callable


FAULTS = [
    Fault(
        "eager has no 16-bit kernel: float32, rounded once",
        tuple(x + end for x in (*ANTIALIASED, "avg_pool3d") for end in ("", "_backward")),
        is_half,
        in_float32,
    ),
    Fault(
        "eager rounds to 16 bits at every step: float32, rounded once",
        ("_adaptive_avg_pool3d", "grid_sampler_2d", "grid_sampler_3d", "affine_grid_generator"),
        is_half,
        in_float32,
    ),
    Fault(
        "eager's gradient of a warp in 16 bits may write outside its result: float32, rounded once",
        ("grid_sampler_2d_backward", "grid_sampler_3d_backward"),
        is_half,
        in_float32,
    ),
    Fault(
        "for an output one pixel wide, eager repeats the first row: its channels-last kernel",
        ANTIALIASED,
        has_one_column,
        interleaved,
    ),
    Fault(
        "in uint8, it does so without antialiasing too: its channels-last kernel",
        FILTERS,
        lambda x, *args: x.dtype == torch.uint8 and has_one_column(x, *args),
        interleaved,
    ),
    Fault(
        "eager's channels-last kernel counts pixels in the data's type, and raises: int32",
        ("max_pool2d_with_indices", "max_pool3d_with_indices"),
        lambda x, *_: x.dtype in (torch.uint8, torch.int8, torch.int16) and not x.is_contiguous(),
        in_int32,
    ),
    Fault(
        "eager's channels-last kernel misplaces a maximum of -inf: its contiguous kernel",
        ("max_pool3d_with_indices", "adaptive_max_pool3d"),
        lambda x, *_: not x.is_contiguous(),
        planar,
    ),
    Fault(
        "eager's backward kernel uses a scale that its forward kernel ignored: no scale",
        tuple(f"{name}_backward" for name in ANTIALIASED),
        lambda *args: any(ignored_scales(*args)),
        without_ignored_scales,
    ),
    Fault(
        "eager's backward kernel ignores scales that its forward kernel used: a larger output",
        ("upsample_bicubic2d_backward",),
        lambda *args: list(args[1]) == args[2][2:] and not args[3] and any(ignored_scales(*args)),
        with_a_spare_row,
    ),
]


class CorrectedEager(TorchDispatchMode):
    """Also collects the reasons of the faults that it met."""

    def __init__(self):
        super().__init__()
        self.reasons = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def run(faults, *args):
            for n, fault in enumerate(faults):
                if op.overloadpacket.__name__ in fault.ops and fault.applies(*args):
                    self.reasons.add(fault.reason)
                    return fault.stand_in(lambda *a: run(faults[n + 1 :], *a), *args)
            return op(*args, **kwargs or {})

        return run(FAULTS, *args)


def run_corrected(function, *inputs):
    """The result, and the reasons for the stand-ins that went into it."""
    with CorrectedEager() as eager:
        result = function(*inputs)
    # Any dispatch mode sends `max_pool1d` down another path, so without need there is none.
    return (result if eager.reasons else function(*inputs)), eager.reasons


def corrected(function):
    return lambda *inputs: run_corrected(function, *inputs)[0]
