"""The GPU's schedules: their answers, and what they ask of the device and its memory."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import workloads
from harness import (
    ANY_SIZE,
    assert_same,
    case,
    channels_last,
    checked_on_gpu,
    compile_on,
    integers,
    randn,
    with_holes,
)
from test_kernels import assemble, needs_cc, resize
from traffic import traffic_of

import torchloom
from torchloom.frontend.pytorch.capture.export import capture


def ties(*shape):
    return randn(*shape).round()


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:], x[0], x[1])


def residual_and_norm(x):
    return (y := x + x.flip(0)), layer_norm(y)


def moments_of_columns(x):
    mean = x.mean(0, keepdim=True)
    return mean, (x - mean).square().mean(0, keepdim=True)


def any_size(function, x, *others):
    return case(function, x, dynamic=(ANY_SIZE,), also=[(other,) for other in others])


def shrink(size):
    return resize(size, "bicubic", antialias=True)


ACTIVATIONS = channels_last(randn(2, 32, 48, 48).half())
CASES = {
    "whole_sum": case(lambda x: (x.sum(), (x > 4).any(), x.long().amax()), randn(70_003)),
    "whole_variance": case(torch.var_mean, channels_last(randn(2, 3, 90, 80)) + 100),
    "whole_argmax": case(
        lambda x: (x.argmax(), x.int().argmin()), channels_last(ties(2, 5, 60, 70))
    ),
    "first_nan": case(lambda x: (*x.max(1), *x.min(0)), with_holes(ties(40, 300))),
    "only_infinities": case(lambda x: (x - torch.inf).argmax(1), randn(3, 200)),
    "argmax_of_bytes": case(lambda x: (x.argmax(1), x.argmin(1)), integers(5, 2000)),
    "long_columns": case(lambda x: x.sum(0), randn(5000, 8)),
    "long_softmax": case(lambda x: x.softmax(-1), randn(2, 40_000)),
    "softmax_of_channels": case(lambda x: x.log_softmax(1), randn(1, 40, 6, 8)),
    "layer_norm": case(layer_norm, randn(9, 96).half()),
    "residual_and_norm": case(residual_and_norm, randn(9, 96).half()),
    "read_before_its_kernel": case(
        lambda x: ((y := x.sin()).cumsum(1), y @ y.T, y * 2), randn(9, 40)
    ),
    "padded_means": case(lambda x: F.pad(x.mean(-1), (1, 2)), randn(5, 100)),
    "group_norm": case(lambda x: F.silu(F.group_norm(x, 8)), ACTIVATIONS),
    "squeeze_excite": case(lambda x: x * x.mean((2, 3), True).sigmoid(), ACTIVATIONS.bfloat16()),
    "pooled_channels": case(
        lambda x: F.max_pool2d(x, 3, 1, 1), channels_last(with_holes(ACTIVATIONS.contiguous()))
    ),
    "joined_channels": case(lambda x: torch.cat([x, x.relu().flip(3)], 1), ACTIVATIONS),
    "sliding_windows": case(
        lambda x: (F.max_pool2d(x, 5, 1, 2), F.avg_pool2d(x, (4, 2), 1, (2, 0), True, False)),
        with_holes(randn(2, 170, 21, 20)),
    ),
    "enlarged_and_added": case(
        lambda x: x + resize((50, 74), "nearest")(x[..., :25, :37]), randn(1, 41, 50, 74)
    ),
    "planes": case(lambda x: x.contiguous(), ACTIVATIONS),
    "shrunk_pixels": case(shrink((203, 221)), channels_last(integers(1, 3, 203, 701))),
    "shrunk_planes": case(shrink((211, 209)), integers(1, 3, 211, 467)),
    "shrunk_channels": case(
        lambda x: shrink((300, 230))(x[:, 1:, 1:, 3:].flip(2))[:, 1:],
        channels_last(integers(1, 4, 301, 500)),
    ),
    "any_pixels": any_size(
        shrink((9, 7)), *(channels_last(integers(1, 3, *x)) for x in [(21, 61), (2, 3), (5, 19)])
    ),
    "added_transpose": case(lambda x: x + x.t(), randn(370, 370)),
    "any_sum": any_size(
        lambda x: (x.sum(), x.argmax(), x.mean((2, 3))),
        channels_last(ties(1, 8, 70, 80)),
        channels_last(ties(1, 8, 2, 3)),
    ),
    "any_instance_norm": any_size(F.instance_norm, randn(1, 2, 100, 130), randn(1, 2, 3, 2)),
    "any_transpose": any_size(lambda x: x.mT.contiguous(), randn(1, 2, 40, 70), randn(1, 2, 3, 2)),
}
test_on_a_device = checked_on_gpu(CASES)


@pytest.mark.parametrize("backend", ["grid", pytest.param("emulated", marks=needs_cc)])
@pytest.mark.parametrize("name", CASES)
def test_eagers_answer(name, backend):
    replace(CASES[name], backends=[backend]).check()


@pytest.mark.parametrize("name", CASES)
def test_no_kernel_spills(name, tmp_path):
    exported = capture(CASES[name].function, CASES[name].inputs, CASES[name].dynamic)
    assemble(torchloom.lower(exported, to="ptx"), tmp_path)


def traffic(function, *inputs):
    results, counts = traffic_of(compile_on("grid", function, inputs), *inputs)
    assert_same(results, function(*inputs))
    return counts


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.sum, randn(1 << 20)),
        (torch.argmax, randn(1 << 20)),
        (lambda x: x.amax(0), randn(1 << 14, 64)),
        (lambda x: x.mean((2, 3)), channels_last(randn(1, 64, 128, 128))),
        (lambda x: x.sum((0, 2, 3)), channels_last(randn(4, 3, 300, 300))),
    ],
)
def test_few_results_take_many_blocks_and_two_launches(function, x):
    counts = traffic(function, x)
    first, _ = counts.blocks
    assert first >= 132
    assert counts.efficiency > 0.7


def test_dynamic_sizes_choose_between_one_launch_and_two():
    program = compile_on("grid", capture(torch.sum, (randn(1, 1, 9, 9),), (ANY_SIZE,)), None)
    assert traffic_of(program, randn(1, 1, 9, 9))[1].blocks == [1]
    assert traffic_of(program, randn(1, 1, 512, 512))[1].blocks == [64, 1]


@pytest.mark.parametrize("function", [layer_norm, lambda x: x.softmax(1), lambda x: x.argmax(1)])
def test_a_row_is_one_launch_that_reads_whole_sectors(function):
    counts = traffic(function, randn(64, 768).half())
    assert len(counts.blocks) == 1
    assert counts.efficiency > 0.95


@pytest.mark.parametrize(
    ("function", "x", "launches"),
    [
        (residual_and_norm, randn(64, 768).half(), 1),
        (lambda x: F.group_norm(x, 8), randn(2, 32, 24, 24), 3),
        (lambda x: ((y := x.exp()), y + 1), randn(300), 1),
    ],
)
def test_a_stored_value_is_a_further_result_of_its_first_reader(function, x, launches):
    assert len(traffic(function, x).blocks) == launches


def test_a_further_result_is_not_computed_again_for_each_term():
    counts = traffic(moments_of_columns, x := randn(24, 640))
    assert len(counts.blocks) == 1
    assert counts.bytes < 2.5 * x.nbytes


@pytest.mark.parametrize("name", ["planes", "added_transpose"])
def test_a_transpose_coalesces_without_conflicts(name):
    counts = traffic(CASES[name].function, *CASES[name].inputs)
    assert counts.efficiency > 0.8
    assert counts.conflicts == 1


@pytest.mark.parametrize(
    "name", ["layer_norm", "squeeze_excite", "pooled_channels", "joined_channels"]
)
def test_activations_move_16_bytes_at_a_time(name):
    ptx = torchloom.lower(CASES[name].function, CASES[name].inputs, to="ptx")
    for kernel in ptx.split(".entry")[1:]:
        assert re.search(r"ld\.global(\.nc)?\.(v4\.b32|v2\.b64)", kernel)
        assert re.search(r"st\.global\.(v4\.b32|v2\.b64)", kernel)


@needs_cc
@pytest.mark.parametrize("name", ["whole_sum", "layer_norm", "squeeze_excite", "shrunk_pixels"])
def test_a_tensor_that_starts_anywhere_gives_the_same_bits(name):
    function, [x] = CASES[name].function, CASES[name].inputs
    shifted = x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)
    program = compile_on("emulated", function, (x,))
    assert_same(program(shifted), program(x), exact=True)


def test_a_summing_scatter_has_few_launches_however_many_updates():
    x, index = ties(50_000), integers(50_000, high=3, dtype=torch.int64)
    assert len(traffic(lambda x, i: x[:9].index_add(0, i, x), x, index).blocks) <= 6


def test_what_follows_the_crops_of_a_resize_is_one_kernel():
    assert torchloom.lower(*workloads.KERNELS["vlm_patches"](), to="ptx").count(".entry") <= 4


def test_a_resize_of_bytes_reads_few_lines_at_a_time():
    counts = traffic(resize((100, 128), antialias=True), integers(1, 3, 300, 384))
    assert counts.lines < 2 * counts.requests


@pytest.mark.parametrize("name", ["shrunk_pixels", "shrunk_planes"])
def test_a_resize_of_bytes_loads_several_taps_at_once(name):
    function, [x] = CASES[name].function, CASES[name].inputs
    taps = 4 * x.numel()  # Each byte is in four windows.
    assert traffic(function, x).requests < taps / 32
    assert "dp2a" in torchloom.lower(function, (x,), to="ptx")


def test_overlapping_windows_share_their_loads():
    x = randn(2, 200, 20, 20)
    assert traffic(lambda x: F.max_pool2d(x, 5, 1, 2), x).requests < 12 * x.numel() / 32
