import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, case, channels_last, checked, integers, randn, with_holes
from torch.export import Dim

import torchloom

aten = torch.ops.aten


def resize(size=None, scale=None, mode="bilinear", **options):
    return partial(F.interpolate, size=size, scale_factor=scale, mode=mode, **options)


def smooth(size=None, scale=None, mode="bilinear", **options):
    return resize(size, scale, mode, antialias=True, **options)


def in_float32(function):
    return lambda x: function(x.float()).to(x.dtype)


NEAREST = {
    "doubled": case(resize(scale=2, mode="nearest"), randn(2, 3, 5, 9), exact=True),
    "enlarged_with_holes": case(
        resize((11, 40), mode="nearest"), with_holes(randn(1, 9, 5, 17)).half(), exact=True
    ),
    "halved": case(resize(scale=0.5, mode="nearest-exact"), randn(1, 2, 9, 41), exact=True),
    "tripled": case(resize(scale=3, mode="nearest"), integers(1, 2, 5, 7), exact=True),
    "float_rounding": case(resize(22, mode="nearest"), randn(1, 2, 26), exact=True),
    "float_rounding_exact": case(resize(23, mode="nearest-exact"), randn(1, 2, 14), exact=True),
    "fused_multiply_add": case(resize(41, mode="nearest-exact"), randn(1, 1, 2), exact=True),
    "small_kernel_shortcut": case(
        resize(scale=2.05, mode="nearest"), randn(1, 1, 10, 10), exact=True
    ),
    "large_kernel_has_none": case(
        resize(scale=2.05, mode="nearest"), randn(1, 1, 60, 10), exact=True
    ),
    "channels_last_shortcut": case(
        resize(scale=2.05, mode="nearest"), channels_last(randn(1, 4, 60, 10)), exact=True
    ),
    "scale_leaves_size": case(resize(scale=1.15, mode="nearest"), randn(1, 2, 6, 6), exact=True),
    "volume": case(resize((3, 7, 9), mode="nearest"), randn(1, 2, 4, 5, 6).double(), exact=True),
    "full_hd_row": case(resize((2, 224), mode="nearest"), randn(1, 1, 3, 1920), exact=True),
}

FILTERED = {
    "linear": case(resize(scale=0.29, mode="linear"), randn(1, 1, 100)),
    "linear_many_rows": case(resize(50, mode="linear"), randn(3, 7, 19)),
    "long_signal": case(resize(9001, mode="linear"), randn(1, 2, 5000)),
    "bilinear_up": case(resize((33, 47)), randn(2, 3, 9, 12)),
    "bilinear_down": case(resize((7, 10)), randn(2, 3, 40, 37)),
    "corners": case(resize((17, 5), align_corners=True), randn(1, 2, 6, 11)),
    "one_output": case(resize((1, 1), align_corners=True), randn(1, 2, 6, 11)),
    "one_input": case(resize((5, 9)), randn(2, 3, 1, 1)),
    "many_tiles": case(resize((150, 2300)), randn(1, 1, 70, 2500)),
    "same_size_spreads_nan": case(resize((6, 9)), with_holes(randn(1, 2, 6, 9))),
    "recomputed_scale": case(resize(scale=1.3, recompute_scale_factor=True), randn(1, 2, 7, 9)),
    "bicubic": case(resize(scale=1.7, mode="bicubic"), randn(1, 2, 9, 12)),
    "sign_of_infinity": case(
        resize((1, 4305), mode="bicubic", align_corners=True),
        randn(1, 1, 1, 2100).index_fill(3, torch.arange(0, 2100, 5), float("inf")),
    ),
    "bicubic_same_size": case(resize(scale=1.1, mode="bicubic"), randn(1, 2, 5, 5)),
    "trilinear": case(resize(scale=(1.5, 0.7, 2), mode="trilinear"), randn(1, 2, 4, 9, 6)),
    "trilinear_channels_last": case(
        resize((3, 4, 9), mode="trilinear"), channels_last(randn(1, 9, 5, 6, 7))
    ),
    "channels_last": case(resize((13, 6)), channels_last(randn(2, 19, 8, 9))),
    "interleaved": case(resize((13, 21)), channels_last(randn(2, 3, 8, 30))),
    "hwc": case(lambda x: smooth((13, 21))(x.permute(2, 0, 1)[None]), randn(30, 41, 3)),
    "float64": case(resize((11, 4), mode="bicubic"), randn(1, 2, 7, 9).double()),
    "float16": case(resize((70, 90)), randn(1, 2, 17, 19).half()),
    "bfloat16": case(resize((9, 30), mode="bicubic"), randn(1, 2, 17, 19).bfloat16()),
    "empty_batch": case(resize((4, 4)), randn(0, 2, 3, 3)),
    "cropped": case(lambda x: resize((40, 50))(x)[:, 1:, 7:30, 11:40] * 2, randn(1, 3, 13, 70)),
    "into_cat": case(
        lambda x, y: torch.cat([y, resize((9, 9))(x)], 1), randn(2, 2, 4, 5), randn(2, 1, 9, 9)
    ),
    "costly_input": case(lambda x: resize((9, 20))(x * x + 1), randn(1, 2, 14, 15)),
}

ANTIALIASED = {
    **{
        mode: case(smooth((9, 14), mode=mode), randn(1, 2, 31, 40))
        for mode in ("bilinear", "bicubic", "lanczos")
    },
    "up": case(smooth(scale=2.3, mode="bicubic"), randn(1, 2, 7, 9)),
    "corners": case(smooth((4, 7), mode="bicubic", align_corners=True), randn(1, 2, 15, 12)),
    "hole_stays_local": case(smooth((5, 5)), with_holes(randn(1, 2, 8, 8))),
    "one_axis": case(smooth((8, 3)), with_holes(randn(1, 2, 8, 8))),
    "steep": case(smooth((2, 3)), randn(1, 1, 200, 300)),
    "bfloat16": case(
        smooth((5, 7)), randn(1, 2, 12, 19).bfloat16(), reference=in_float32(smooth((5, 7)))
    ),
    "width_of_one": case(
        smooth((4, 1)), randn(1, 1, 8, 3), reference=lambda x: smooth((1, 4))(x.mT).mT
    ),
}


def with_infinite_edges(x):
    return with_holes(x).index_fill(-1, torch.tensor([0, x.shape[-1] - 1]), float("inf"))


# Rows that change little in length, and enough of them for the schedule along diagonals.
MILD = {
    "shorter": case(smooth((13, 35)), with_holes(randn(1, 3, 20, 61))),
    "edges_repeat": case(resize((11, 45)), with_infinite_edges(randn(1, 3, 9, 39))),
    "cubic_edges_repeat": case(
        resize((11, 41), mode="bicubic"), with_infinite_edges(randn(1, 3, 9, 47).double())
    ),
    "cropped": case(lambda x: resize((30, 70))(x * x)[:, :, 7:25, 11:60] * 2, randn(1, 2, 13, 90)),
    "volume": case(resize((7, 5, 33), mode="trilinear"), randn(1, 1, 4, 9, 50).bfloat16()),
    "signals": case(resize(37, mode="linear", align_corners=True), randn(1, 33, 35)),
    "scale_disagrees": case(
        lambda x: aten.upsample_bilinear2d.default(x, [17, 40], False, None, 0.3),
        randn(1, 2, 9, 44),
    ),
    "any_size": case(
        resize((17, 40), mode="bicubic"),
        randn(1, 2, 9, 44),
        dynamic=(ANY_SIZE,),
        also=[(with_holes(randn(1, 2, 30, width)),) for width in (31, 32, 40, 80, 81)],
    ),
}

UINT8 = {
    "bilinear": case(resize((19, 31)), integers(1, 3, 12, 50)),
    "bicubic": case(resize((9, 14), mode="bicubic"), integers(1, 3, 20, 17)),
    "bicubic_up": case(resize(scale=2.5, mode="bicubic"), integers(2, 1, 6, 7)),
    "corners": case(resize((9, 14), align_corners=True), integers(1, 5, 20, 17)),
    "one_axis": case(resize((20, 9), mode="bicubic"), integers(1, 3, 20, 17)),
    **{
        f"antialiased_{mode}": case(
            smooth((11, 23), mode=mode), channels_last(integers(1, 3, 57, 70))
        )
        for mode in ("bilinear", "bicubic", "lanczos")
    },
    "many_channels": case(smooth((5, 6)), channels_last(integers(1, 9, 14, 17))),
}


def plain(name, *options):
    """The overload that takes the size and the scales at once; here they disagree."""
    rank = int(name.removesuffix("_aa")[-2])
    arguments = [7, 4, 9][-rank:], *options, *[1.7, None, 0.8][-rank:]
    return case(lambda x: getattr(aten, name).default(x, *arguments), randn(1, 2, *[5] * rank))


PLAIN_OVERLOADS = {
    "nearest": plain("upsample_nearest3d"),
    "nearest_exact": plain("_upsample_nearest_exact1d"),
    "linear": plain("upsample_linear1d", False),
    "bilinear": plain("upsample_bilinear2d", False),
    "trilinear": plain("upsample_trilinear3d", True),
    "bicubic": plain("upsample_bicubic2d", False),
    "antialiased": plain("_upsample_bicubic2d_aa", False),
}


def interpolate_text(shape, size, scales, mode, corners, recompute, antialias):
    """`aten.__interpolate` with these arguments, as torch-mlir prints it."""
    lines = []

    def operand(value):
        if isinstance(value, list):
            names, types = zip(*map(operand, value))
            type_ = f"!torch.list<{type(value[0]).__name__}>"
            text = f"torch.prim.ListConstruct {', '.join(names)} : ({', '.join(types)}) -> {type_}"
        elif value is None:
            text, type_ = "torch.constant.none", "!torch.none"
        else:
            kind = type(value).__name__
            text, type_ = f"torch.constant.{kind} {json.dumps(value)}", f"!torch.{kind}"
        lines.append(f"%{len(lines)} = {text}")
        return f"%{len(lines) - 1}", type_

    names, types = zip(*map(operand, (size, scales, mode, corners, recompute, antialias)))
    x, y = f"!torch.vtensor<{list(shape)},f32>", "!torch.vtensor<*,f32>"
    op = f"torch.aten.__interpolate.size_list_scale_list %x, {', '.join(names)}"
    lines += [f"%y = {op} : {x}, {', '.join(types)} -> {y}", f"return %y : {y}"]
    return "\n".join([f"func.func @main(%x: {x}) -> {y} {{", *lines, "}"])


@pytest.mark.parametrize(
    "arguments",
    [
        ([9], None, "linear", True, None, False),
        (None, [1.3, 2.05], "nearest", None, None, False),
        (None, [1.3], "nearest-exact", None, True, False),
        (None, [1.3, 0.7], "bilinear", None, True, False),
        ([3, 4], None, "bicubic", False, None, True),
        ([3, 4], None, "lanczos", None, False, True),
        (None, [0.7, 1.5, 2.0], "trilinear", False, False, False),
        (None, [0.5, 0.7], "area", None, None, False),
    ],
    ids=lambda arguments: arguments[2],
)
def test_interpolate_from_text(arguments, tmp_path):
    x, path = randn(1, 2, *[7] * len(arguments[0] or arguments[1])), tmp_path / "resize.mlir"
    path.write_text(interpolate_text(x.shape, *arguments))
    assert_same(torchloom.compile(path)(x), F.interpolate(x, *arguments))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, None, "nearest", None, None, False), "exactly one of size and scale_factor"),
        (([3], None, "linear", None, None, False), "must have 3 dimensions"),
        (([3, 3], None, "linear", None, None, False), "'linear' does not resize 2 dimensions"),
        (([3, 3], None, "nearest", True, None, False), "align_corners does not apply"),
        (([3, 3], None, "bilinear", None, True, False), "recompute_scale_factor needs"),
        (([3, 3], None, "lanczos", True, None, True), "align_corners does not apply"),
    ],
)
def test_interpolate_from_text_refuses(arguments, message, tmp_path):
    path = tmp_path / "resize.mlir"
    path.write_text(interpolate_text((1, 2, 7, 7), *arguments))
    with pytest.raises(torchloom.CompileError, match=message):
        torchloom.compile(path)


def short_side_to_12(x):
    height, width = x.shape[-2:]
    short = torch.sym_min(height, width)
    return smooth((height * 12 // short, width * 12 // short))(x.float())


def size_from_tensor(x, size):
    height, width = size[0].item(), size[1].item()
    torch._check(height > 0)
    torch._check(width > 0)
    return resize((height, width))(x)


def at_any_size(function, make=randn, **options):
    others = [(make(1, 3, *size),) for size in ((3, 2), (8, 70), (41, 17), (12, 12))]
    return case(function, make(1, 3, 20, 30), dynamic=(ANY_SIZE,), also=others, **options)


DYNAMIC = {
    "to_size": at_any_size(resize((12, 12))),
    "by_scale": at_any_size(resize(scale=1.3, mode="bicubic")),
    "nearest": at_any_size(resize(scale=1.7, mode="nearest"), exact=True),
    "nearest_doubled": at_any_size(resize(scale=2, mode="nearest"), exact=True),
    "lanczos": at_any_size(smooth((12, 9), mode="lanczos")),
    "uint8": at_any_size(smooth((12, 12), mode="bicubic"), integers),
    "uint8_plain": at_any_size(resize((12, 12), mode="bicubic"), integers),
    "channels_last": at_any_size(resize((9, 33)), lambda *shape: channels_last(randn(*shape))),
    "short_side": at_any_size(short_side_to_12, integers),
    "float_arithmetic": at_any_size(
        lambda x: resize((torch.sym_int(x.shape[2] * 0.9), round(x.shape[3] / 1.5)))(x)
    ),
    "batch": case(
        resize((5, 9)),
        randn(2, 3, 4, 4),
        dynamic=({0: Dim("n")},),
        also=[(randn(n, 3, 4, 4),) for n in (0, 1, 5)],
    ),
    "like_another": case(
        lambda x, y: resize(y.shape[2:])(x) + y,
        randn(1, 2, 4, 5),
        randn(1, 2, 9, 11),
        dynamic=(ANY_SIZE, ANY_SIZE),
        also=[(randn(1, 2, 7, 3), randn(1, 2, 5, 20))],
    ),
    "from_values": case(
        size_from_tensor,
        randn(1, 2, 5, 6),
        torch.tensor([8, 3]),
        dynamic=(ANY_SIZE, None),
        also=[(randn(1, 2, 9, 4), torch.tensor([3, 10]))],
    ),
}

test_nearest = checked(NEAREST)
test_filtered = checked(FILTERED)
test_antialiased = checked(ANTIALIASED)
test_mild = checked(MILD)
test_uint8 = checked(UINT8)
test_plain_overloads = checked(PLAIN_OVERLOADS)
test_dynamic = checked(DYNAMIC)
