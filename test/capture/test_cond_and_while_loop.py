"""`torch.cond` and `torch.while_loop` by every way in and out, and what they refuse."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import ANY_SIZE, assert_same, randn

import torchloom
from torchloom.tools import models
from torchloom.tools.explanation.explanation import Explanation

BRIGHT, DARK = randn(1, 3, 8, 10).abs() + 1, -randn(1, 3, 12, 9).abs()


class Settling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", randn(3, 1, 1).abs())

    def forward(self, x):
        def step(n, y):
            return n + 1, F.avg_pool2d(y, 3, 1, 1) * 0.5

        n, y = torch.while_loop(lambda n, y: y.amax() > 0.1, step, (torch.tensor(0), x.clone()))
        return n, torch.cond(n > 0, lambda y: y * self.gain, lambda y: y.exp(), (y,))


def test_exported_and_saved_programs(tmp_path):
    model = Settling()
    exported = torch.export.export(model, (BRIGHT,), dynamic_shapes=(ANY_SIZE,))
    torch.export.save(exported, tmp_path / "model.pt2")
    (program := torchloom.compile(exported)).save(tmp_path / "model.loom")
    from_file = torchloom.compile(tmp_path / "model.pt2", backend="interpreter")
    for own in (program, from_file, torchloom.load(tmp_path / "model.loom")):
        for x in (BRIGHT, DARK):
            assert_same(own(x), model(x))


def test_torch_compile_leaves_them_to_pytorch():
    compiled = torch.compile(model := Settling(), backend="torchloom")
    with torch.no_grad(), pytest.warns(UserWarning, match="in eager: cond, while_loop"):
        assert_same(compiled(BRIGHT), model(BRIGHT))


def test_check_follows_them(tmp_path):
    (path := tmp_path / "model.mlir").write_text(torchloom.lower(Settling(), BRIGHT, to="torch"))
    assert torchloom.check(path, BRIGHT).endswith("native code: equal to eager")


def test_explain_times_the_kernels_within_them(tmp_path):
    torchloom.compile(Settling(), BRIGHT).save(path := tmp_path / "model.loom")
    explanation = Explanation("model", *models.open_module(str(path)), None, False)
    explanation.measure([BRIGHT.numpy()], "a bright image")
    calls = {x.name: call for call, origins in explanation.origins.items() for x in origins}
    assert calls["avg_pool2d"].seconds > 0
    assert calls["exp"].seconds == 0
    assert not calls["exp"].is_table


def test_a_side_requires_nothing_unless_it_runs():
    def model(x):
        y = torch.cond(x.sum() > 0, lambda: F.max_pool2d(x, 7).sum(), lambda: x.sum())
        return y if x.shape[2] >= 7 else -y

    program = torchloom.compile(model, BRIGHT, dynamic_shapes=(ANY_SIZE,))
    small = DARK[:, :, :8, :3]
    assert_same(program(small), small.sum())
    with pytest.raises(torchloom.InputError, match="max_pool2d"):
        program(-small)
    try:
        actual = program(low := DARK[:, :, :3])
    except torchloom.InputError as error:
        assert "x.size(2)" in str(error)
    else:
        assert_same(actual, -low.sum())


def test_a_check_within_a_side_holds_only_there():
    def model(x):
        count = (x > 0).sum().item()

        def checked():
            torch._check(count > 100)
            return x + 1

        return torch.cond(count > 0, checked, lambda: x - 1)

    program = torchloom.compile(model, BRIGHT)
    assert_same(program(-BRIGHT), -BRIGHT - 1)
    with pytest.raises(torchloom.InputError, match="100"):
        program(BRIGHT - 2.5)


def writes_outside(x):
    y = x * 2
    return torch.cond(x.sum() > 0, lambda: y.add_(1), lambda: y) + y


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (writes_outside, "modifies a tensor that it did not make"),
        (lambda x: torch.cond(x.sum() > 0, lambda: x, lambda: x[0]), "4 dimensions and .* 3"),
        (lambda x: torch.cond(x.sum() > 0, lambda: x, lambda: x.double()), "float32.*float64"),
        (lambda x: torch.cond(x.sum() > 0, lambda: (x, x), lambda: x), "differently nested"),
        (lambda x: torch.cond(x > 0, lambda: x, lambda: x), "must have one element"),
        (lambda x: torch.cond(x.sum() > 0, lambda: x * random.random(), lambda: x), "random"),
        (
            lambda x: torch.while_loop(lambda y: y.sum() > 0, lambda y: (y[..., 1:],), (x,)),
            "changes the shape",
        ),
    ],
)
def test_refusals(model, message):
    with pytest.raises(torchloom.CompileError, match=message) as caught:
        torchloom.compile(model, BRIGHT)
    assert "test_cond_and_while_loop.py" in str(caught.value)
