"""ONNX's Resize, Upsample, GridSample and AffineGrid."""

from itertools import product
from random import Random

import numpy as np
import pytest
from onnx_harness import assert_close, check, compiled, onnx_runtime, parsed, random, run
from onnx_trials import Node, pixels, seeds

import torchloom

BACKENDS = ("native", "interpreter")
CROP = "tf_crop_and_resize"
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
COORDINATES += ["asymmetric", CROP]


def floats(*numbers):
    return np.array(numbers, np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def resize(x, *, roi=None, scales=None, sizes=None, at="half_pixel", fed=False, **attributes):
    attributes["coordinate_transformation_mode"] = at
    return Node("Resize", [x, roi, scales, sizes], attributes, fed=fed)


def any_resize(r):
    shape = [r.choice([1, 2, 3, 4, 5, 8, 9, 17, 33]) for _ in range(r.choice([1, 2, 3, 4, 4, 4]))]
    shape[r.randrange(len(shape))] *= r.choice([1, 1, 9])
    axes = r.sample(range(len(shape)), r.randint(1, min(len(shape), 3)))
    options = {"mode": r.choice(["nearest", "linear", "cubic"]), "at": r.choice(COORDINATES)}
    dtypes = [np.float32] * 4 + [np.float64, np.float16, np.uint8, np.int8, np.int32, np.int64]
    if options["mode"] == "nearest":
        roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
        options["nearest_mode"] = r.choice(roundings)
    else:
        options |= {"antialias": r.randint(0, 1), "exclude_outside": r.randint(0, 1)}
        options["cubic_coeff_a"] = r.choice([-0.75, -0.5, -1.0])
    dims = axes if r.random() < 0.6 else range(len(shape))
    if dims is axes:
        options["axes"] = [axis - r.choice([0, len(shape)]) for axis in axes]

    def each(draw, otherwise):
        return [draw(shape[dim]) if dim in axes else otherwise(shape[dim]) for dim in dims]

    if r.random() < 0.5:
        usual = [0.25, 0.5, 2, 2, 4, 3, 1.5, r.uniform(0.1, 1), r.uniform(1, 3)]
        options["scales"] = floats(*each(lambda n: max(r.choice(usual), 1.01 / n), lambda _: 1))
    else:
        sizes = each(lambda n: r.choice([1, 2 * n, r.randint(1, n), r.randint(n, 2 * n)]), int)
        options["sizes"] = ints(*sizes)
        if dims is axes:
            policies = ["stretch", "stretch", "not_larger", "not_smaller"]
            options["keep_aspect_ratio_policy"] = r.choice(policies)
    if options["at"] == CROP:  # Sixteenths, because the reference rounds these ends to float32.
        ends = [each(lambda _: r.randint(-3, 19) / 16, lambda _, end=end: end) for end in (0, 1)]
        options |= {"roi": floats(*ends[0], *ends[1]), "extrapolation_value": 7.0}
    node = resize(
        pixels(shape, r.choice(dtypes)), fed=len(dims) < 3 and r.random() < 0.3, **options
    )
    node.symbolic = r.choice([(), (), tuple(axes[:2]), (0,)])
    return node


def assert_rounded_alike(node, actual):
    """An integer may round either way only if the exact result is all but a tie."""
    [ours], x = actual, node.inputs[0]
    if x.dtype.kind == "f":
        return assert_close(actual, node.reference())
    node.inputs = [x.astype(np.float64), *node.inputs[1:]]
    exact = node.reference()[0].clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    node.inputs[0] = x
    assert (ours.dtype, ours.shape) == (x.dtype, exact.shape)
    assert np.abs(ours - exact).max(initial=0) <= 0.5 + 2e-4


@pytest.mark.parametrize("seed", seeds(8))
def test_random_resizes_equal_the_reference(seed):
    print(node := any_resize(Random(seed)))
    assert_rounded_alike(node, node.ours(BACKENDS[seed % 3 == 0]))


IMAGE, NHWC = random(2, 3, 11, 14), random(1, 9, 13, 8)
AS_ONNX_RUNTIME = {
    "opset_10_nearest": Node("Resize", [IMAGE, floats(1, 1, 0.6, 1.7)], opset=10),
    "opset_10_linear": Node("Resize", [IMAGE, floats(1, 1, 0.6, 2)], {"mode": "linear"}, opset=10),
    "opset_11_empty_inputs": Node(
        "Resize",
        [IMAGE, floats(), floats(), ints(2, 3, 20, 8)],
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"},
        opset=11,
    ),
    "opset_10_scale_from_sizes": Node(
        "Resize", [random(1, 6), floats(1, 5 / 6)], opset=10, fed=True
    ),
    "upsample_7": Node("Upsample", [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5]}, opset=7),
    "upsample_9": Node("Upsample", [IMAGE, floats(1, 1, 3, 2)], {"mode": "linear"}, opset=9),
    "channels_last": resize(NHWC, scales=floats(1, 2.5, 0.5, 1), mode="linear"),
    "channels_last_nearest": resize(NHWC, scales=floats(1, 2, 2, 1)),
    "antialias": resize(IMAGE, sizes=ints(2, 3, 4, 5), mode="cubic", antialias=1),
    "backward_crop": resize(
        IMAGE,
        roi=floats(0, 0, 0.9, 1.2, 1, 1, 0.1, -0.1),
        sizes=ints(2, 3, 6, 9),
        mode="linear",
        at=CROP,
        extrapolation_value=5.0,
    ),
    "affine_grid": Node("AffineGrid", [random(2, 3, 4), ints(2, 1, 3, 4, 5)], fed=True),
    # Beyond the border the reference jumps to the edge pixel, unlike ONNX Runtime and PyTorch.
    "cubic_border": Node(
        "GridSample", [IMAGE, random(2, 5, 9, 2)], {"mode": "cubic", "padding_mode": "border"}
    ),
    "reflected_ties": Node(
        "GridSample",
        [random(1, 2, 4, 4), np.arange(-12, 12, dtype=np.float32).reshape(1, 3, 4, 2) / 4],
        {"mode": "nearest", "padding_mode": "reflection"},
    ),
    "opset_16_names": Node("GridSample", [IMAGE, random(2, 5, 9, 2)], {"mode": "bicubic"}, 16),
}


@pytest.mark.parametrize("name", AS_ONNX_RUNTIME)
def test_equals_onnx_runtime(name):
    node = AS_ONNX_RUNTIME[name]
    assert_close(node.ours(), onnx_runtime(node.model(), node.arguments))


def test_one_program_takes_any_image_and_size():
    model = parsed("""(float[N,3,H,W] x, int64[2] s) => (y) {
        y = Resize<mode="linear", antialias=1, axes=[2, 3]>(x, , , s) }""")
    shapes = [((1, 3, 40, 50), (7, 9)), ((2, 3, 5, 6), (5, 33)), ((1, 3, 9, 1), (2, 2))]
    program = check(model, *([random(*shape), ints(*size)] for shape, size in shapes))
    assert program(IMAGE, ints(0, 4)).shape == (2, 3, 0, 4)
    for x, size, message in [(IMAGE, (-1, 4), "at least 0"), (IMAGE[..., :0], (4, 4), "is empty")]:
        with pytest.raises(torchloom.InputError, match=message):
            program(x, ints(*size))


def test_a_pixel_on_a_tie_is_chosen_exactly():
    model = parsed("""(int32[W] x, int64[1] s) => (y) {
        y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x,,,s) }""")
    program = compiled(model)
    for before, after in product(range(1, 60), repeat=2):
        chosen = program(np.arange(before, dtype=np.int32), ints(after))
        assert chosen.tolist() == [n * before // after for n in range(after)]


@pytest.mark.parametrize(("declared", "size"), [("y", 6), ("float[6] y", 6), ("float[7] y", 7)])
def test_a_declared_size_settles_a_product_that_float32_rounds_up(declared, size):
    model = parsed(f"(float[10] x) => ({declared}) {{ y = Resize(x, , s) }}", s=floats(0.7))
    assert compiled(model)(random(10)).shape == (size,)


def test_scales_are_checked_and_one_changes_nothing():
    node = resize(x := random(3, 6), scales=floats(1, 1), mode="cubic", fed=True)
    program = compiled(node.model())
    x[1, 2], x[2, 4] = np.inf, np.nan
    np.testing.assert_array_equal(program(x, floats(1, 1)), x)
    for scale in (0, -2, np.nan, np.inf, 1e30):
        with pytest.raises(torchloom.InputError):
            program(x, floats(1, scale))


def test_integers_round_to_even_and_saturate():
    node = resize(np.array([0, 2, 4, 255, 255, 0], np.uint8), scales=floats(2), mode="linear")
    assert node.ours()[0][:5].tolist() == [0, 0, 2, 2, 4]
    node.attributes["mode"] = "cubic"
    assert_close(node.ours(), node.reference())


@pytest.mark.parametrize("x", [IMAGE > 0, pixels(IMAGE.shape, np.int64) + 2**60], ids=["b", "i"])
def test_nearest_copies_any_type(x):
    [y] = resize(x, scales=floats(1, 1, 3, 3)).ours()
    assert_close([y], [x.repeat(3, 2).repeat(3, 3)])


REFUSED = {
    "exactly one of scales and sizes": resize(IMAGE),
    "scales must have 4 entries": resize(IMAGE, scales=floats(2, 2)),
    "scales must be positive": resize(IMAGE, scales=floats(1, 1, -2, 2)),
    "axes must differ": resize(IMAGE, sizes=ints(2, 2), axes=[3, -1]),
    "needs roi": resize(IMAGE, sizes=ints(2), axes=[3], at=CROP),
    "roi must have 2 entries": resize(IMAGE, roi=floats(0), sizes=ints(2), axes=[3], at=CROP),
    "roi must be finite": resize(IMAGE, roi=floats(0, np.nan), sizes=ints(2), axes=[3], at=CROP),
    "antialias does not apply": resize(IMAGE, sizes=ints(2), axes=[3], antialias=1),
    "'not_larger' needs sizes": resize(
        IMAGE, scales=floats(2), axes=[3], keep_aspect_ratio_policy="not_larger"
    ),
    "mode = 'area'": resize(IMAGE, sizes=ints(2), axes=[3], mode="area"),
    "grid must have shape": Node("GridSample", [IMAGE, random(2, 4, 4, 3)], {"mode": "nearest"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_nodes_are_refused(message):
    with pytest.raises(torchloom.CompileError, match=message):
        REFUSED[message].ours()


@pytest.mark.parametrize("seed", seeds(4))
def test_random_grid_samples_equal_the_reference(seed):
    r = Random(seed)
    rank, mode = r.randint(1, 3), r.choice(["linear", "nearest", "cubic"])
    paddings = ["zeros", "reflection", *["border"] * (mode != "cubic")]
    options = {"mode": mode, "padding_mode": r.choice(paddings), "align_corners": r.randint(0, 1)}
    # The reference holds its cubic and linear weights in the pixels' type.
    dtype = r.choice([np.float32, np.float64, *[np.uint8, np.int64] * (mode == "nearest")])
    x = pixels([2, 2, *(r.randint(2, 5) for _ in range(rank))], dtype)
    grid = random(2, *(r.randint(1, 3) for _ in range(rank - 1)), 9, rank, seed=seed)
    print(node := Node("GridSample", [x, grid], options, symbolic=r.choice([(), (0, 2)]), fed=True))
    assert_close(node.ours(BACKENDS[seed % 3 == 0]), node.reference())


def test_sampled_integers_are_rounded():
    x, grid = pixels([1, 2, 5, 6], np.uint8), random(1, 4, 9, 2)
    node = Node("GridSample", [x, grid], {"mode": "cubic"})
    assert_rounded_alike(node, run(compiled(node.model()), [x]))
