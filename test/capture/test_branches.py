"""A program keeps both sides of a model's branches on sizes, or says which one it lacks."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from from_c import c_function
from harness import ANY_SIZE, KNOWN_SLICES, assert_same, case, channels_last, checked, randn
from torch.export import Dim

import torchloom
from torchloom.frontend.pytorch.capture import other_sides

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS, KERNEL = {0: Dim.DYNAMIC}, randn(4, 3, 3, 3)


def with_positive(count):
    """Eight rows, of which the first `count` start with a positive number."""
    return torch.where(torch.arange(8)[:, None] < count, 1, -1) * randn(8, 4).abs()


def on_data(function, **options):
    return case(
        function, with_positive(5), also=[(with_positive(n),) for n in (0, 1, 3, 8)], **options
    )


def on_sizes(function, *sizes, layout=torch.clone, dynamic=ANY_SIZE):
    first, *others = ((layout(randn(1, 3, *size)),) for size in sizes)
    return case(function, *first, dynamic=(dynamic,), also=others, layout=False)


def chosen(x):
    return x[x[:, 0] > 0]


def sides_agree(x):
    boxes = chosen(x)
    if boxes.numel() == 0:
        return boxes.new_zeros(0, 2)
    return boxes[:, 2:] - boxes[:, :2]


def sides_differ(x):
    boxes = chosen(x)
    if not len(boxes):
        return {"best": x.new_full((4,), -1), "count": 0}
    if boxes.shape[0] > 3:
        boxes = boxes[boxes[:, 1].topk(3).indices]
    return {"best": boxes.amax(0), "count": len(boxes)}


def divides_by_the_count(x):
    count = chosen(x).shape[0]
    return x * (12 // count) if count else x


def skips_in_a_loop(x):
    total = x.new_zeros(())
    for half in x.chunk(2):
        if not (rows := chosen(half)).shape[0]:
            continue
        total = total + rows.max()
    return total


def none_if_nothing(x):
    halves = map(chosen, x.chunk(2))
    return [rows * 2 if len(rows) else None for rows in halves]


def sets_aside_for_later(x):
    """Each side has a value of its own that outlives an op of both."""
    extra = x.cumsum(0) if len(rows := chosen(x)) > 2 else None
    y = torch.tanh(x if extra is None else extra)
    return y.sin() + rows.sum() if extra is None else y * extra


def resized_unless_native(x):
    if x.shape[2:] != (6, 6):
        x = F.interpolate(x, (6, 6), mode="bilinear")
    return F.conv2d(x, KERNEL)


def returns_early(x):
    if x.shape[2] == 6 and x.shape[2] == x.shape[3]:
        return x + torch.eye(6)
    return F.avg_pool2d(x, 2)


def windows(x):
    """As Swin pads and crops."""
    height, width = x.shape[2:]
    if width % 4 != 0:
        x = F.pad(x, (0, 4 - width % 4))
    if height % 2 == 1:
        x = F.pad(x, (0, 0, 0, height % 2))
    y = x.unflatten(3, (-1, 4)).cumsum(4).flatten(3).flip(2)
    if y.shape[2] > height or y.shape[3] > width:
        y = y[:, :, :height, :width].contiguous()
    return y


def three_ways(x):
    length = x.shape[3]
    if x.shape[2] > 8:
        x, length = x[:, :, :8], length // 2
    elif x.shape[2] % 3 == 0:
        x = torch.cat([x, x], 2)
    return x * length


def writes_afterwards(x):
    y = z = x + 1
    if x.shape[2] > 4:
        z = y * 2
    z.add_(1)
    return y, z


def appends(x):
    parts = [x]
    if x.shape[2] > 4:
        _ = parts.append(-x)
    return torch.cat(parts)


def sets_a_name(x):
    mode = "nearest"
    if x.shape[2] > 4:
        mode = "bilinear"
    return F.interpolate(x, (3, 5), mode=mode)


def fails_on_the_other_side(x):
    if x.shape[2] > 4:
        x = F.avg_pool2d(x, (5, 1))
    return x


def broadcasts_on_one_side(x):
    y = x
    if x.shape[2] > 4:
        y = x.mean(2, keepdim=True)
    return x - y


def converts(x):
    scale = 7 / float(max(x.shape[2:]))
    size = [int(n * scale) + 1 for n in x.shape[2:]]
    return F.interpolate(x, size) / len(x[0, 0])


def crops_if_it_padded(x):
    y = x
    if x.shape[2] % 3:
        y = F.pad(x, (0, 0, 0, 1))
    return y * 2 if y is x else y[:, :, :-2]


def asks_what_it_got(x):
    def padded(y):
        if y.shape[2] % 3:
            y = F.pad(y, (0, 0, 0, 1))
        return y

    y = padded(x)
    return y * 2 if y is x else y[:, :, :-2]


def lets_another_ask(x):
    def padded(y):
        if y.shape[2] % 3:
            y = F.pad(y, (0, 0, 0, 1))
        return y

    def cropped(pair):
        return pair[0] * 2 if pair[0] is pair[1] else pair[0][:, :, :-2]

    return cropped((padded(x), x))


def squeezes(x):
    rows = chosen(x)
    return x * rows.squeeze(0).dim() + (x[:, 0] > 0).nonzero().squeeze().sum()


def relates(x):
    rows = chosen(x)
    attended = F.scaled_dot_product_attention(*[rows[None]] * 3, is_causal=True)
    return attended, torch.cdist(rows, rows + 1), F.cosine_similarity(rows[None], rows[:, None], 2)


def takes_a_remainder(x):
    assert x.shape[2] > 2
    return x[:, :, : (x.shape[2] - 2) % 4]


def divides_on_one_side(x):
    count = 1
    if x.shape[2] != 6:
        count = 12 // (x.shape[2] - 6)
    return x * count


def asks_for_the_type(x):
    half = int(x.shape[2] * 0.5)
    return x + half if type(half) is int else x


def compares_two_counts(x):
    first, second = chosen(x), chosen(-x)
    return second if second.shape[0] > first.shape[0] else first * 2


NORMS = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.InstanceNorm1d(2)).eval()
OWN_NORM = torch.nn.BatchNorm1d(2, track_running_stats=False)
ENCODER = torch.nn.TransformerEncoderLayer(4, 1, 8, batch_first=True).eval()
ODD_SIZES = (5, 7), (6, 6), (6, 8), (3, 4), (12, 5)
BRANCHES = {
    **{f.__name__: on_data(f) for f in (sides_agree, divides_by_the_count, skips_in_a_loop)},
    "compares_two_counts": on_data(compares_two_counts),
    "norms": on_data(lambda x: NORMS(chosen(x).repeat(1, 3).unflatten(1, (2, 6)))),
    "norms of the batch": on_data(lambda x: OWN_NORM(chosen(x).unflatten(1, (2, 2)))),
    "squeezes": on_data(squeezes),
    "relates": on_data(relates),
    "an encoder": on_data(lambda x: ENCODER(chosen(x)[None]), tolerance=1e-4),
    "sets_aside_for_later": on_data(sets_aside_for_later),
    "sides_differ": on_data(sides_differ, backends=("native", "interpreter")),
    "none_if_nothing": on_data(none_if_nothing, backends=("native", "interpreter")),
    "from_the_usual_size": on_sizes(resized_unless_native, *ODD_SIZES, layout=channels_last),
    "from_the_native_size": on_sizes(resized_unless_native, (6, 6), *ODD_SIZES),
    "returns_early": on_sizes(returns_early, *ODD_SIZES),
    "from_the_early_return": on_sizes(returns_early, (6, 6), *ODD_SIZES),
    "named_dims": on_sizes(returns_early, *ODD_SIZES, dynamic={2: Dim("h"), 3: Dim("w")}),
    "from_no_padding": on_sizes(windows, (6, 8), *ODD_SIZES),
    **{
        f.__name__: on_sizes(f, (3, 4), *ODD_SIZES)
        for f in (
            *(windows, three_ways, writes_afterwards, appends, sets_a_name),
            *(fails_on_the_other_side, broadcasts_on_one_side, converts),
            *(crops_if_it_padded, asks_what_it_got, divides_on_one_side, asks_for_the_type),
            *(lets_another_ask, takes_a_remainder),
        )
    },
}
test_both_sides = checked(BRANCHES)


def compiled(function, x, axes=None):
    return torchloom.compile(function, (x,), dynamic_shapes=(axes,), backend="interpreter")


def test_what_the_sides_share_is_compiled_once():
    def function(x):
        x = F.conv2d(x, KERNEL)
        x = x.mT if x.shape[2] < x.shape[3] else x.flip(2)
        return F.conv2d(x.relu(), KERNEL.transpose(0, 1))

    text = torchloom.lower(function, (randn(1, 3, 6, 9),), dynamic_shapes=(ANY_SIZE,), to="torch")
    assert (text.count("aten.conv2d"), text.count("prim.If %")) == (2, 1)


@KNOWN_SLICES
def test_many_simple_branches_need_no_budget(monkeypatch):
    def function(x):
        return windows(F.avg_pool2d(windows(x), 2))

    monkeypatch.setattr(other_sides, "_MOST_TRACES", 0)
    program = compiled(function, randn(1, 3, 8, 8), ANY_SIZE)
    for size in range(5, 10):
        assert_same(program(x := randn(1, 3, size, 15 - size)), function(x), layout=False)


def test_an_optional_result_is_saved():
    program = pickle.loads(pickle.dumps(torchloom.compile(none_if_nothing, (with_positive(5),))))
    assert_same(program(with_positive(2)), none_if_nothing(with_positive(2)))
    torchloom.check(none_if_nothing, with_positive(2))


def test_the_range_that_an_op_ensures_is_no_assumption():
    def function(x):
        rows = chosen(x)
        torch._check(rows.shape[0] >= 2)
        return rows[1:]

    [assumption] = compiled(function, with_positive(5)).assumptions
    assert ".size(0) >= 2, at " in assumption


def test_in_c_an_optional_result_is_followed_by_whether_it_is_present(tmp_path):
    torchloom.compile(none_if_nothing, (with_positive(5),)).save(path := tmp_path / "model.loom")
    with c_function(path) as from_c:
        for x in map(with_positive, (2, 5, 0)):
            results = from_c(x)
            found = [y if is_present else None for y, is_present in (results[:2], results[2:])]
            assert_same(found, none_if_nothing(x))


def test_a_side_that_raises_is_an_assumption():
    def function(x):
        rows = chosen(x)
        assert len(rows) < 4
        return rows

    program = compiled(function, with_positive(1))
    assert_same(program(with_positive(3)), function(with_positive(3)))
    with pytest.raises(torchloom.InputError, match=r"assuming that .*size\(0\) < 4"):
        program(with_positive(4))


@pytest.mark.parametrize(
    ("other_side", "reason"),
    [
        (lambda x: (x, x), "another structure"),
        (torch.sum, "another rank"),
        (lambda x: torch.from_numpy(x.numpy()), "NumPy cannot be compiled"),
        (torch.special.airy_ai, "airy_ai"),
    ],
)
def test_a_side_that_is_left_out_is_announced(other_side, reason):
    def function(x):
        return -x if x.shape[0] <= 5 else other_side(x)

    announced = rf"branches.py:\d+: warning: calls are refused unless x.size\(0\) <= 5; .*{reason}"
    with pytest.warns(UserWarning, match=announced):
        program = compiled(function, randn(3), ROWS)
    assert program.assumptions[0].startswith("x.size(0) <= 5, at ")
    assert_same(program(randn(5)), -randn(5))
    with pytest.raises(torchloom.InputError):
        program(randn(6))


def test_a_side_for_huge_inputs_is_announced():
    with pytest.warns(UserWarning, match="only inputs of over"):
        program = compiled(lambda x: -x if x.numel() > 2**36 else x * 2, randn(3), ROWS)
    assert_same(program(randn(9)), randn(9) * 2)


def test_a_loop_on_an_inputs_size_is_traced_a_few_iterations_further():
    def pyramid(x):
        while x.shape[0] > 3:
            x = F.avg_pool1d(x[None], 2)[0]
        return x

    with pytest.warns(UserWarning, match="too many paths"):
        program = compiled(pyramid, randn(9), ROWS)
    for size in (2, 5, 9, 100):
        assert_same(program(randn(size)), pyramid(randn(size)))


def test_a_branch_within_torch_cond_is_announced():
    def function(x):
        return torch.cond(x[0, 1] < 9, lambda: sides_agree(x), lambda: x[:, :2])

    with pytest.warns(UserWarning, match="lies within torch.cond"):
        program = compiled(function, with_positive(3))
    assert_same(program(with_positive(5)), sides_agree(with_positive(5)))
    with pytest.raises(torchloom.InputError):
        program(with_positive(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * {"3": 2}.get(str(len(x)), 1),
        lambda x: x * {"3.0": 2}.get(f"{float(len(x)):.1f}", 1),
        lambda x: x * {"(3, 1)": 2}.get(str((len(x), 1)), 1),
        lambda x: x * {"(4, 1)": 2}.get(str((len(x) + 1, 1)), 1),
        lambda x: x * {"torch.Size([3])": 2}.get(f"{x.shape}", 1),
        lambda x: x * int(np.array(len(x)).dtype == np.int64),
        lambda x: x * torch.from_numpy(np.array(x.shape) / 2),
        lambda x: x * float(np.float32(0.1) * x.shape[0]),
        lambda x: x * len(x) ** -0.5,
        lambda x: x * (len(x) >> 1),
        lambda x: x * 2 ** (7 - len(x)),
    ],
)
def test_a_size_is_fixed_where_a_program_cannot_follow_it(function):
    with pytest.warns(UserWarning, match="can hardly vary"):
        program = compiled(function, randn(3), {0: Dim.AUTO})
    assert_same(program(randn(3)), function(randn(3)))
    with pytest.raises(torchloom.InputError):
        program(randn(4))


def test_paths_beyond_the_budget_are_announced_and_refused(monkeypatch):
    monkeypatch.setattr(other_sides, "_MOST_TRACES", 2)
    with pytest.warns(UserWarning, match=r"!= 0 \(if not .*too many paths"):
        program = compiled(skips_in_a_loop, with_positive(5))
    assert any("(if not (" in text for text in program.assumptions)
    for x in (with_positive(5), with_positive(2), -with_positive(4)):
        assert_same(program(x), skips_in_a_loop(x))
    with pytest.raises(torchloom.InputError):
        program(with_positive(0))


def test_a_loop_on_a_size_from_data_is_refused():
    def function(x):
        while x.numel():
            x = x[x < x.max()]
        return x

    with pytest.raises(torchloom.CompileError, match=r"use torch\.while_loop"):
        compiled(function, randn(4))
