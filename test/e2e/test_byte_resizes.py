"""Resizes of bytes are eager's bit for bit, by shuffles and by bands, for every width of vector."""

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, case, channels_last, checked, integers

from torchloom.base.collector import collector_paused
from torchloom.base.target import TARGETS, obstacle_to_running
from torchloom.compiler import build_program
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.driver.compilation import import_entry

# They grow, shrink a little and shrink much. Some rows are shorter than any vector.
SIZES = [(30, 41), (47, 90), (150, 301), (3, 2), (1, 17), (64, 1), (9, 1700)]


def resize(mode, antialias, size=(33, 53)):
    return lambda x: F.interpolate(x, size, mode=mode, antialias=antialias)


def image(channels, size, is_planar=False):
    x = integers(1, channels, *size)
    return x if is_planar else channels_last(x)


def any_size(function, *options):
    first, *others = ((image(options[0], size, *options[1:]),) for size in SIZES)
    return case(
        function, *first, dynamic=(ANY_SIZE,), also=others, backends=["native"], layout=False
    )


CASES = {
    "rgb": any_size(resize("bicubic", True), 3),
    "rgb_bilinear": any_size(resize("bilinear", False), 3),
    "rgba": any_size(resize("bilinear", True), 4),
    "grey": any_size(resize("bicubic", False), 1),
    "planes": any_size(resize("bilinear", True), 3, True),
    "several_tiles": case(resize("bilinear", True, (300, 700)), image(3, (290, 811))),
    "only_the_width": case(resize("bicubic", True, (47, 20)), image(3, (47, 90))),
    "only_the_height": case(resize("bicubic", True, (20, 90)), image(3, (47, 90))),
    "one_column": case(lambda x: resize("bilinear", False)(x)[..., 5], image(3, (47, 90), True)),
    "one_pixel": case(lambda x: resize("bilinear", True)(x)[..., 5, 5], image(3, (47, 90))),
    "flipped_crop": case(
        lambda x: resize("bilinear", True)(x[..., 3:, 5:].flip(-1)), image(3, (47, 90))
    ),
    "into_planes": case(
        lambda x: (resize("bicubic", True)(x)[..., 2:-1, 4:] / 255).contiguous(),
        image(3, (150, 301)),
    ),
}
test_bytes = checked(CASES)


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize(("channels", "size"), [(3, (47, 90)), (4, (40, 301)), (1, (30, 41))])
def test_every_target(target, channels, size):
    function, x = resize("bicubic", True), image(channels, size)
    with collector_paused():
        module, calling = import_entry(function, (x,), None)
        set_target(module, target)
        pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_LOOPS)
        is_foreign = obstacle_to_running(TARGETS[target].triple, TARGETS[target].features)
        program = build_program(module, calling, "interpreter" if is_foreign else "native")
    for pixels in (x, (x > 127) * torch.tensor(255, dtype=torch.uint8)):  # Edges overshoot.
        assert_same(program(pixels), function(pixels))
