"""The ways in which models are written and handed over."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from harness import (
    ANY_SIZE,
    KNOWN_SLICES,
    assert_same,
    case,
    channels_last,
    checked,
    integers,
    randn,
)
from torch import nn

import torchloom
from torchloom.frontend.pytorch.capture.export import capture

X, WEIGHT, KERNEL = randn(2, 3, 4, 6), randn(6, 6), randn(3, 3, 1, 1)


def captured(function, *inputs, **options):
    """These are about the frontend, so the back end that is quicker to build will do."""
    return case(function, *inputs, backends=("interpreter",), **options)


def mixed(x):
    """Autocast lowers the precision of the convolution, and raises that of the last two ops."""
    y = F.interpolate(F.conv2d(x, KERNEL), scale_factor=2.0, mode="bilinear")
    return y, F.avg_pool3d(y, 1), F.pad(y, (1, 1, 1, 1), "reflect")


def with_an_exact_part(x):
    with torch.autocast("cpu", torch.float16):
        low = x @ WEIGHT
        with torch.autocast("cpu", enabled=False):
            return low, x @ WEIGHT


def seen_through_a_view(x):
    y = x + 1
    row = y[0]
    y.relu_()
    return row, y


def written_through_a_view(x):
    y = x + 1
    y[0].relu_()
    y[:, 1, ::2] = x[:, 0, 1::2]
    return y


def residual(x):
    y = F.dropout(x * 2, training=False, inplace=True)
    y += x
    return F.relu(y, inplace=True).clamp_(max=1).view(2, -1).mul_(3)


def written_constant(x):
    flags = torch.zeros(2)
    first = flags[0]
    flags += 1
    return x * 2 if first > 0 else x


def awkward_outputs(x):
    y = F.avg_pool2d(x, 2)
    return y, x, None, y, {"positive": y.relu()}


def short_side_to_12(x):
    size = [side * 12 // torch.sym_min(*x.shape[2:]) for side in x.shape[2:]]
    return F.interpolate(x.float(), size, mode="bilinear", antialias=True)


class Gated(nn.Module):
    def __init__(self, *gates):
        super().__init__()
        self.register_buffer("gates", torch.tensor(gates))
        self.scale, self.plain = nn.Parameter(torch.tensor([1.5, 2.0])), torch.tensor([2, 3])

    def forward(self, x):
        return x[..., : int(self.plain[1])] * self.scale.sum().item() if self.gates.all() else -x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


MODES = {
    "autocast": captured(torch.autocast("cpu")(mixed), X),
    "autocast_any_size": captured(
        torch.autocast("cpu")(mixed), X, dynamic=(ANY_SIZE,), also=[(randn(2, 3, 7, 3),)]
    ),
    "autocast_nested": captured(with_an_exact_part, X),
    "no_grad": captured(torch.no_grad()(residual), X),
    "enable_grad": captured(torch.enable_grad()(Gated(1, 1).forward), X),
    "inference_mode": captured(torch.inference_mode()(residual), X),
}

IN_PLACE = {
    "residual": captured(residual, X),
    "seen_through_a_view": captured(seen_through_a_view, X),
    "written_through_a_view": captured(written_through_a_view, X),
    "keeps_its_dtype": captured(lambda x: x.half().add_(x), X),
    "comparison": captured(lambda x: x.clone().gt_(0), X),
    "of_metadata": captured(lambda x: (x + 1).unsqueeze_(0).transpose_(1, 2), X),
}

CONSTANTS = {
    "buffer": captured(Gated(1, 1), X),
    "other_branch": captured(Gated(1, 0), X),
    "closure": captured(lambda x: x + WEIGHT[0].tolist()[1] if (WEIGHT != 0).all() else x, X),
    "equal": captured(
        lambda x: x + 1 if torch.equal(torch.arange(2), torch.tensor([0, 1])) else x, X
    ),
    "written": captured(written_constant, X),
}

PYTHON = {
    "number_first": captured(
        lambda x: (torch.sub(2, x), torch.div(300, x), torch.mul(2, 3.5) * x), integers(9, low=1)
    ),
    "number_unrounded": captured(lambda x: torch.mul(1e-9, x), 1e4 * randn(9).half()),
    "number_with_a_scalar": captured(lambda x: (torch.sub(2.5, x), x // 2), randn().half()),
    "size_first": captured(
        lambda x: torch.sub(x.size(2), x), X, dynamic=(ANY_SIZE,), also=[(randn(2, 3, 7, 3),)]
    ),
    "is_contiguous": captured(
        lambda x: (
            x.is_contiguous(),
            x.is_contiguous(memory_format=torch.channels_last),
            x * x.stride(2),
        ),
        channels_last(X),
        dynamic=(ANY_SIZE,),
        also=[(channels_last(randn(2, 3, 7, 3)),)],
    ),
    "awkward_outputs": captured(awkward_outputs, X),
    "short_side": captured(
        short_side_to_12,
        integers(1, 3, 20, 30),
        dynamic=(ANY_SIZE,),
        also=[(integers(1, 3, 41, 17),)],
    ),
}

test_modes = checked(MODES)
test_in_place = checked(IN_PLACE)
test_constants = checked(CONSTANTS)
test_python = checked(PYTHON)


@pytest.mark.parametrize("mode", [torch.autocast("cpu"), torch.inference_mode()])
def test_compiling_under_a_mode(mode):
    with mode:
        program, expected = torchloom.compile(mixed, X.clone()), mixed(X)
    assert_same(program(X), expected)


def test_autocast_leaves_an_exported_program_alone():
    exported = capture(lambda x: x @ WEIGHT, X, None)
    with torch.autocast("cpu"):
        program = torchloom.compile(exported)
    assert_same(program(X), X @ WEIGHT)


def test_private_mutation_needs_no_second_trace(monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    assert "relu_" not in torchloom.lower(residual, X, to="torch")


def marks_parts(x):
    y = x * 2
    before = y.sum()
    y[:, 1, 2:] = 5
    y[..., ::2] = x[..., :1]
    return y, before, y[0] + 1


def keeps_a_view(x):
    y = x * 2
    row = y[:, :, 1]
    y[:, :, :2] = 5
    row[:, 0] = 7
    return y, row


@KNOWN_SLICES
def test_writes_to_parts_need_no_second_trace(monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    program = torchloom.compile(marks_parts, (X,), dynamic_shapes=(ANY_SIZE,))
    assert_same(program(x := randn(*X.shape[:2], 5, 7)), marks_parts(x))


def test_a_write_to_a_part_reaches_an_earlier_view():
    assert_same(torchloom.compile(keeps_a_view, (X,))(X), keeps_a_view(X))


def test_keyword_arguments():
    def blend(x, unused=None, *, other, share=0.5):
        return x + other * share

    program = torchloom.compile(
        blend, {"other": X, "x": X, "share": 2}, dynamic_shapes={"x": ANY_SIZE, "other": ANY_SIZE}
    )
    x, other = randn(2, 3, 5, 5), randn(2, 3, 5, 5, seed=1)
    assert_same(program(x, share=2, other=other), blend(x, other=other, share=2))


def test_a_dict_may_be_one_argument():
    assert_same(torchloom.compile(lambda batch: -batch["image"], {"image": X})({"image": X}), -X)


def via_a_constant(x):
    total = torch.zeros(2)
    first = total[0]
    total += x.sum()
    return x if first > 0 else -x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x if x.sum().item() > 0 else -x,
        lambda x: x if torch.equal(x, X) else -x,
        lambda x: x if torch.rand(2).sum() > 1 else -x,
        via_a_constant,
    ],
)
def test_a_branch_on_data_names_its_line(function):
    lines, first = inspect.getsourcelines(function)
    with pytest.raises(
        torchloom.CompileError, match=rf"test_capture.py:{first + len(lines) - 1}: .*control flow"
    ):
        torchloom.compile(function, X)


COUNTING, NORM, MEAN = Counting(), nn.BatchNorm2d(3), torch.zeros(3)
REFUSED = {
    "input": (lambda x: x.relu_(), "modifies its input"),
    "view_of_input": (lambda x: F.dropout(x[0], training=False).mul_(2) + 1, "modifies its input"),
    "buffer": (Counting(), "modifies its state 'calls'"),
    "state_in_a_closure": (lambda x: COUNTING(x), "modifies"),
    "dropout": (nn.Dropout(), "training"),
    "channel_dropout": (nn.Dropout2d(inplace=False), "training"),
    "noise": (lambda x: x + torch.randn_like(x), "random"),
    "batch_norm": (nn.BatchNorm2d(3), "training"),
    "batch_norm_in_a_closure": (lambda x: NORM(x), "training"),
    "running_mean": (lambda x: F.batch_norm(x, MEAN, MEAN + 1, training=True), "training"),
    "instance_norm": (nn.InstanceNorm2d(3, track_running_stats=True), "training"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_side_effects_are_refused(name):
    model, reason = REFUSED[name]
    x = X.clone()
    with pytest.raises(torchloom.CompileError, match=reason):
        torchloom.compile(model, x)
    assert_same([x, MEAN, NORM.running_mean], [X, *torch.zeros(2, 3)], exact=True)


@pytest.mark.parametrize("backend", ["native", "interpreter"])
def test_extremes_of_numbers_that_are_not_finite(backend):
    def extremes(x):
        n = x.item()
        numbers = abs(n), torch.sym_min(n, 0.5), torch.sym_max(n, 0.5), torch.sym_max(0.5, n)
        return torch.stack([x.new_ones(()) * number for number in numbers])

    program = torchloom.compile(extremes, torch.tensor(2.0), backend=backend)
    for x in torch.tensor([-3.0, 0.25, torch.inf, -torch.inf]):
        assert_same(program(x), extremes(x), exact=True)
