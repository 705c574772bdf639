"""A call gets eager's answer or is refused, and a program says what it assumes."""

import math
import operator
import pickle
import runpy
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, KNOWN_SLICES, assert_same, channels_last, randn, since
from torch import nn
from torch.export import Dim
from torchvision.transforms import v2

import torchloom

BATCH, ALL = {0: Dim.DYNAMIC}, dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
WEIGHT = randn(3, 3, 3, 3)
pytestmark = pytest.mark.filterwarnings("ignore:.*can hardly vary")


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def compiled(model, x, axes):
    return torchloom.compile(model, (x,), dynamic_shapes=(axes,), backend="interpreter")


def images(size):
    return randn(size[0], 3, *size[1:])


def assert_verdicts(program, function, accepted, refused, make=images):
    for size in accepted:
        assert_same(program(make(size)), function(make(size)), layout=False)
    for size in refused:
        with pytest.raises(torchloom.InputError):
            program(make(size))


def letterbox(x):
    height, width = x.shape[2:]
    return x.new_zeros(round(height * min(32 / height, 32 / width)))


def expanded_unless_single(x):
    """As torchvision's warps treat their grid."""
    grid = torch.linspace(-1, 1, 12).view(1, 2, 3, 2)
    if x.shape[0] > 1:
        grid = grid.expand(x.shape[0], -1, -1, -1)
    return F.grid_sample(x, grid, align_corners=False)


def after_a_convolution(x):
    y = F.conv2d(x, WEIGHT).relu_()
    return y + 1 if y.shape[2] > 1 else y - 1


def written_through_a_copy(x):
    y = (x + 1).mT
    y.flatten(2).add_(1)
    return y


def written_through_a_view(x):
    y = F.avg_pool2d(x, 2)
    y[..., 1:].flatten(2).add_(3)  # a view while one column is left
    return y


def written_in_part(x):
    y = x + 1
    y[:, 0] *= 2
    return y.contiguous(memory_format=torch.channels_last)


# The function, the sizes that it takes, the first being the example's, and sizes that it refuses.
BRANCHES = {
    "float_comparison": (
        lambda x: x if 32 / x.shape[2] > 32 / x.shape[3] else -x,
        [(1, 4, 6), (2, 3, 9), (1, 6, 4)],
        [(1, 0, 4)],
    ),
    "least_of_floats": (letterbox, [(1, 4, 6), (1, 6, 4), (2, 3, 9)], [(1, 0, 4)]),
    "extremes_of_floats": (
        lambda x: x * min(4 / x.shape[2], 4 / x.shape[3], 1.0) * max([x.shape[2] / 5, 0.5]),
        [(1, 5, 7), (1, 7, 5), (1, 2, 3), (1, 6, 6)],
        [(1, 0, 4)],
    ),
    "least_may_be_an_int": (
        lambda x: x.int() * min(4 / x.shape[2], 1),
        [(1, 5, 7), (1, 9, 2)],
        [(1, 3, 3)],
    ),
    "expanded_unless_single": (expanded_unless_single, [(2, 3, 4), (1, 5, 2), (3, 1, 1)], []),
    "other_expansion": (
        lambda x: x.sum(0).expand(x.size(0) + 1, -1, -1, -1) if x.size(0) > 1 else x.sum(0)[None],
        [(2, 3, 4), (1, 3, 4)],
        [],
    ),
    "other_constant_if_single": (
        lambda x: x * torch.tensor([2.0 if x.size(0) > 1 else 3.0]),
        [(2, 3, 4), (1, 3, 4)],
        [],
    ),
    "other_factor_if_single": (
        lambda x: x * (2 if x.size(0) > 1 else 3),
        [(2, 3, 4), (1, 3, 4)],
        [],
    ),
    "same_factor_if_single": (
        lambda x: x * (x.size(0) if x.size(0) > 1 else 1),
        [(2, 3, 4), (1, 2, 5)],
        [],
    ),
    "further_branch_if_single": (
        lambda x: x + 1 if x.size(0) > 1 or x.shape[2] < 5 else x - 1,
        [(2, 3, 4), (2, 7, 4), (1, 4, 4), (1, 7, 4)],
        [],
    ),
    "raises_if_single": (
        lambda x: x + 1 if x.size(0) > 1 else (x[1], x + 1)[1],
        [(2, 3, 4)],
        [(1, 3, 4)],
    ),
    "size_after_squeeze": (lambda x: x * x.squeeze(0).shape[-1], [(2, 3, 4), (1, 5, 6)], []),
    "slice_of_nothing": (lambda x: x[1:] * 2, [(3, 2, 2), (1, 2, 2), (0, 4, 5)], []),
    "float_rounding": (
        lambda x: x if (x.shape[2] * 0.1) * 3 <= 0.9 else -x,  # Regrouped, it holds for 3.
        [(1, 2, 2), (1, 1, 2), (1, 3, 2)],
        [],
    ),
    "ceiling": (
        lambda x: x if math.ceil(x.shape[2] / 4) == 2 else -x,
        [(1, 5, 2), (1, 8, 2), (1, 4, 2), (1, 9, 2)],
        [],
    ),
    "empty": (lambda x: x.mean() if x.numel() else x.new_zeros(()), [(2, 2, 2), (0, 2, 2)], []),
    "least_of_one": (lambda x: x.new_ones(min(x.shape[0], 1)), [(2, 2, 2), (1, 2, 2)], [(0, 2, 2)]),
    "divisor": (lambda x: x.new_ones(x.shape[0] // x.shape[0]), [(2, 2, 2)], [(0, 2, 2)]),
    "asked_by_an_op_before": (after_a_convolution, [(1, 5, 5), (1, 4, 3), (1, 3, 5)], []),
    "rank": (lambda x: x + x.squeeze().dim(), [(2, 3, 3), (4, 2, 2)], [(1, 3, 3)]),
    "size_of_a_slice": (
        lambda x: x.new_ones(2) * x[1:].shape[0],
        [(3, 2, 2), (1, 2, 2)],
        [(0, 2, 2)],
    ),
    "view_or_copy": (written_through_a_copy, [(2, 3, 4), (1, 2, 2), (0, 1, 2)], [(2, 1, 4)]),
    "view_of_a_column": (written_through_a_view, [(2, 8, 5)], [(2, 8, 6)]),
    "only_layouts": (written_in_part, [(2, 3, 4), (1, 1, 1), (0, 3, 1), (2, 0, 3)], []),
    "writes_to_unbound_planes": (
        lambda x: v2.functional.adjust_hue(x.sigmoid(), 0.1),
        [(2, 3, 4), (1, 5, 7)],
        [],
    ),
    "broadcast_slice": (lambda x: x * x[:1], [(2, 3, 4), (1, 1, 1)], []),
    "broadcast_last_row": (lambda x: (y := x[1:]) / y[-1:], [(3, 3, 4), (2, 1, 1), (5, 2, 2)], []),
    "broadcast_rest": (lambda x: x + x[2:], [(3, 2, 2), (3, 4, 5)], [(4, 2, 2)]),
    "expanded_slice": (lambda x: x[1:2].expand(x.shape) + 1, [(3, 2, 2), (2, 4, 5)], [(1, 2, 2)]),
    "shortcut_for_nothing": (v2.Resize((4, 5)), [(2, 3, 4), (0, 6, 7), (1, 1, 1)], []),
}


WITH_SLICES = {"view_of_a_column", "broadcast_last_row", "broadcast_rest", "expanded_slice"}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[KNOWN_SLICES] * (x in WITH_SLICES)) for x in BRANCHES]
)
def test_branches(name):
    function, accepted, refused = BRANCHES[name]
    if name == "slice_of_nothing" and torch.__version__ < "2.12":  # It records a size of n - 1.
        accepted, refused = accepted[:-1], accepted[-1:]
    assert_verdicts(compiled(function, images(accepted[0]), ALL), function, accepted, refused)


class TwoTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.w = torch.ones(3), torch.zeros(3)

    def forward(self, x):
        return x * (self.W if x.size(0) == 1 else self.w)


def under_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x + 1 if x.size(0) == 1 else x * 2


def asserting(x):
    if x.size(0) == 1:
        torch._assert_async((x > 100).all())
    return x + 1


@pytest.mark.parametrize(
    "model",
    [
        TwoTables(),
        under_autocast,
        lambda x: x / torch.tensor(-0.0 if x.size(0) == 1 else 0.0),
        lambda x: x.double() + x.size(0) * (0.3 if x.size(0) == 1 else 0.30000000000000004),
    ],
)
def test_a_shortcut_that_differs_only_a_little_is_kept_apart(model):
    program = compiled(model, randn(4, 3), BATCH)
    for x in (randn(2, 3), randn(1, 3)):
        assert_same(program(x), model(x), exact=True)


def test_a_shortcut_keeps_its_assertion():
    program = compiled(asserting, randn(4, 3), BATCH)
    assert_verdicts(program, asserting, [(2, 3)], [(1, 3)], lambda size: randn(*size))


def test_the_order_of_a_dict_counts_under_autocast():
    def function(pair):
        with torch.autocast("cpu", enabled=False):
            a, b = pair["a"] + 1, pair["b"] + 1
            return a - b if next(iter(pair)) == "a" else a * b

    program = torchloom.compile(function, ({"a": randn(2), "b": randn(2)},), backend="interpreter")
    assert program.assumptions == ("list(pair) == ['a', 'b']",)


def test_a_shortcut_for_a_batch_of_one_in_every_argument():
    def function(x, y):
        return x * y.squeeze(0).shape[-1], y.flip(1)

    examples = randn(2, 3), randn(2, 4)
    program = torchloom.compile(function, examples, dynamic_shapes=(BATCH, BATCH))
    for m, n in [(1, 1), (3, 1), (1, 3)]:
        assert_same(program(randn(m, 3), randn(n, 4)), function(randn(m, 3), randn(n, 4)))


def test_a_write_through_what_data_make_a_view_or_a_copy():
    def function(x):
        y = x[x[:, 0] > 0]
        y[:, 1:].flatten().add_(3)  # a view if one row is chosen
        return y

    with pytest.raises(torchloom.CompileError, match="cannot check what the model assumes"):
        torchloom.compile(function, (torch.eye(4),))


def test_a_named_dim_may_be_zero_and_at_least_two():
    def function(x):
        return x if x.shape[0] > 1 and x.numel() else -x

    program = compiled(function, images((3, 2, 2)), {0: Dim("batch", min=2)})
    assert_verdicts(program, function, [(2, 2, 2)], [(1, 2, 2), (0, 2, 2)])


def test_an_example_may_be_empty():
    def function(x):
        return x.sum() if x.numel() else x.new_ones(())

    assert_verdicts(
        compiled(function, images((0, 2, 2)), BATCH), function, [(0, 2, 2), (1, 2, 2)], []
    )


def test_a_model_in_a_folder_named_torch(tmp_path):
    (path := tmp_path / "torch" / "_hub" / "model.py").parent.mkdir(parents=True)
    path.write_text("def f(x):\n    return x + 1 if x.shape[0] > 1 else x - 1\n")
    function = runpy.run_path(str(path))["f"]
    assert_verdicts(
        compiled(function, images((4, 2, 2)), BATCH), function, [(2, 2, 2), (1, 2, 2)], []
    )


def test_the_layout_counts_where_it_decides_what_a_write_does():
    def function(x):
        y = x.clone()
        y.reshape(-1)[::2] = 0
        return y

    program, x = (
        pickle.loads(pickle.dumps(compiled(function, images((2, 3, 4)), None))),
        images((2, 3, 4)),
    )
    assert_same(program(x), function(x))
    assert program.assumptions == ("x lies in memory as its example did",)
    for other in (channels_last(x), channels_last(x).numpy()):
        with pytest.raises(torchloom.InputError, match="x to lie in memory as its example did"):
            program(other)


def test_a_write_that_no_one_sees_twice_allows_any_layout():
    def function(x):
        return (x * 2).flatten(2).add_(1)

    x = images((2, 3, 4))
    assert_same(compiled(function, x, None)(channels_last(x)), function(x))


def portrait_or_not(x):
    y = F.max_pool2d(F.conv2d(x, WEIGHT, stride=2).relu_(), 2)
    return y.chunk(3, 1)[0] + (1 if x.shape[2] > x.shape[3] else -1)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("is_saved", [False, True])
def test_an_export_keeps_its_branches_and_takes_results_of_one_pixel(is_saved, layout, tmp_path):
    example = layout(images((2, 20, 10)))
    model = torch.export.export(Model(portrait_or_not), (example,), dynamic_shapes=(ALL,))
    if is_saved:
        torch.export.save(model, model := tmp_path / "model.pt2")
    for _ in range(2):  # The first compile must leave the export as it was.
        program = torchloom.compile(model, backend="interpreter")
        assert_verdicts(program, portrait_or_not, [(1, 7, 5), (3, 31, 9)], [(2, 10, 20)])


@since("2.14", "PyTorch may fail to load this file")
def test_a_saved_export_of_a_view(tmp_path):
    def function(x):
        return (x + 1)[..., 1:].mul_(2)

    example = images((2, 5, 12))[..., 4:8]
    exported = torch.export.export(Model(function), (example,), dynamic_shapes=(ALL,))
    torch.export.save(exported, tmp_path / "model.pt2")
    program = torchloom.compile(tmp_path / "model.pt2", backend="interpreter")
    assert_verdicts(program, function, [(3, 4, 7)], [])


def oriented(image, mode):
    if image.shape[2] > image.shape[3] - 2:
        return -image
    raise ValueError("it is too wide")


def test_assumptions_are_in_the_users_terms_and_are_saved(tmp_path):
    shapes = ({0: Dim("n", max=8), **ANY_SIZE}, None)
    program = torchloom.compile(oriented, (images((2, 6, 4)), "fit"), dynamic_shapes=shapes)
    line = oriented.__code__.co_firstlineno + 1
    assert program.assumptions == (
        "mode == 'fit'",
        f"image.size(2) > image.size(3) - 2, at test_assumptions.py:{line}",
        f"image.size(0) must be at most 8, at test_assumptions.py:{line - 1}",
    )
    program.save(tmp_path / "m.loom")
    assert torchloom.load(tmp_path / "m.loom").assumptions == program.assumptions


def test_a_network_assumes_nothing_of_its_own():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.ReLU(True), nn.Upsample(scale_factor=2), nn.Flatten()
    )
    assert compiled(model, channels_last(images((2, 8, 9))), ALL).assumptions == ()


def shortest_side(x):
    return F.interpolate(x, (24, operator.index(24 * x.shape[3] // x.shape[2])))


@pytest.mark.parametrize(
    ("function", "axes", "names"),
    [
        (shortest_side, ANY_SIZE, r"x.size\(2\) and x.size\(3\)"),
        (lambda x: x if x.shape[2] * 2 == x.shape[3] else x[5], ANY_SIZE, r"x.size\(2\)"),
        (lambda x: x * sum(range(len(x))), {0: Dim.AUTO}, r"x.size\(0\)"),
    ],
)
def test_a_pinned_size_gives_a_warning(function, axes, names):
    with pytest.warns(
        UserWarning, match=rf"assumptions.py:\d+: warning: {names}.* can hardly vary"
    ):
        compiled(function, images((2, 48, 96)), axes)


def test_sizes_that_can_vary_give_no_warning():
    def function(a, b):
        assert a.shape[2] % 32 == 0
        return a + b if a.shape[2] > a.shape[3] else a

    with warnings.catch_warnings(action="error", category=UserWarning):
        torchloom.compile(
            function, (images((2, 64, 8)),) * 2, dynamic_shapes=(ALL, ALL), backend="interpreter"
        )
