"""Padding, patches, unpooling and strided views: ops that only move elements."""

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, integers, randn

import torchloom
from torchloom.passes.inference import infer
from torchloom.shape_lib.dtypes import FLOAT32, INT64
from torchloom.shape_lib.meta import ShapeError, TensorMeta

IMAGE = randn(2, 4, 6, 10)


def at_any_size(function, *sizes):
    others = [(randn(2, 4, *size),) for size in sizes or ((4, 4), (8, 34))]
    return case(function, IMAGE, dynamic=(ANY_SIZE,), also=others)


def padded(*pad):
    return lambda x: [F.pad(x, pad, mode) for mode in ("reflect", "replicate", "circular")]


def fold_unfolded(x):
    return F.fold(F.unfold(x, 3, padding=1, stride=2), x.shape[2:], 3, padding=1, stride=2)


def unpooled(rank, *window):
    pool, unpool = (getattr(F, f"max_{name}{rank}d") for name in ("pool", "unpool"))
    return lambda x: unpool(
        *pool(x, *window, return_indices=True), *window, output_size=x.shape[-rank:]
    )


PADS = {
    "line": case(padded(3, 19), randn(2, 20)),
    "plane": case(padded(2, 1, 0, 3), integers(3, 5, 21)),
    "volume": case(padded(1, 2, 2, 0, 1, 1), randn(2, 2, 3, 4, 9, dtype=torch.bfloat16)),
    "cropping": case(padded(-2, 3, 2, -1), IMAGE),
    "channels_last": case(padded(1, 1, 2, 2), channels_last(IMAGE)),
    "no_batch": case(padded(1, 1, 2, 2), IMAGE[:0]),
    "any_size": at_any_size(padded(3, 1, 0, 2)),
    "constant_channels_last": case(lambda x: F.pad(x, (1, 2), value=3), channels_last(IMAGE)),
    "constant_bool": case(lambda x: F.pad(x, (1, 2), value=1), IMAGE > 0),
    "constant_of_nothing": case(
        lambda x: F.pad(x, (1, 2), value=-7), integers(3, 0, dtype=torch.int64)
    ),
    "to_a_multiple": at_any_size(lambda x: F.pad(x, (0, -x.shape[3] % 8, 0, 0), "replicate")),
    "zeros_are_not_a_pools_padding": case(
        lambda x: F.max_pool2d(F.pad(x, (1, 1)), 2), -IMAGE.abs() - 1
    ),
}

PATCHES = {
    "shuffle": case(lambda x: F.pixel_shuffle(x, 3), integers(2, 1, 18, 4, 11)),
    "shuffle_channels_last": case(
        lambda x: F.pixel_shuffle(x, 2), channels_last(randn(2, 8, 3, 5))
    ),
    "shuffle_no_batch": case(lambda x: F.pixel_shuffle(x, 2), IMAGE[:0]),
    "shuffle_any_size": at_any_size(lambda x: F.pixel_shuffle(x, 2)),
    "unshuffle": case(lambda x: F.pixel_unshuffle(x, 2), IMAGE[0] > 0),
    "unshuffle_channels_last": case(lambda x: F.pixel_unshuffle(x, 2), channels_last(IMAGE)),
    "unshuffle_any_size": at_any_size(lambda x: F.pixel_unshuffle(x, 2)),
    "fold": case(lambda x: F.fold(x, (5, 12), 3, padding=1), randn(2, 18, 60)),
    "fold_tiles": case(
        lambda x: F.fold(x, (9, 13), 4, stride=4), randn(32, 6, dtype=torch.float16)
    ),
    "fold_dilated": case(
        lambda x: F.fold(x, (9, 14), (2, 3), (3, 2), (1, 2), (2, 3)), randn(1, 12, 20).double()
    ),
    "fold_bool": case(lambda x: F.fold(x, (4, 5), 2), randn(1, 4, 12) > 1),
    "fold_no_batch": case(lambda x: F.fold(x, (4, 5), 2), randn(0, 4, 12)),
    "fold_any_size": at_any_size(fold_unfolded, (3, 3), (7, 19)),
}

STRIDED = {
    "flip": case(lambda x: (x.flip(-1), x.flip(0, 2), x.flip([])), integers(3, 4, 37)),
    "flip_channels_last": case(lambda x: x.flip(1, 3), channels_last(IMAGE)),
    "flip_any_size": at_any_size(lambda x: x.flip(2, 3)),
    "windows": case(lambda x: (x.unfold(2, 3, 2).unfold(3, 4, 3), x.unfold(0, 0, 1)), IMAGE),
    "scalar": case(lambda x: (x.unfold(0, 1, 1), x.flip(0)), randn()),
    "windows_any_size": at_any_size(lambda x: x.unfold(3, 3, 2)),
    "as_strided": case(lambda x: x.as_strided((5, 2, 9), (7, 0, 2), 3), IMAGE),
    "as_strided_channels_last": case(
        lambda x: (x + 1).as_strided((5, 9), (1, 7)), channels_last(IMAGE)
    ),
    "as_strided_part": case(
        lambda x: (x[1].as_strided((9,), (2,)), x[1].as_strided((9,), (2,), 250)), IMAGE
    ),
    "as_strided_any_size": at_any_size(
        lambda x: x.as_strided((2, x.size(2)), (x.stride(0), x.stride(2)))
    ),
}

UNPOOLS = {
    "line": case(unpooled(1, 3, 2, 1), randn(2, 3, 20, dtype=torch.float64)),
    "plane": case(unpooled(2, 2), randn(3, 7, 19, dtype=torch.float16)),
    "volume": case(unpooled(3, 2), randn(2, 2, 4, 5, 6)),
    "channels_last": case(unpooled(2, 2), channels_last(IMAGE)),
    "no_batch": case(unpooled(2, 2), IMAGE[:0]),
    "any_size": at_any_size(unpooled(2, 2), (2, 2), (9, 21)),
}

test_pads = checked(PADS)
test_patches = checked(PATCHES)
test_strided = checked(STRIDED)
test_unpools = checked(UNPOOLS)


@pytest.mark.parametrize("backend", ["native", "interpreter"])
@pytest.mark.parametrize("index", [-1, 16, 2**40])
def test_unpool_checks_its_indices(backend, index):
    x, indices = randn(1, 2, 2), torch.tensor([[[0, 2], [8, index]]])
    program = torchloom.compile(lambda x, i: F.max_unpool2d(x, i, 2), (x, indices), backend=backend)
    with pytest.raises(torchloom.InputError):
        program(x, indices)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[..., ::2].as_strided((4,), (1,)), "gaps or overlaps"),
        (lambda x: x[0].as_strided((300,), (1,)), "reach outside"),
        (lambda x: x[1].as_strided((4,), (1,), 0), "storage_offset"),
    ],
)
def test_as_strided_reads_only_its_own_input(function, reason):
    with pytest.raises(torchloom.CompileError, match=reason):
        torchloom.compile(function, IMAGE)


def meta(*shape, dtype=FLOAT32):
    return TensorMeta(shape, dtype)


ONES, ZEROS = [1, 1], [0, 0]


@pytest.mark.parametrize(
    ("op", "arguments", "reason"),
    [
        ("pad", (meta(1, 4), [4, 0], "reflect", None), "less than .* size 4"),
        ("pad", (meta(1, 4), [5, 0], "circular", None), "more than once"),
        ("pad", (meta(1, 4), [-2, -2], "replicate", None), "leaves nothing"),
        ("pad", (meta(1, 0, 4), [1, 1], "replicate", None), "only the batch"),
        ("pad", (meta(1, 4), [1, 1], "replicate", 2.0), "takes no value"),
        ("pad", (meta(1, 4), [1, 1], "wrap", None), "'wrap'"),
        ("pad", (meta(4), [-5, 3], "constant", None), "removes more"),
        ("pixel_shuffle", (meta(6, 2, 2), 2), "6 channels"),
        ("pixel_shuffle", (meta(4, 2), 2), "3 dimensions"),
        ("pixel_unshuffle", (meta(1, 4, 3), 2), "width 3"),
        ("pixel_unshuffle", (meta(1, 4, 4), 0), "downscale_factor"),
        ("im2col", (meta(1, 4, 4), [2], ONES, ZEROS, ONES), "kernel_size must have 2"),
        ("im2col", (meta(1, 4, 4, dtype=INT64), ONES, ONES, ZEROS, ONES), "int64"),
        ("col2im", (meta(5, 9), [4, 4], [2, 2], ONES, ZEROS, ONES), "5 rows"),
        ("col2im", (meta(4, 8), [4, 4], [2, 2], ONES, ZEROS, ONES), "input has 8"),
        ("unfold", (meta(4), 0, 5, 1), "at most 4"),
        ("unfold", (meta(4), 0, 2, 0), "step"),
        ("flip", (meta(4, 4), [1, -1]), "repeat"),
        ("max_unpool2d", (meta(1, 2, 2), meta(1, 2, 2), [4, 4]), "indices must be .*int64"),
        ("max_unpool2d", (meta(1, 2, 2), meta(1, 2, 3, dtype=INT64), [4, 4]), "input's shape"),
        ("grid_sampler", (meta(1, 1, 2, 2), meta(2, 2, 2, 2), 0, 0, False), "grid must have"),
        ("grid_sampler", (meta(1, 1, 2, 2), meta(1, 2, 2, 3), 0, 0, False), "grid must have"),
        ("affine_grid_generator", (meta(1, 3, 3), [1, 1, 2, 2], False), "theta must have"),
    ],
)
def test_bad_arguments_are_named(op, arguments, reason):
    def for_eager(x):
        is_tensor = isinstance(x, TensorMeta)
        return torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name)) if is_tensor else x

    with pytest.raises(RuntimeError):
        getattr(torch.ops.aten, op)(*map(for_eager, arguments))
    with pytest.raises(ShapeError, match=reason):
        infer(op, *arguments)


def test_a_volume_cannot_be_sampled_bicubically():
    with pytest.raises(ShapeError, match="bicubic"):
        infer("grid_sampler", meta(1, 1, 2, 2, 2), meta(1, 2, 2, 2, 3), 2, 0, False)
