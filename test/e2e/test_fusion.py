import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, case, channels_last, checked, integers, randn, with_holes

import torchloom


def up(x):
    return F.interpolate(x, (21, 45), mode="bilinear")


def as_bytes(mode, size, antialias):
    """What torchvision's first transforms do to a uint8 image."""
    return lambda x: (
        F.interpolate(x.float(), size, mode=mode, antialias=antialias).clamp(0, 255).round().byte()
    )


ONE_KERNEL = {
    "argmax": case(lambda x: up(x).argmax(1), with_holes(randn(2, 5, 6, 11))),
    "argmax_channels_last": case(lambda x: up(x).argmax(1), channels_last(randn(1, 19, 6, 11))),
    "argmax_of_pixels": case(lambda x: up(x).argmax(1), channels_last(randn(1, 3, 6, 11))),
    "grey_after_pool": case(lambda x: F.max_pool2d(x, 3, 2, 1).mean(1), randn(2, 3, 9, 40)),
    "cast_crop_normalize": case(
        lambda x: (up(x.permute(2, 0, 1)[None].float())[..., 2:9, 5:] - 9) / 3, integers(30, 50, 3)
    ),
    "add": case(lambda x, y: up(x) + y, randn(1, 2, 6, 11), randn(1, 2, 21, 45)),
    "weighted_patches": case(
        lambda x, w: F.fold(F.unfold(x, 3, 1, 1, 2) * w, 16, 3, 1, 1, 2),
        randn(1, 4, 16, 16),
        randn(64),
    ),
    "elementwise_diamond": case(lambda x: (x * x.sigmoid()).t() + 1, randn(9, 20)),
}

ROUNDED = {
    f"{mode}_{size}_{antialias}": case(as_bytes(mode, size, antialias), integers(1, 2, 120, 300))
    for mode, size, antialias in [
        ("bilinear", (40, 100), True),
        ("bicubic", (48, 75), True),
        ("bilinear", (80, 200), False),
        ("bicubic", (160, 200), False),
    ]
}
ROUNDED["any_size"] = case(
    as_bytes("bilinear", (40, 50), True),
    integers(1, 2, 50, 60),
    dynamic=(ANY_SIZE,),
    also=[(integers(1, 2, 240, 300),)],
)

test_fused = checked(ONE_KERNEL)
test_ties_round_as_in_eager = checked(ROUNDED)


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_nothing_in_between_reaches_memory(name):
    text = torchloom.lower(ONE_KERNEL[name].function, ONE_KERNEL[name].inputs, to="loops")
    assert text.count("func.call") == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda x: torch.cat([x[..., :8].sin(), x[..., 8:].cos()], -1) * x,
        lambda x: F.pad(x[..., 1:-1], (1, 1)) + x,
        lambda x: F.fold(F.unfold(x, 3, 1, 1, 2), 16, 3, 1, 1, 2),
    ],
)
def test_a_chain_is_cut_where_each_step_would_multiply_the_work(step):
    text = torchloom.lower(lambda x: step(step(step(x))), randn(1, 2, 16, 16), to="loops")
    assert text.count("func.call") == 3


def standardized(x):
    return x - x.mean(1, keepdim=True)


@pytest.mark.parametrize(
    ("shared", "kernels"),
    [
        (lambda x, y: (x * 2 + 1).relu(), 2),
        (lambda x, y: x.exp(), 3),
        (lambda x, y: 1 / x, 3),
        (lambda x, y: x + y, 3),
        (lambda x, y: x[:, ::2] + 1, 3),
    ],
)
def test_a_value_of_two_kernels_is_repeated_if_it_is_cheap_and_adds_no_loads(shared, kernels):
    function, inputs = lambda x, y: standardized(shared(x, y)), (randn(9, 40), randn(9, 40) + 1)
    assert torchloom.lower(function, inputs, to="loops").count("func.call") == kernels
    assert_same(torchloom.compile(function, inputs)(*inputs), function(*inputs))


def test_an_activation_is_applied_by_the_layer_before_it():
    """The layer after it copies parts of its input several times."""
    model = torch.nn.Sequential(torch.nn.Linear(9, 20), torch.nn.Tanh(), torch.nn.Linear(20, 5))
    kernels = torchloom.lower(model, randn(2, 7, 9), to="loops").split("func.func")[2:]
    assert ["math.copysign" in kernel for kernel in kernels] == [True, False]


def test_weights_that_grow_by_packing_are_not_packed_in_each_call():
    text = torchloom.lower(torch.nn.Linear(1100, 1000), randn(1, 1100), to="llvm")
    entry = text.partition("define void @main(")[2].partition("\n}")[0]
    assert "convolution" in entry
    assert "pointwise" not in entry


def test_pieces_are_computed_inside_their_concatenation():
    text = torchloom.lower(lambda x: torch.cat([up(x), up(-x)], 1), randn(2, 2, 6, 11), to="loops")
    assert (text.count("func.call"), text.count("memref.view")) == (2, 0)


def test_a_piece_is_not_written_before_the_sizes_of_the_others_are_checked(tmp_path):
    def model(x, y):
        return torch.cat([F.avg_pool1d(x, 2), F.avg_pool1d(y, 9, 1)], 2)

    text = torchloom.lower(
        model,
        (randn(1, 2, 8), randn(1, 2, 12)),
        to="torch",
        dynamic_shapes=(None, {2: ANY_SIZE[2]}),
    )
    # Without export's own range check, as in text from elsewhere.
    lines = (line for line in text.splitlines() if "runtime.assert" not in line)
    (path := tmp_path / "m.mlir").write_text("\n".join(lines))
    with pytest.raises(torchloom.InputError, match="does not fit"):
        torchloom.compile(path, backend="interpreter")(randn(1, 2, 8), randn(1, 2, 5))
