from functools import partial

import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, integers, randn, with_holes
from torch.export import Dim


def conv(
    x,
    weight_shape,
    function=F.conv2d,
    bias=None,
    then=lambda y: y,
    dynamic=None,
    also=(),
    **options,
):
    """A convolution with constant weights."""
    weight = randn(*weight_shape, dtype=x.dtype)
    bias = bias and randn(bias, dtype=x.dtype)
    return case(lambda x: then(function(x, weight, bias, **options)), x, dynamic=dynamic, also=also)


CONVOLUTIONS = {
    "padded": conv(randn(2, 3, 9, 11), (20, 3, 3, 3), bias=20, padding=1, then=F.relu),
    "strided_dilated": conv(
        randn(1, 5, 14, 13), (7, 5, 3, 2), stride=(2, 3), dilation=(2, 1), padding=(3, 0)
    ),
    "pointwise_strided": conv(randn(1, 9, 7, 8), (33, 9, 1, 1), stride=2),
    "many_tiles": conv(randn(1, 2, 37, 150), (70, 2, 3, 1), padding=1),
    "channels_last": conv(channels_last(randn(2, 10, 6, 7)), (17, 10, 3, 3)),
    "grouped": conv(randn(1, 6, 6, 7), (30, 2, 2, 2), bias=30, groups=3),
    "depthwise": conv(randn(2, 70, 7, 9), (70, 1, 3, 3), bias=70, groups=70, padding=1, stride=2),
    "depthwise_multiplied": conv(randn(1, 3, 7, 9), (6, 1, 3, 3), groups=3),
    "same_even_kernel": conv(randn(1, 2, 6, 7), (3, 2, 4, 2), padding="same"),
    "unbatched": conv(randn(2, 6, 7), (3, 2, 3, 3), padding="valid"),
    "cropped": conv(randn(1, 3, 9, 9), (40, 3, 3, 3), then=lambda y: y[:, 7:30, 2:, 1:-1] + 1),
    "holes": conv(with_holes(randn(1, 2, 9, 9)), (3, 2, 3, 3), padding=1),
    "winograd": conv(randn(2, 36, 23, 30), (70, 36, 3, 3), bias=70, padding=1),
    "winograd_small_tiles": conv(randn(1, 96, 12, 12), (96, 96, 3, 3)),
    "winograd_one_odd_tile": conv(randn(1, 33, 19, 15), (35, 33, 3, 3), padding=1),
    "winograd_cropped": conv(
        randn(1, 32, 26, 26), (32, 32, 3, 3), then=lambda y: y[:, 3:, 1:, 2:-1]
    ),
    "winograd_holes": conv(with_holes(randn(1, 32, 24, 24)), (32, 32, 3, 3), padding=1),
    "winograd_any_size": conv(
        randn(1, 32, 20, 24),
        (32, 32, 3, 3),
        padding=1,
        dynamic=(ANY_SIZE,),
        also=[(randn(1, 32, 1, 3),), (with_holes(randn(1, 32, 31, 50)),)],
    ),
    "depthwise_long_rows": conv(
        channels_last(randn(1, 12, 5, 41)), (12, 1, 2, 19), groups=12, padding=(0, 9)
    ),
    "depthwise_any_size": conv(
        randn(1, 12, 9, 9),
        (12, 1, 5, 5),
        groups=12,
        padding=2,
        dynamic=(ANY_SIZE,),
        also=[(with_holes(randn(1, 12, 3, 21)),)],
    ),
    "read_in_place": case(
        lambda x, w: F.conv2d(x[:, 2:11, 1::2], w),
        channels_last(randn(2, 12, 7, 9)),
        randn(24, 9, 1, 2),
    ),
    "rounded_on_the_way": case(
        lambda x, w: F.conv2d(x.bfloat16().float(), w),
        channels_last(randn(2, 9, 4, 5)),
        randn(5, 9, 1, 1),
    ),
    "reduced_afterwards": conv(randn(1, 3, 6, 9), (5, 3, 3, 3), then=lambda y: y - y.amax(1, True)),
    "1d": conv(randn(2, 4, 30), (5, 4, 5), F.conv1d, stride=2, padding=2),
    "3d": conv(randn(1, 2, 4, 6, 7), (9, 2, 2, 3, 3), F.conv3d, padding=1),
    "float64": conv(randn(1, 3, 6, 6).double(), (18, 3, 3, 3), bias=18),
    "bfloat16": conv(randn(1, 3, 6, 6).bfloat16(), (18, 3, 3, 3), bias=18),
    "empty_batch": conv(randn(0, 3, 6, 6), (4, 3, 3, 3)),
    "weights_are_inputs": case(
        partial(F.conv2d, padding=1), randn(1, 3, 5, 6), randn(4, 3, 3, 3), randn(4)
    ),
    "transposed": conv(
        randn(1, 4, 5, 6),
        (4, 9, 3, 3),
        F.conv_transpose2d,
        bias=9,
        stride=2,
        padding=1,
        output_padding=1,
    ),
    "transposed_grouped": conv(
        randn(2, 4, 7), (4, 3, 3), F.conv_transpose1d, stride=2, dilation=3, groups=2
    ),
    "transposed_holes": conv(
        with_holes(randn(1, 2, 3, 4, 5)), (2, 2, 2, 3, 1), F.conv_transpose3d, stride=2
    ),
    "any_size": conv(
        randn(2, 3, 8, 9),
        (20, 3, 3, 3),
        stride=2,
        padding=1,
        dynamic=({0: Dim.DYNAMIC, **ANY_SIZE},),
        also=[(randn(1, 3, 5, 40),), (randn(3, 3, 30, 4),)],
    ),
}

PRODUCTS = {
    "mm": case(torch.mm, randn(13, 7), randn(7, 35)),
    "vectors": case(lambda a, v: (a @ v, v @ a.mT, v @ v), randn(2, 5, 9), randn(9)),
    "broadcast": case(torch.matmul, randn(2, 1, 5, 4), randn(3, 4, 17)),
    "shared_left": case(torch.matmul, randn(5, 4), randn(3, 4, 6)),
    "linear": case(F.linear, randn(2, 3, 5, 9), randn(20, 9), randn(20)),
    "linear_float16": case(F.linear, randn(1, 40).half(), randn(20, 40).half(), randn(20).half()),
    "addmm": case(partial(torch.addmm, beta=0.5, alpha=2), randn(6), randn(4, 5), randn(5, 6)),
    "integers": case(
        torch.bmm, integers(2, 3, 4, dtype=torch.int64), integers(2, 4, 5, dtype=torch.int64)
    ),
    "nothing_to_sum": case(torch.mm, randn(3, 0), randn(0, 4)),
    "any_size": case(
        lambda a: a @ a.mT,
        randn(2, 3, 5, 4),
        dynamic=(ANY_SIZE,),
        also=[(randn(2, 3, 37, 9),)],
    ),
}


def attention(*mask, heads=4, **options):
    function = partial(F.scaled_dot_product_attention, **options)
    return case(
        function, randn(2, 4, 9, 8), randn(2, heads, 11, 8), randn(2, heads, 11, 8, seed=1), *mask
    )


ATTENTION = {
    "plain": attention(),
    "causal": attention(is_causal=True, scale=0.5),
    "added_mask": attention(randn(9, 11)),
    "row_masked_out": attention(randn(9, 1).expand(9, 11) > 0),
    "shared_heads": attention(heads=2, enable_gqa=True),
}

test_convolutions = checked(CONVOLUTIONS)
test_products = checked(PRODUCTS)
test_attention = checked(ATTENTION)


def test_a_product_with_each_size_zero():
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    empty = [(randn(m, k), randn(k, n)) for m, k, n in [(0, 5, 7), (3, 0, 7), (3, 5, 0)]]
    case(
        lambda x, y: x @ y + 1, randn(9, 13), randn(13, 8), dynamic=(free, free), also=empty
    ).check()
