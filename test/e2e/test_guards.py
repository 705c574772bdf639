"""What export assumed about sizes is checked at every call, also after a trip through a file."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, randn
from torch.export import Dim

import torchloom

ANY, N, RANGED = Dim.DYNAMIC, Dim("n"), Dim("ranged", min=4, max=9)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def apart(x, y):
    return x * 2, -y


def checking(x, y):
    torch._check(len(y.shape) + x.shape[0] < 2 * y.shape[0])
    return apart(x, y)


# The function, its inputs' dynamic sizes, lengths that it takes, and lengths that it refuses.
GUARDS = {
    "range": (apart, (RANGED, ANY), [(6, 3), (4, 1), (9, 0)], [(3, 3), (10, 3)]),
    "equality": (apart, (N, N), [(6, 6), (1, 1)], [(6, 7), (7, 6)]),
    "derived": (apart, (2 * N + 1, N), [(7, 3), (11, 5)], [(8, 3), (7, 4)]),
    "multiple": (apart, (3 * N, ANY), [(9, 3), (30, 4)], [(10, 3)]),
    "inferred_equality": (torch.add, (ANY, ANY), [(6, 6), (9, 9)], [(6, 7)]),
    "split": (lambda x, y: x.split(4), (ANY, ANY), [(10, 3), (11, 3), (12, 3)], [(8, 3), (13, 3)]),
    "branch": (
        lambda x, y: x if x.shape[0] > y.shape[0] else y,
        (ANY, ANY),
        [(6, 3), (9, 8)],
        [(3, 6), (4, 4)],
    ),
    "branch_on_range": (
        lambda x, y: x if x.shape[0] > 4 else y,
        (ANY, ANY),
        [(6, 3), (5, 8)],
        [(4, 6), (1, 4)],
    ),
    "branch_on_parity": (
        lambda x, y: -x if x.shape[0] % 2 else y,
        (ANY, ANY),
        [(5, 3), (9, 8)],
        [(4, 4)],
    ),
    "check": (checking, (ANY, ANY), [(4, 5), (2, 2)], [(9, 5)]),
    "reshape": (lambda x, y: (x.view(-1, 3), y), (ANY, ANY), [(6, 3), (3, 2), (12, 2)], [(7, 3)]),
    "decomposed": (
        lambda x, y: (x + 1)[:2].relu_() if x.shape[0] > 4 else y,
        (ANY, ANY),
        [(6, 3), (9, 2)],
        [(4, 3)],
    ),
}
BRANCHES = ("branch", "branch_on_range", "branch_on_parity", "decomposed")  # A file has one side.


def inputs(lengths):
    return randn(lengths[0]), randn(lengths[1], seed=1)


@pytest.mark.parametrize("source", ["function", "file"])
@pytest.mark.parametrize("name", GUARDS)
def test_guards(name, source, tmp_path):
    function, sizes, accepted, refused = GUARDS[name]
    example, dynamic = inputs(accepted[0]), [{0: size} for size in sizes]
    if source == "function":
        if name in BRANCHES:
            accepted, refused = accepted + refused, []
        program = torchloom.compile(function, example, dynamic_shapes=dynamic)
    else:
        keywords = {"y": example[1]}
        model = torch.export.export(Model(function), example[:1], keywords, dynamic_shapes=dynamic)
        torch.export.save(model, tmp_path / "model.pt2")
        program = torchloom.compile(tmp_path / "model.pt2", backend="interpreter")
    for lengths in accepted:
        assert_same(program(*inputs(lengths)), function(*inputs(lengths)))
    for lengths in refused:
        with pytest.raises(torchloom.InputError, match=rf"called with .*\[{lengths[0]}\]"):
            program(*inputs(lengths))


def size_from_tensor(x, size):
    height, width = size.tolist()
    torch._check(height > 0)
    torch._check(width > 0)
    return F.interpolate(x, (height, width), mode="bilinear")


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_sizes_from_data_are_checked(backend):
    x, size = randn(1, 2, 5, 6), torch.tensor([3, 10])
    program = torchloom.compile(size_from_tensor, (x, torch.tensor([8, 3])), backend=backend)
    assert_same(program(x, size), size_from_tensor(x, size))
    with pytest.raises(torchloom.InputError):
        program(x, -size)


def test_a_branch_on_a_size_of_one_is_checked():
    program = torchloom.compile(
        lambda x: x[0] if x.shape[0] == 1 else -x, randn(3), dynamic_shapes=[{0: ANY}]
    )
    assert_same(program(randn(5)), -randn(5))
    with pytest.raises(torchloom.InputError, match="!= 1"):
        program(randn(1))


def test_an_example_may_have_a_dynamic_size_of_one():
    program = torchloom.compile(
        lambda x: F.avg_pool2d(x, 2), randn(1, 2, 4, 4), dynamic_shapes=[{0: N}]
    )
    assert_same(program(randn(3, 2, 4, 4)), F.avg_pool2d(randn(3, 2, 4, 4), 2))
