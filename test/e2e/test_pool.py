from functools import partial

import pytest
import torch
import torch.nn.functional as F
from eager_faults import corrected
from harness import ANY_SIZE, case, channels_last, checked, integers, randn, with_holes

import torchloom

aten = torch.ops.aten


def avg(*args, **options):
    return lambda x: F.avg_pool2d(x, *args, **options)


def biggest(*args, **options):
    return lambda x: F.max_pool2d(x, *args, **options)


located = partial(biggest, return_indices=True)

AVERAGE = {
    "halving": case(avg(2), randn(2, 3, 10, 37)),
    "padded": case(avg(3, 1, 1), randn(2, 3, 9, 25)),
    "padding_not_counted": case(avg(3, 1, 1, count_include_pad=False), randn(2, 3, 25, 25)),
    "ceil_mode": case(avg(4, 3, 1, ceil_mode=True), randn(1, 2, 9, 12)),
    "divisor": case(avg(3, divisor_override=-2), randn(1, 2, 6, 9)),
    "long_stride": case(avg((2, 7), (3, 7), (1, 3)), randn(1, 2, 11, 80)),
    "unbatched": case(avg([3], [2], [1]), randn(2, 8, 19)),
    "wide": case(avg(3, 2, 1), randn(1, 1, 40, 5001)),
    "channels_last": case(avg(3, 2, 1), channels_last(randn(2, 20, 9, 10))),
    "interleaved": case(avg(3, 2, 1), channels_last(randn(2, 3, 9, 30))),
    "int64": case(avg(2), integers(1, 2, 6, 14, low=-99, dtype=torch.int64)),
    "bfloat16": case(avg(3), randn(1, 2, 9, 20).bfloat16()),
    "holes": case(avg(3, 1, 1), with_holes(randn(1, 2, 8, 9))),
    "1d": case(lambda x: F.avg_pool1d(x, 5, 2, 2), randn(2, 3, 41)),
    "3d": case(lambda x: F.avg_pool3d(x, (2, 3, 3), 2, 1, True, False), randn(1, 2, 5, 7, 12)),
}

MAXIMUM = {
    "strided": case(biggest(3, 2, 1), randn(2, 3, 14, 40), exact=True),
    "all_negative": case(biggest(3, 1, 1), -randn(1, 2, 6, 9).abs(), exact=True),
    "zero_pad_is_not_pool_pad": case(
        lambda x: biggest(2)(F.pad(x, (1, 1))), -1 - randn(1, 1, 4, 4).abs()
    ),
    "dilated": case(biggest(3, 1, 1, 2), randn(1, 2, 9, 21), exact=True),
    "holes": case(located(2), with_holes(randn(1, 2, 8, 12)), exact=True),
    "holes_no_indices": case(biggest(3, 1, 1), with_holes(randn(1, 2, 8, 12)), exact=True),
    "ties": case(
        located(3, 2, 1, ceil_mode=True), integers(1, 2, 10, 21, high=3).float(), exact=True
    ),
    "window_misses_all": case(located(2, 1, 1, 3), randn(1, 1, 2, 2), exact=True),
    "only_indices": case(lambda x: located(2)(x)[1], randn(1, 2, 6, 12)),
    "channels_last": case(located(3, 2, 1), channels_last(randn(1, 12, 7, 8)), exact=True),
    "float16": case(located(2), randn(1, 2, 6, 20).half(), exact=True),
    "uint8": case(biggest(3, 2, 1), integers(1, 2, 9, 40)),
    "int32": case(located(2), integers(1, 2, 4, 12, low=-9, dtype=torch.int32)),
    "1d": case(
        lambda x: F.max_pool1d(x, 3, 2, 1, return_indices=True), randn(2, 3, 30), exact=True
    ),
    "3d": case(
        lambda x: F.max_pool3d(x, 2, return_indices=True),
        with_holes(randn(1, 2, 4, 6, 11)),
        exact=True,
    ),
}

ADAPTIVE = {
    "uneven": case(lambda x: F.adaptive_avg_pool2d(x, (6, 5)), randn(1, 20, 13, 17)),
    "global": case(lambda x: F.adaptive_avg_pool2d(x, 1), randn(2, 21, 7, 7)),
    "global_channels_last": case(
        lambda x: F.adaptive_avg_pool2d(x, 1), channels_last(randn(2, 21, 7, 7))
    ),
    "enlarging": case(lambda x: F.adaptive_avg_pool1d(x, 11), randn(2, 3, 4)),
    "keeps_an_axis": case(
        lambda x: F.adaptive_max_pool2d(x, (None, 3), True), with_holes(randn(2, 5, 10))
    ),
    "to_nothing": case(lambda x: F.adaptive_avg_pool2d(x, (0, 2)), randn(1, 2, 4, 4)),
    "3d": case(lambda x: F.adaptive_max_pool3d(x, (2, 3, 4), True), randn(1, 2, 5, 7, 9)),
    "area": case(lambda x: F.interpolate(x, scale_factor=0.4, mode="area"), randn(1, 2, 13, 31)),
}

POWER = {
    "1d": case(lambda x: F.lp_pool1d(x, 3, 4, 3, ceil_mode=True), randn(2, 2, 21)),
    "2d": case(lambda x: F.lp_pool2d(x, 2, (2, 3)), randn(2, 6, 19)),
    "3d": case(lambda x: F.lp_pool3d(x, 1.5, 2), randn(1, 2, 4, 5, 9).abs()),
    "infinite": case(lambda x: F.lp_pool2d(x, float("inf"), 2), randn(1, 2, 6, 9), exact=True),
}

ARGUMENTS = {
    "empty_stride": case(lambda x: aten.max_pool2d(x, [2, 3], []), randn(1, 2, 6, 9)),
    "one_for_all_axes": case(lambda x: aten.max_pool3d(x, [3], [2], [1], [2]), randn(2, 6, 5, 9)),
    "unbatched_1d": case(lambda x: aten.avg_pool1d(x, [2], []), randn(2, 9)),
    "1d_result_is_contiguous": case(lambda x: F.max_pool1d(x, 2), channels_last(randn(2, 5, 9))),
    "private_adaptive": case(lambda x: aten._adaptive_avg_pool3d(x, [2, 1, 3]), randn(2, 3, 4, 5)),
    "empty_batch": case(lambda x: (avg(2)(x), located(2)(x)), randn(0, 2, 4, 4)),
    "no_channels": case(lambda x: F.adaptive_avg_pool2d(x, 2), randn(2, 0, 4, 4)),
    "float16_3d": case(
        cube := partial(F.avg_pool3d, kernel_size=2),
        randn(1, 2, 4, 4, 9).half(),
        reference=corrected(cube),
    ),
}


def at_any_size(function, **options):
    others = [(randn(1, 2, *size),) for size in ((11, 7), (5, 70), (4, 4))]
    return case(function, randn(1, 2, 8, 12), dynamic=(ANY_SIZE,), also=others, **options)


DYNAMIC = {
    "average": at_any_size(avg(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "halving": at_any_size(avg(2)),
    "maximum": at_any_size(located(3, 2, 1), exact=True),
    "adaptive": at_any_size(lambda x: F.adaptive_avg_pool2d(x, 4)),
    "1d_keeps_channels_last": case(
        lambda x: (
            F.max_pool1d(x, 4, ceil_mode=True, return_indices=True),
            F.avg_pool1d(x, 4, ceil_mode=True),
            F.adaptive_avg_pool1d(x, x.shape[2] // 3),
            F.adaptive_max_pool1d(x, x.shape[2] // 3),
        ),
        channels_last(randn(2, 4, 33)),
        dynamic=({2: ANY_SIZE[2]},),
        also=[(channels_last(randn(2, 4, 14)),)],
        backends=("interpreter",),
    ),
    "adaptive_maximum": at_any_size(lambda x: F.adaptive_max_pool2d(x, 3, True), exact=True),
    "last_window_dropped": at_any_size(located(2, 2, 1, ceil_mode=True), exact=True),
    "kernel_is_the_image": at_any_size(lambda x: F.avg_pool2d(x, x.shape[2:])),
    "kernel_from_size": at_any_size(lambda x: located((x.shape[2] // 2, 3), 2, 1)(x), exact=True),
    "padding_from_size": at_any_size(
        lambda x: avg((x.shape[2] // 2, 2), 2, (x.shape[2] // 4, 1), count_include_pad=False)(x)
    ),
    "output_from_size": at_any_size(lambda x: F.adaptive_max_pool2d(x, (x.shape[2] // 2, 3))),
    "maximum_1d": at_any_size(lambda x: F.max_pool1d(x[0, 0], 2), exact=True),
    "area_1d": at_any_size(lambda x: F.interpolate(x[0], scale_factor=0.6, mode="area")),
}


def test_a_dilation_from_a_dynamic_size_is_refused():
    def model(x):
        return F.max_pool2d(x, 2, dilation=x.shape[2] // 3)

    with pytest.raises(torchloom.CompileError, match="must be a constant"):
        torchloom.compile(model, randn(1, 2, 9, 9), dynamic_shapes=(ANY_SIZE,))


def test_a_bad_argument_is_blamed_on_the_users_line():
    with pytest.raises(torchloom.CompileError, match=r"test_pool.py.*stride .* \[0\]"):
        torchloom.compile(lambda x: F.max_pool1d(x, 2, 0), randn(1, 2, 9))


test_average = checked(AVERAGE)
test_maximum = checked(MAXIMUM)
test_adaptive = checked(ADAPTIVE)
test_power = checked(POWER)
test_arguments = checked(ARGUMENTS)
test_dynamic = checked(DYNAMIC)
