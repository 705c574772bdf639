"""Ops on constants need no lowering, and the others that lack one are listed once."""

import random

import pytest
import torch
from harness import assert_same, randn

import torchloom

X, SQUARE = randn(4, 4), randn(4, 4, seed=1)


@torch.library.custom_op("folding::shifted", mutates_args=())
def shifted(x: torch.Tensor, is_noisy: bool) -> torch.Tensor:
    return x + (random.SystemRandom().random() if is_noisy else 1)


shifted.register_fake(lambda x, is_noisy: torch.empty_like(x))


class Model(torch.nn.Module):
    def __init__(self, function, weight=SQUARE):
        super().__init__()
        self.function = function
        self.register_buffer("weight", weight)

    def forward(self, x):
        return self.function(x, self.weight)


def after_a_write(x, weight):
    copy = weight.clone()
    copy[0].zero_()
    return x + copy.matrix_exp()


def by_classes(x, weight):
    counts = (weight > 0).sum(1).bincount()
    counts[0] = 7
    return [x * counts.sum() + n for n in weight.round().unique().tolist()]


MODELS = {
    "sizes that Python reads": Model(by_classes),
    "a weight": Model(lambda x, w: x @ (w * 2).matrix_exp() + w),
    "no operand": Model(lambda x, w: x * torch.linspace(-0.5, 0.5, 4).erfinv()),
    "only an input's sizes": Model(lambda x, w: x * torch.full_like(x, 0.3).erfinv()),
    "several results": Model(lambda x, w: x * torch.linalg.svd(w).S + w.cummax(0).indices),
    "a result itself": Model(lambda x, w: (x + 1, w.lgamma())),
    "complex": Model(lambda x, w: x * torch.linalg.eigvals(w).tanh().abs()),
    "another dtype": Model(lambda x, w: x * w.float(), SQUARE.to(torch.float8_e4m3fn)),
    "after a write": Model(after_a_write),
    "in a branch": Model(
        lambda x, w: torch.cond(x.sum() < 99, lambda: x * w.lgamma(), lambda: x + w)
    ),
    "a custom op": Model(lambda x, w: x * shifted(w, False)),
}


@pytest.mark.parametrize("name", MODELS)
def test_ops_on_constants_are_folded(name):
    model = MODELS[name]
    assert_same(torchloom.compile(model, (X,), backend="interpreter")(X), model(X))


def test_exported_programs_and_files_are_folded(tmp_path):
    model = MODELS["several results"]
    torch.export.save(exported := torch.export.export(model, (X,)), tmp_path / "model.pt2")
    for source in (exported, tmp_path / "model.pt2"):
        assert_same(torchloom.compile(source, backend="interpreter")(X), model(X))


def test_ops_that_export_cannot_trace_are_folded():
    model = Model(lambda x, w: x * w.histogram(4, weight=w.abs()).hist + w.geqrf()[1])
    assert_same(torchloom.compile(model, (X,), backend="interpreter")(X), model(X))


def test_only_the_result_of_the_lacking_op_is_stored():
    model = Model(lambda x, w: x + w.matrix_exp().repeat(99, 99), randn(5, 5))
    text = torchloom.lower(model, (randn(495, 495),), to="torch")
    assert text.count("vtensor.literal") == 1 and len(text) < 5000


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: x * torch.rand_like(w).erfinv(), "draws random numbers"),
        (lambda x, w: x * shifted(w, True), "differ from call to call"),
        (lambda x, w: x * torch.linalg.pinv(w / 0), r"test_folding.py:\d+: .*fails on constants"),
    ],
)
def test_what_cannot_be_folded_is_refused(function, message):
    with pytest.raises(torchloom.CompileError, match=message):
        torchloom.compile(Model(function), (X,))


def test_an_unsupported_op_is_listed_once():
    def model(x):
        for _ in range(3):
            x = x.erfinv()
        x = x.erfinv().lgamma()
        x = x.erfinv()
        x = x.erfinv()
        return x.erfinv()

    with pytest.raises(torchloom.CompileError) as caught:
        torchloom.compile(model, (X,))
    line = model.__code__.co_firstlineno
    places = ", ".join(f"test_folding.py:{line + n}" for n in (3, 4, 5))
    assert [(d.message, d.line) for d in caught.value.diagnostics] == [
        (f"'torch.aten.erfinv' is not supported (7 uses, also at {places} and more)", line + 2),
        ("'torch.aten.lgamma' is not supported", line + 3),
    ]
