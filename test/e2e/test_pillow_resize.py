"""`torchloom.pillow_resize` is the core of Pillow's `Image.resize`, bit for bit."""

import math
import random

import numpy as np
import PIL
import pytest
import torch
from harness import channels_last, integers
from PIL import Image

import torchloom
from torchloom.base.collector import collector_paused
from torchloom.compiler import build_program
from torchloom.dialects.targets import set_target
from torchloom.driver import pipelines
from torchloom.frontend.mlir.parser import parse_text
from torchloom.shape_lib.rules.pillow import FILTERS

pytestmark = pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 13, reason="Pillow chooses the order of its passes from 13"
)

INTERLEAVED = "{torchloom.order = array<i64: 0, 2, 3, 1>}"
NUMBERS = dict.fromkeys(("h", "w"), "int") | dict.fromkeys(("l", "u", "r", "b"), "float")

# The input's size, the result's, and the box if it is not everything.
RESIZES = [
    ((75, 100), (51, 68), None),
    ((300, 41), (33, 40), None),  # The height goes first.
    ((40, 30), (20, 20), None),  # It just does not.
    ((41, 30), (20, 20), None),
    ((290, 811), (30, 47), None),
    ((700, 400), (37, 290), None),
    ((13, 17), (300, 420), None),
    ((1, 1), (5, 3), None),
    ((3, 2), (1, 1), None),
    ((900, 2), (7, 9), None),
    ((47, 90), (47, 20), None),  # A pass is skipped.
    ((47, 90), (20, 90), None),
    ((47, 90), (47, 90), None),
    ((47, 90), (30, 40), (7, 5, 47, 35)),  # A crop.
    ((47, 90), (30, 41), (7, 5, 47, 35)),  # Along one axis only, it is filtered.
    ((47, 90), (30, 40), (7.5, 5, 47.5, 35)),
    ((47, 90), (33, 53), (0.1, 3.3, 80.7, 46.9)),
    ((47, 90), (33, 53), (-1e-60, 0, 90.0000001, 47)),  # It is inside in float32.
    ((47, 90), (4, 5), (8, 9.5, 8, 9.5)),
    ((47, 90), (4, 5), (90, 0, 90, 47)),
    ((47, 90), (4, 5), (0, 47, 90, 47)),
]


def text(filter_, shape, layouts=(True, True), numbers=(), crops=False):
    """A function of an image, and of those `NUMBERS` that are not given. It may take a crop."""
    given = dict(zip(NUMBERS, numbers))
    image = f"!torch.vtensor<[{','.join(map(str, shape))}],ui8>"
    result = f"!torch.vtensor<[{shape[0]},{shape[1]},?,?],ui8>"
    kinds = NUMBERS | ({"from": "int", "to": "int"} if crops else {})
    arguments = "".join(f", %{x}: !torch.{kind}" for x, kind in kinds.items() if x not in given)
    lines = [
        *(f"%{x} = torch.constant.int {given[x]}" for x in "hw" if x in given),
        *(f"%{x} = torch.constant.float {given[x]:.17e}" for x in "lurb" if x in given),
        *(f"%n{n} = torch.constant.int {n}" for n in (1, 2, 3)),
        f'%filter = torch.constant.str "{filter_}"',
        "%size = torch.prim.ListConstruct %h, %w : (!torch.int, !torch.int) -> !torch.list<int>",
        "%box = torch.prim.ListConstruct %l, %u, %r, %b"
        f" : ({', '.join(['!torch.float'] * 4)}) -> !torch.list<float>",
        '%y1 = torch.operator "torch.torchloom.pillow_resize"(%x, %size, %filter, %box)'
        f" : ({image}, !torch.list<int>, !torch.str, !torch.list<float>) -> {result}",
        *(
            f"%y{dim} = torch.aten.slice.Tensor %y{dim - 1}, %n{dim}, %from, %to, %n1"
            f" : {result}{', !torch.int' * 4} -> {result}"
            for dim in (2, 3) * crops
        ),
        f"return %y{3 if crops else 1} : {result}",
    ]
    before, after = (INTERLEAVED * is_interleaved for is_interleaved in layouts)
    head = f"func.func @main(%x: {image} {before}{arguments}) -> ({result} {after})"
    return "\n".join([head + " {", *lines, "}"])


def compiled(source, backend="native", target=None, steps=(pipelines.TO_LOOM, pipelines.TO_LOOPS)):
    with collector_paused():
        module = parse_text(source)
        if target:
            set_target(module, target)
        for step in steps:
            pipelines.run(module, step)
            module = parse_text(str(module)) if step == pipelines.TO_LOOM else module
        return build_program(module, None, backend)


def any_size(channels):
    return 1, channels, "?", "?"


def numbers_of(before, after, box):
    return *after, *map(float, box or (0, 0, *before[::-1]))


def by_pillow(filter_, x, height, width, *box):
    mode, size = {1: "L", 3: "RGB", 4: "RGBa"}[x.shape[1]], (x.shape[3], x.shape[2])
    image = Image.frombytes(mode, size, x[0].permute(1, 2, 0).numpy().tobytes())
    core = image.im.resize((width, height), Image.Resampling[filter_.upper()], box)
    pixels = np.frombuffer(image._new(core).tobytes(), np.uint8).reshape(1, height, width, -1)
    return torch.tensor(pixels).permute(0, 3, 1, 2)


def images(channels, size):
    """Noise, edges that overshoot, and smooth shades, whose sums often lie near a tie."""
    noise = integers(1, channels, *size)
    shades = (noise // 128).cumsum(2) + (noise % 2).cumsum(3)
    return noise, noise // 128 * 255, shades.to(torch.uint8)


def check(program, filter_, channels, resizes, is_interleaved=True):
    for before, after, box in resizes:
        numbers = numbers_of(before, after, box)
        for x in images(channels, before):
            actual = program(channels_last(x) if is_interleaved else x, *numbers)
            assert torch.equal(actual, by_pillow(filter_, x, *numbers)), (before, after, box)


def random_resizes(count, longest):
    draw = random.Random(0)
    for _ in range(count):
        before, after = ([draw.randint(1, longest) for _ in range(2)] for _ in range(2))
        (upper, lower), (left, right) = (
            sorted(draw.uniform(0, n) for _ in range(2)) for n in before
        )
        yield before, after, draw.choice([None, (left, upper, right, lower)])


FORMS = {
    "nearest": (3, True, False),
    "box": (1, False, False),
    "bilinear": (3, True, False),
    "hamming": (1, False, False),
    "bicubic": (3, True, True),
    "lanczos": (4, True, True),
    "mks2013": (3, False, True),
    "mks2021": (1, False, False),
}


@pytest.mark.parametrize("filter_", FILTERS)
def test_dynamic(filter_):
    channels, *layouts = FORMS[filter_]
    program = compiled(text(filter_, any_size(channels), layouts))
    check(program, filter_, channels, [*RESIZES, *random_resizes(40, 150)], layouts[0])


@pytest.mark.parametrize("filter_", ["lanczos", "hamming"])
def test_the_loops_of_a_gpu(filter_):
    channels, *layouts = FORMS[filter_]
    program = compiled(text(filter_, any_size(channels), layouts), "interpreter", "cuda")
    check(program, filter_, channels, [RESIZES[n] for n in (0, 1, 7, 8, 10, 16)], layouts[0])


def test_nearest_adds_up_its_steps():
    """Many of these coordinates would be whole but for the roundings."""
    sizes = [(n, m) for n in (2, 6, 10, 36, 1000) for m in (*range(1, 130), 3003, 70_001)]
    resizes = [((1, before), (1, after), None) for before, after in sizes]
    check(compiled(text("nearest", any_size(1))), "nearest", 1, resizes)


@pytest.mark.parametrize(
    ("filter_", "resize"),
    [
        ("bicubic", 0),
        ("lanczos", 1),
        ("mks2021", 10),
        ("box", 12),
        ("mks2013", 13),
        ("nearest", 16),
    ],
)
def test_static(filter_, resize):
    before, numbers = RESIZES[resize][0], numbers_of(*RESIZES[resize])
    program = compiled(text(filter_, (2, 3, *before), numbers=numbers))
    pair = images(3, before)[:2]
    expected = torch.cat([by_pillow(filter_, x, *numbers) for x in pair])
    assert torch.equal(program(channels_last(torch.cat(pair))), expected)


def test_a_crop_of_a_strided_image_is_resized_and_cropped_in_one_kernel():
    source = text("bicubic", any_size(3), (True, False), crops=True)
    module = parse_text(source)
    pipelines.run(module, pipelines.TO_LOOM, pipelines.TO_KERNELS)
    [resize] = (op for op in module.walk() if op.name == "loom.separable")
    assert resize.parent_op().results[0].get_user_of_unique_use().name == "func.return"
    program = compiled(source)
    for before, after, box in RESIZES:
        x = channels_last(integers(1, 3, before[0] + 3, before[1] + 5))[..., 1:-2, 4:-1]
        numbers = numbers_of(before, after, box)
        expected = by_pillow("bicubic", x, *numbers)
        for start, end in ((3, 18), (1, 290), (0, 1)):
            assert torch.equal(
                program(x, *numbers, start, end), expected[..., start:end, start:end]
            )


@pytest.mark.parametrize("filter_", ["nearest", "lanczos"])
def test_plain_linalg(filter_):
    program = compiled(text(filter_, any_size(3)), "interpreter", steps=[pipelines.TO_LINALG])
    check(program, filter_, 3, [RESIZES[n] for n in (2, 3, 7, 13, 16, 19)])


@pytest.mark.parametrize("target", ["x86-64-v4", "cuda"])
def test_interpreted_loops(target):
    program = compiled(text("bicubic", any_size(3)), "interpreter", target)
    resizes = [((9, 12), (7, 8), None), ((14, 6), (3, 5), None), ((5, 40), (4, 3), (1, 1.5, 39, 5))]
    check(program, "bicubic", 3, resizes)


INVALID = [
    ((0, 5, 0.0, 0.0, 9.0, 7.0), "size must be at least 1"),
    ((4, 5, -0.1, 0.0, 9.0, 7.0), "must be inside the input"),
    ((4, 5, 0.0, 0.0, 9.0, 7.001), "must be inside the input"),
    ((4, 5, 0.0, 0.0, 1e300, 7.0), "must be inside the input"),
    ((4, 5, 5.0, 0.0, 4.9, 7.0), "must not end before it starts"),
]


def test_what_pillow_refuses_is_refused():
    x, program = integers(1, 1, 7, 9), compiled(text("bilinear", any_size(1)))
    for numbers, message in INVALID:
        with pytest.raises(ValueError):
            by_pillow("bilinear", x, *numbers)
        with pytest.raises(torchloom.InputError, match=message):
            program(x, *numbers)
        with pytest.raises(torchloom.CompileError, match=message):
            compiled(text("bilinear", x.shape, numbers=numbers))
    with pytest.raises(torchloom.InputError, match="box"):
        program(x, 4, 5, 0.0, math.nan, 9.0, 7.0)
    with pytest.raises(torchloom.CompileError, match="filter must be one of"):
        compiled(text("cubic", x.shape))
