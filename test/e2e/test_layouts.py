"""Results lie in memory as eager's do, where export's fake tensors would have them otherwise."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, case, channels_last, checked, randn
from torchvision.transforms.v2.functional import pad, resized_crop

IMAGE, VOLUME = channels_last(randn(2, 4, 6, 5)), channels_last(randn(2, 4, 3, 6, 5))
CLIP = randn(3, 6, 5, 4).movedim(-1, 0)


def laid_out(function, x, *others):
    """With `others`, the height and the width are dynamic."""
    sizes = {"dynamic": (ANY_SIZE,), "also": [(y,) for y in others]} if others else {}
    return case(function, x, backends=("native",), **sizes)


def doubled(x, mode="nearest"):
    return F.interpolate(x, scale_factor=2, mode=mode)


def pooled_volumes(x):
    return F.max_pool3d(x, 2), F.max_pool3d(x, 2, ceil_mode=True, return_indices=True)


def padded_volumes(x):
    return [F.pad(x, (1, 0, 0, 1, 1, 1), mode) for mode in ("reflect", "replicate", "circular")]


def on_planes(x):
    return (
        doubled(x, "bilinear"),
        F.max_pool2d(x, 3, 1, 1),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.adaptive_avg_pool2d(x, 3),
        F.pad(x, (1, 1, 1, 1)),
        F.pixel_shuffle(x, 2),
    )


def by_aten_names(x):
    return (
        torch.constant_pad_nd(x, (1, 1), 2.0),
        torch.ops.aten.replication_pad2d(x, (1, 1, 1, 1)),
        torch.ops.aten._adaptive_avg_pool2d(x, (2, 2)),
        torch.channel_shuffle(x, 2),
    )


def moved_by(n, x):
    return F.pad(x, (n, n)), x.roll(n, 2)


def padded_after_views(x):
    return [F.pad(y, (1, 1)) for y in (x, x.reshape(-1, *x.shape[1:]), x.view_as(x))]


LAYOUTS = {
    "unbatched_volume": laid_out(pooled_volumes, CLIP),
    "unbatched_volume_any_size": laid_out(pooled_volumes, CLIP, randn(3, 7, 4, 4).movedim(-1, 0)),
    "unbatched_volume_with_gaps": laid_out(pooled_volumes, CLIP[..., 1:]),
    "padded_volume": laid_out(padded_volumes, VOLUME),
    "padded_unbatched_volume": laid_out(padded_volumes, IMAGE),
    "resized_line": laid_out(doubled, randn(4, 5, 3).movedim(-1, 0)),
    "unfolded_pixels": laid_out(lambda x: F.unfold(x, 1), CLIP),
    "cropped_any_size": laid_out(on_planes, IMAGE[..., 1:, 1:], IMAGE),
    "cropped_row_any_size": laid_out(on_planes, IMAGE[..., :1, 1:], IMAGE),
    "pixel_any_size": laid_out(
        doubled, IMAGE[..., :1, :1].clone(memory_format=torch.channels_last), IMAGE
    ),
    "one_pixel_result_any_size": laid_out(
        lambda x: F.avg_pool2d(x, 4), IMAGE, channels_last(randn(2, 4, 9, 8))
    ),
    "one_channel_keeps_its_stride": laid_out(
        lambda x: torch.cat([doubled(x[:, :1]), doubled(x)], 1), IMAGE
    ),
    "rolled": laid_out(lambda x: [x.roll(1, 2), x.roll((1, 2), (2, 0)), x.roll(7)], IMAGE),
    "by_a_numpy_integer": laid_out(lambda x: moved_by(np.int64(2), x), IMAGE),
    "by_a_tensor": laid_out(lambda x: moved_by(torch.tensor(2), x), IMAGE),
    "by_keyword": laid_out(lambda x: torch.roll(input=x, shifts=1, dims=2), IMAGE),
    "aten_op": laid_out(lambda x: torch.ops.aten.max_pool3d.default(x, [2, 2, 2]), CLIP),
    "aten_names_any_size": laid_out(by_aten_names, IMAGE[..., 1:, 1:], IMAGE),
    "aten_padded_volume": laid_out(lambda x: torch.ops.aten.reflection_pad3d(x, [1] * 6), VOLUME),
    "viewed_batch_of_one": laid_out(padded_after_views, IMAGE[:1]),
    "viewed_batch_of_one_any_size": laid_out(padded_after_views, IMAGE[:1], IMAGE[1:]),
    "viewed_row": laid_out(
        lambda x: [resized_crop(y, 1, 1, 1, 3, [5, 6]) for y in (x, x[:1])], IMAGE, IMAGE * 2
    ),
    "mirrored_any_size": laid_out(
        lambda x: [pad(y, [1, 2], 0, "symmetric") for y in (x, x[0])], IMAGE, IMAGE[..., 1:]
    ),
    "joined_any_size": laid_out(
        lambda x: torch.cat([x[..., 2:], x[..., :2]], -1), IMAGE, channels_last(randn(2, 4, 3, 8))
    ),
    "viewed_afterwards": laid_out(lambda x: F.max_pool3d(x, 2).movedim(0, -1).view(-1), CLIP),
}
if torch.__version__ < "2.14":  # Export takes the size of such a slice to depend on data.
    del LAYOUTS["joined_any_size"]

test_layouts = checked(LAYOUTS)


@pytest.mark.parametrize("step", [lambda x: x + 3, torch.neg, lambda x: x * x.mean(), torch.clone])
@pytest.mark.parametrize("dynamic", [None, (ANY_SIZE,)])
def test_a_decoded_image_with_a_batch_in_front(step, dynamic):
    def function(x):
        return torch.cat([step(x)] * 2, 2), F.pad(step(x), (1, 1))

    x = randn(6, 8, 3).permute(2, 0, 1)[None]
    case(function, x, dynamic=dynamic, backends=("interpreter",)).check()
